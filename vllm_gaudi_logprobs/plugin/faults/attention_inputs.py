"""What the start-up check of attention runs: a kind of layer, a shape, and a fault's inputs."""

from collections.abc import Callable, Iterable
from dataclasses import dataclass
from typing import NamedTuple

OLDEST = -(2**31)  # as a needle: the prompt's first token


class Kind(NamedTuple):
    """What one attention layer of a model can have and another lack."""

    window: int | None
    chunk: int | None  # as in Llama 4, where a token sees only its own part of the prompt
    has_sinks: bool
    is_quantized: bool
    heads: int
    kv_heads: int
    size: int

    @property
    def reach(self) -> int:
        """The most keys that a token sees, or 0 if it sees all."""
        return self.window or self.chunk or 0

    def __str__(self) -> str:
        span = f"{'window' if self.window else 'chunk'} {self.reach}" if self.reach else "full"
        features = ", sinks" * self.has_sinks + ", FP8" * self.is_quantized
        return f"{span}{features}, {self.heads}/{self.kv_heads} heads of {self.size}"


class Shape(NamedTuple):
    """A prefill's padded lengths."""

    context: int
    tokens: int


@dataclass(frozen=True)
class Inputs:
    """All keys have the same value but the needles, which draw attention and have its opposite."""

    # Their positions, counted from the chunk's first token.
    needles: Callable[[Kind, Shape], Iterable[int]] = lambda kind, shape: ()
    # The range, over the queries, of the lowest logit above the sink.
    logits: tuple[float, float] = (8, 8)
    suits: Callable[[Shape], bool] = lambda shape: True
