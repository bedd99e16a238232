"""Correct prompt logprobs in bounded memory for vLLM on Intel Gaudi."""

from collections.abc import Iterable
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from .client.arrays import Client

__version__ = "0.2.0"
__all__ = ["Client", "ScoringError", "register"]


class ScoringError(RuntimeError):
    """Some prompts got no scores. `outputs` has an entry for every prompt of the batch.

    From vLLM, each is a `RequestOutput`. A failed prompt's finish reason is "error", and its stop
    reason is the cause. From `Client.score_many`, each is the prompt's scores, or None.
    """

    def __init__(self, message: str, outputs: Iterable[Any] = ()) -> None:
        super().__init__(message)
        self.outputs = list(outputs)  # pickle restores it along with the other attributes


def register() -> None:
    """vLLM's entry point. It runs in every vLLM process, and may run more than once."""
    from .plugin.install import install

    install()


def __getattr__(name: str) -> "type[Client]":
    """`Client` is imported late, since every vLLM process and `doctor` import this package."""
    if name != "Client":
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
    from .client.arrays import Client

    return Client
