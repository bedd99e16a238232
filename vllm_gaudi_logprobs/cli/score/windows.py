"""Cuts a long document into prompts, so that each wanted token is scored once."""

from bisect import bisect_left
from collections.abc import Iterator
from dataclasses import dataclass

from .outcomes import Array


@dataclass(frozen=True)
class Window:
    """The prompt is tokens[begin:end]. It scores the tokens at positions[entries]."""

    begin: int
    end: int
    entries: slice


def windows(length: int, positions: Array, window: int, stride: int) -> Iterator[Window]:
    """A token has the same context whichever others are wanted.

    The last window begins early enough to be as long as the others. Any window stops at its last
    wanted token, and is left out if it has none.
    """
    done, end = 0, min(window, length)
    while done < len(positions):
        if (upto := bisect_left(positions, end)) > done:
            yield Window(max(end - window, 0), int(positions[upto - 1]) + 1, slice(done, upto))
        done, end = upto, min(end + stride, length)
