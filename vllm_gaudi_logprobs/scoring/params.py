"""What one request asks for."""

from dataclasses import dataclass

import numpy as np
from numpy.typing import NDArray


@dataclass(frozen=True, eq=False)
class ScoringParams:
    """The row at position p scores token p + 1, so a prompt's last token has no row."""

    k: int = 0  # how many of each row's best tokens to list
    start: int = 0  # the first position to score
    chosen: NDArray[np.int32] | None = None  # [rows, m] more ids to score; -1 pads
    entropy: bool = False
    temperature: float = 1.0  # divides the logits

    @property
    def m(self) -> int:
        return 0 if self.chosen is None else int(self.chosen.shape[1])

    @property
    def has_extras(self) -> bool:
        return self.entropy or self.m > 0

    @property
    def row_bytes(self) -> int:
        """On the host: k + 1 ids and scores, a rank, and the extras, at 4 bytes each."""
        return 4 * (2 * (self.k + 1) + 1 + self.m + self.entropy)

    def positions(self, prompt_length: int) -> range:
        return range(self.start, prompt_length - 1)

    def nbytes(self, prompt_length: int) -> int:
        return len(self.positions(prompt_length)) * self.row_bytes

    def megabytes(self, prompt_length: int) -> float:
        return self.nbytes(prompt_length) / 2**20
