"""Running sums over the documents, in memory that does not grow with their number."""

import math
from typing import Any

import numpy as np

from .contents import Text
from .corpus import Document
from .outcomes import Array, ScoredDocument

# Percentiles come from a histogram. Each bin is 1.2% wide; the outer two are open.
EDGES = np.logspace(-8, 3, 11 * 200 + 1)
_PERCENTILES = (50, 90, 99, 99.9)
_WORST = 5
_BLOCK = 8192  # rows at a time, so that a huge document is not copied


class _Moments:
    def __init__(self) -> None:
        self.count, self.sum, self._squares = 0, 0.0, 0.0

    def add(self, values: Array) -> None:
        values = values.astype(np.float64)
        self.count += len(values)
        self.sum += float(values.sum())
        self._squares += float(np.square(values).sum())

    def error(self, figure: float) -> float | None:
        """The standard error of a figure that is the exponential of the mean, or its inverse."""
        spread = max(self._squares / self.count - (self.sum / self.count) ** 2, 0)
        return figure * math.sqrt(spread / (self.count - 1)) if self.count > 1 else None


class Likelihood:
    def __init__(self) -> None:
        self.documents, self._bytes, self._is_text = 0, 0, True
        self._logprobs = _Moments()

    def add(self, document: Document, logprobs: Array) -> None:
        self.documents += 1
        self._bytes += document.size
        self._is_text &= isinstance(document.content, Text)
        self._logprobs.add(logprobs)

    def summary(self) -> dict[str, Any]:
        tokens, total = self._logprobs.count, self._logprobs.sum
        perplexity = math.exp(-total / tokens) if -total / tokens < 700 else math.inf
        return {
            "documents": self.documents,
            "tokens": tokens,
            "log_likelihood": total,
            "perplexity": perplexity,
            "perplexity_standard_error": self._logprobs.error(perplexity),
            "bits_per_byte": -total / math.log(2) / self._bytes if self._is_text else None,
        }


class Comparison:
    def __init__(self) -> None:
        self.counts = np.zeros(len(EDGES) + 1, np.int64)  # bin i ends at EDGES[i]
        self._reference, self._differences = Likelihood(), _Moments()
        self._kl = self._largest = self._covered = 0.0
        self._agreements = 0
        self._worst: list[dict[str, Any]] = []

    def add(self, document: Document, row: ScoredDocument, saved: ScoredDocument) -> None:
        kl, agrees = row.scores.kl, row.scores.top1_agrees
        assert kl is not None and agrees is not None
        self._reference.add(document, saved.scores.logprobs)
        self._differences.add(saved.scores.logprobs - row.scores.logprobs)
        np.add.at(self.counts, np.searchsorted(EDGES, kl), 1)
        total = float(kl.sum(dtype=np.float64))
        self._kl += total
        self._largest = max(self._largest, float(kl.max()))
        for start in range(0, len(kl), _BLOCK):
            block = saved.scores.top_logprobs[start : start + _BLOCK]
            self._covered += float(np.exp(block).sum(dtype=np.float64))
        self._agreements += int(agrees.sum())
        entry = {"id": document.id, "kl": total / len(kl), "tokens": len(kl)}
        self._worst.append(entry | {"text": document.content.excerpt()})
        self._worst = sorted(self._worst, key=lambda worst: -worst["kl"])[:_WORST]

    def summary(self, perplexity: float) -> dict[str, Any]:
        tokens, reference = self._differences.count, self._reference.summary()["perplexity"]
        percentiles = {str(p): self._percentile(p) for p in _PERCENTILES}
        return {
            "reference_perplexity": reference,
            "perplexity_ratio": perplexity / reference,
            "perplexity_ratio_standard_error": self._differences.error(perplexity / reference),
            "kl": self._kl / tokens,
            "kl_percentiles": percentiles | {"100": self._largest},
            "covered_mass": self._covered / tokens,
            "top1_agreement": self._agreements / tokens,
            "worst_documents": self._worst,
        }

    def _percentile(self, percent: float) -> float:
        place = int(np.searchsorted(self.counts.cumsum(), self.counts.sum() * percent / 100))
        if place == 0:
            return 0.0
        if place == len(EDGES):
            return self._largest
        return min(math.sqrt(EDGES[place - 1] * EDGES[place]), self._largest)
