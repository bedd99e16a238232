"""Cuts a long document into prompts, so that each token but the first is scored once."""

from collections.abc import Iterator
from dataclasses import dataclass


@dataclass(frozen=True)
class Window:
    """The prompt is tokens[begin:end]. It scores tokens[first:end]; the rest is context."""

    begin: int
    first: int
    end: int

    @property
    def start(self) -> int:
        """The prompt's first row that is wanted. Row i scores token i + 1."""
        return self.first - 1 - self.begin


def windows(length: int, window: int, stride: int) -> Iterator[Window]:
    """The last window is as long as the others, so it may have more context."""
    first, end = 1, min(window, length)
    while first < length:
        yield Window(max(end - window, 0), first, end)
        first, end = end, min(end + stride, length)
