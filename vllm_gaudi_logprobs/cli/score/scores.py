"""The scores of a window or of a document, as arrays with a row for each scored token."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
from numpy.typing import NDArray

from ..errors import CannotRun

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

    @classmethod
    def join(cls, parts: Sequence["Scores"]) -> "Scores":
        names = [name for name, value in vars(parts[0]).items() if value is not None]
        return cls(**{name: np.concatenate([vars(p)[name] for p in parts]) for name in names})

    def check(self) -> None:
        """Refuses what cannot be logprobs. It needs the top token."""
        arrays = (self.logprobs, self.top_logprobs, self.entropy)
        if any(np.isnan(array).any() for array in arrays if array is not None):
            raise CannotRun("its scores are NaN")
        if np.isneginf(self.logprobs).any():
            raise CannotRun("it has a token that the model cannot predict, such as an image's")
        best = self.top_logprobs[:, 0]
        if best.max() > 1e-3 or best.min() < _LEAST_BEST:
            raise CannotRun("its scores are not logprobs; is --logprobs-mode set to logits?")


@dataclass(frozen=True)
class Scored:
    """A finished document: one row of a saved folder."""

    index: int
    id: str | int
    token_ids: Array  # [R + 1]
    scores: Scores
