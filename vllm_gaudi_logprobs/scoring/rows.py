"""Scores on the host: of a tile, of a step's chunk, of a cached block or of a whole prompt."""

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from .params import ScoringParams


class Rows(NamedTuple):
    """Column 0 of the ids and scores is the prompt's own token. The top k follow it."""

    token_ids: NDArray[np.int32]  # [rows, 1 + k]
    scores: NDArray[np.float32]  # [rows, 1 + k]
    ranks: NDArray[np.int32]  # [rows, 1]; 0 marks a row that is unwritten or cannot be trusted
    chosen: NDArray[np.float32]  # [rows, m]
    entropy: NDArray[np.float32]  # [rows, 1], or [rows, 0] if it is not asked for

    @classmethod
    def allocate(cls, count: int, scoring: ScoringParams) -> "Rows":
        return cls(
            np.empty((count, 1 + scoring.k), np.int32),
            np.empty((count, 1 + scoring.k), np.float32),
            np.zeros((count, 1), np.int32),
            np.empty((count, scoring.m), np.float32),
            np.empty((count, int(scoring.entropy)), np.float32),
        )

    @classmethod
    def filler(cls, targets: Sequence[int]) -> "Rows":
        """What goes out beside a failure: NaN, in a form that vLLM and gateways can still read.

        A bad id would crash the detokenizer, and the smg gateway drops a message with a rank of 0.
        """
        rows = cls.allocate(len(targets), ScoringParams())
        rows.token_ids[:, 0], rows.scores[:], rows.ranks[:] = targets, np.nan, 1
        return rows

    @property
    def k(self) -> int:
        return int(self.scores.shape[1]) - 1

    @property
    def is_sound(self) -> bool:
        return bool(self.ranks.all())

    def cut(self, first: int, count: int) -> "Rows":
        """A view of some rows."""
        return Rows._make([part[first : first + count] for part in self])

    def fill(self, source: "Rows") -> None:
        """Copy the same number of rows, and leave out the columns that only `source` has."""
        for mine, theirs in zip(self, source, strict=True):
            mine[:] = theirs[:, : mine.shape[1]]
