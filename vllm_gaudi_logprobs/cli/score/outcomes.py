"""The scores of a window or of a document, as arrays with a row for each scored token."""

from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any

import numpy as np
from numpy.typing import NDArray

from ..errors import CannotRun, Unscorable

Array = NDArray[Any]

_LEAST_BEST = -15  # the best token is no less likely than average, and e^15 exceeds any vocabulary


@dataclass(frozen=True)
class Scores:
    logprobs: Array  # [R]
    ranks: Array  # [R]
    top_token_ids: Array  # [R, k]
    top_logprobs: Array  # [R, k]
    entropy: Array | None = None  # [R]
    kl: Array | None = None  # [R], from the scores given with --against
    top1_agrees: Array | None = None  # [R], likewise

    def rows(self, which: slice | Array) -> "Scores":
        return Scores(**{name: array[which] for name, array in self._arrays()})

    def resized(self, rows: int) -> "Scores":
        """Empty arrays like these, with room for so many rows."""
        return Scores(**{n: np.empty((rows, *a.shape[1:]), a.dtype) for n, a in self._arrays()})

    def write(self, rows: slice, scores: "Scores") -> None:
        for name, array in self._arrays():
            array[rows] = getattr(scores, name)

    def _arrays(self) -> Iterator[tuple[str, Array]]:
        return ((name, array) for name, array in vars(self).items() if array is not None)

    def check(self) -> None:
        """Refuses what cannot be logprobs. It needs the top token."""
        arrays = (self.logprobs, self.top_logprobs, self.entropy)
        if any(np.isnan(array).any() for array in arrays if array is not None):
            raise Unscorable("its scores are NaN")
        if np.isneginf(self.logprobs).any():
            raise Unscorable("it has a token that the model cannot predict, such as an image's")
        best = self.top_logprobs[:, 0]
        if best.max() > 1e-3 or best.min() < _LEAST_BEST:
            raise CannotRun("its scores are not logprobs; is --logprobs-mode set to logits?")


@dataclass(frozen=True)
class ScoredDocument:
    """A finished document: one row of a saved folder."""

    index: int
    id: str | int
    token_ids: Array  # [N]
    positions: Array  # [R]: row i of the scores belongs to token_ids[positions[i]]
    scores: Scores


@dataclass(frozen=True)
class FailedDocument:
    index: int
    id: str | int
    error: str


Outcome = ScoredDocument | FailedDocument
