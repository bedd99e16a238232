"""What scoring needs to know about a device and about the other tensor-parallel ranks."""

import traceback
from collections.abc import Callable
from contextlib import suppress
from dataclasses import dataclass
from typing import Protocol, TypeVar

from torch import Tensor

from ..log import report

T = TypeVar("T")


@dataclass(frozen=True)
class Execution:
    # Hands the ops issued so far to the device, and raises if one of them has failed. It ends a
    # graph in lazy mode, and does not wait for the device to finish.
    settle: Callable[[], None] = lambda: None
    compile_backend: str | None = None

    def attempt(self, what: str, work: Callable[[], T]) -> T | None:
        """Run device code. If it fails, log why and return None, for raising stops the engine.

        The bridge reports an error late: at the next launch in lazy mode, or at some later op in
        eager mode. So such a call is made here. Callers settle other code's ops beforehand, since
        this would swallow their errors too. Recovery must allocate nothing on the device.
        """
        try:
            result = work()
            self.settle()
            return result
        except Exception:
            trace = traceback.format_exc()
        # Nothing refers to the failed tensors any longer, so a lazy graph will not run them again.
        result = None  # type: ignore[assignment]
        report(what, f"{what} raised an exception.\n{trace}")
        for _ in range(2):  # ops that were queued behind the failed one may have failed as well
            with suppress(Exception):
                self.settle()
        return None


class Group(Protocol):
    """Tensor-parallel ranks. All of them make the same calls in the same order."""

    rank: int
    size: int

    def any(self, flag: bool, /) -> bool:
        """A vote on the host, which works when the device is full."""

    def all_reduce(self, tensor: Tensor, /) -> Tensor: ...

    def all_gather(self, tensor: Tensor, /) -> Tensor:
        """Along the first dimension."""


class Alone:
    """A group of one."""

    rank = 0
    size = 1

    def any(self, flag: bool, /) -> bool:
        return flag

    def all_reduce(self, tensor: Tensor, /) -> Tensor:
        return tensor

    def all_gather(self, tensor: Tensor, /) -> Tensor:
        return tensor
