"""A mean over tokens, and its standard error, in memory that does not grow with the corpus."""

import math

import numpy as np

from .outcomes import Array

_STRETCH = 256  # the least number of tokens in one, unless its whole document has fewer


class Mean:
    """Tokens of one text resemble each other, so they are not the independent samples.

    Documents are. But where they are few, or one outweighs the rest, their spread says little. So
    the error is also taken over long stretches of them, and the larger error counts.
    """

    def __init__(self) -> None:
        self.tokens, self.sum = 0, 0.0
        self._documents, self._stretches = _Samples(), _Samples()

    def add(self, values: Array) -> float:
        """Takes one document's values, and returns their sum."""
        total = 0.0
        for stretch in np.array_split(values, max(len(values) // _STRETCH, 1)):
            total += (part := float(stretch.sum(dtype=np.float64)))
            self._stretches.add(part, len(stretch))
        self._documents.add(total, len(values))
        self.tokens += len(values)
        self.sum += total
        return total

    @property
    def value(self) -> float:
        return self.sum / self.tokens

    def error(self, scale: float = 1) -> float | None:
        """For the exponential of the mean, or its inverse, give that figure as `scale`."""
        if self._stretches.count < 2 or not math.isfinite(self.sum):
            return None
        variance = max(it.variance(self.value) for it in (self._documents, self._stretches))
        return scale * math.sqrt(variance) / self.tokens


class _Samples:
    """Each sample is a run of tokens, with the sum of their values."""

    def __init__(self) -> None:
        self.count = 0
        self._squared_sums = self._products = self._squared_lengths = 0.0

    def add(self, total: float, length: int) -> None:
        self.count += 1
        self._squared_sums += total * total
        self._products += total * length
        self._squared_lengths += length * length

    def variance(self, mean: float) -> float:
        """Of the sum over all samples of total - mean * length; 0 for a single sample."""
        squares = self._squared_sums - 2 * mean * self._products + mean**2 * self._squared_lengths
        return max(squares, 0) * self.count / (self.count - 1) if self.count > 1 else 0
