"""What the core needs to know about a device and about the other tensor-parallel ranks."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from typing import Protocol

from torch import Tensor

from .log import report


@dataclass(frozen=True)
class Execution:
    mark_step: Callable[[], None] = lambda: None  # ends a graph in lazy mode
    compile_backend: str | None = None


class Group(Protocol):
    """The part of vLLM's `GroupCoordinator` that is used here."""

    rank_in_group: int
    world_size: int

    def all_reduce(self, tensor: Tensor, /) -> Tensor: ...

    def all_gather(self, tensor: Tensor, /, dim: int) -> Tensor: ...


class Alone:
    """A group of one."""

    rank_in_group = 0
    world_size = 1

    def all_reduce(self, tensor: Tensor, /) -> Tensor:
        return tensor

    def all_gather(self, tensor: Tensor, /, dim: int) -> Tensor:
        return tensor


@contextmanager
def errors_logged() -> Iterator[None]:
    """Swallows an exception from device code. The caller then carries on with NaN.

    Raising would stop the engine, or leave this rank out of the next collective. NaN keeps the
    ranks in step, and fails just the requests whose rows it reaches. It is allocated after the
    block, when the traceback no longer holds the tensors that may have filled the device.
    """
    try:
        yield
    except Exception:
        report("device", "scoring a tile raised an exception.", traceback=True)
