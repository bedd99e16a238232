"""The few sizes that reach the device. Each new one compiles a recipe while the engine waits."""

from dataclasses import dataclass
from typing import NamedTuple

from ..settings import ROW_STEP

_K_STEPS = (0, 1, 8, 32, 128, 512, 2048)
_MAX_TENSOR_BYTES = 2**31 - 1  # larger tensors are reported to fail on the device


class Columns(NamedTuple):
    """Which columns a tile's summary has.

    The extras are the entropy and k chosen ids. They come together, and share k with the top
    tokens, so that they at most double the number of shapes.
    """

    k: int
    extras: bool = False

    @property
    def widths(self) -> list[int]:
        """In the order of `Summary`'s fields."""
        return [1, 1, 1, 1, self.k, self.k, int(self.extras), self.k * self.extras]


@dataclass(frozen=True)
class Shapes:
    rows: int  # of a full tile
    max_k: int
    extras: bool = False  # whether requests can ask for them

    @classmethod
    def fit(cls, rows: int, max_k: int, vocab_size: int, extras: bool = False) -> "Shapes":
        """Lower `rows` until a tile's widest fp32 tensor is small enough. -1 is any k."""
        max_k = real_k(max_k, vocab_size)
        most = _MAX_TENSOR_BYTES // (4 * max(vocab_size, sum(Columns(max_k, extras).widths)))
        return cls(min(rows, max(ROW_STEP, most // ROW_STEP * ROW_STEP)), max_k, extras)

    @property
    def row_sizes(self) -> range:
        return range(ROW_STEP, self.rows + 1, ROW_STEP)

    @property
    def k_sizes(self) -> list[int]:
        return [k for k in _K_STEPS if k < self.max_k] + [self.max_k]

    @property
    def column_sets(self) -> list[Columns]:
        choices = {False, self.extras}
        return sorted({self.padded_columns(k, extras) for k in self.k_sizes for extras in choices})

    def padded_rows(self, rows: int) -> int:
        return next(size for size in self.row_sizes if size >= rows)

    def padded_columns(self, k: int, extras: bool) -> Columns:
        k = max(k, int(extras))  # an empty index is not safe on the device
        return Columns(next((size for size in self.k_sizes if size >= k), k), extras)


def real_k(k: int, vocab_size: int) -> int:
    return vocab_size if k == -1 else min(k, vocab_size)
