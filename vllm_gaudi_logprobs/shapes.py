"""The few sizes that reach the device. Each new one compiles a recipe while the engine waits."""

from dataclasses import dataclass

ROW_STEP = 128
_K_STEPS = (0, 1, 8, 32, 128, 512, 2048)
_MAX_TENSOR_BYTES = 2**31 - 1  # larger tensors are reported to fail on the device


@dataclass(frozen=True)
class Shapes:
    rows: int  # of a full tile
    max_k: int

    @classmethod
    def fit(cls, rows: int, max_k: int, vocab_size: int) -> "Shapes":
        """Lower `rows` until a tile's widest fp32 tensor is small enough. -1 is any k."""
        max_k = real_k(max_k, vocab_size)
        most = _MAX_TENSOR_BYTES // (4 * max(vocab_size, 4 + 2 * max_k))
        return cls(min(rows, max(ROW_STEP, most // ROW_STEP * ROW_STEP)), max_k)

    @property
    def row_sizes(self) -> range:
        return range(ROW_STEP, self.rows + 1, ROW_STEP)

    @property
    def k_sizes(self) -> list[int]:
        return [k for k in _K_STEPS if k < self.max_k] + [self.max_k]

    def padded_rows(self, rows: int) -> int:
        return next(size for size in self.row_sizes if size >= rows)

    def padded_k(self, k: int) -> int:
        return next((size for size in self.k_sizes if size >= k), k)


def real_k(k: int, vocab_size: int) -> int:
    return vocab_size if k == -1 else min(k, vocab_size)
