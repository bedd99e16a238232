"""Running sums over the documents, in memory that does not grow with their number."""

import math
from typing import Any

import numpy as np

from .corpus import Document
from .scores import Array, Scored

# Percentiles come from a histogram. Each bin is 1.2% wide; the outer two are open.
EDGES = np.logspace(-8, 3, 11 * 200 + 1)
_PERCENTILES = (50, 90, 99, 99.9)
_WORST = 5
_EXCERPT = 60


class Likelihood:
    def __init__(self) -> None:
        self.documents = self.tokens = self._bytes = 0
        self._sum = self._squares = 0.0

    def add(self, document: Document, logprobs: Array) -> None:
        values = logprobs.astype(np.float64)
        self.documents += 1
        self.tokens += len(values)
        self._bytes += document.size
        self._sum += float(values.sum())
        self._squares += float(np.square(values).sum())

    def summary(self) -> dict[str, Any]:
        mean = self._sum / self.tokens
        perplexity = math.exp(-mean) if -mean < 700 else math.inf
        spread = max(self._squares / self.tokens - mean**2, 0)
        error = perplexity * math.sqrt(spread / (self.tokens - 1)) if self.tokens > 1 else None
        return {
            "documents": self.documents,
            "tokens": self.tokens,
            "log_likelihood": self._sum,
            "perplexity": perplexity,
            "perplexity_standard_error": error,
            "bits_per_byte": -self._sum / math.log(2) / self._bytes,
        }


class Comparison:
    def __init__(self) -> None:
        self.counts = np.zeros(len(EDGES) + 1, np.int64)  # bin i ends at EDGES[i]
        self._reference = Likelihood()
        self._kl = self._largest = self._covered = 0.0
        self._agreements = 0
        self._worst: list[dict[str, Any]] = []

    def add(self, document: Document, row: Scored, saved: Scored) -> None:
        kl, agrees = row.scores.kl, row.scores.top1_agrees
        assert kl is not None and agrees is not None
        self._reference.add(document, saved.scores.logprobs)
        np.add.at(self.counts, np.searchsorted(EDGES, kl), 1)
        total = float(kl.sum(dtype=np.float64))
        self._kl += total
        self._largest = max(self._largest, float(kl.max()))
        self._covered += float(np.exp(saved.scores.top_logprobs).sum(dtype=np.float64))
        self._agreements += int(agrees.sum())
        entry = {"id": document.id, "kl": total / len(kl), "tokens": len(kl)}
        self._worst.append(entry | {"text": document.text[:_EXCERPT]})
        self._worst = sorted(self._worst, key=lambda worst: -worst["kl"])[:_WORST]

    def summary(self, perplexity: float) -> dict[str, Any]:
        tokens, reference = self._reference.tokens, self._reference.summary()["perplexity"]
        percentiles = {str(p): self._percentile(p) for p in _PERCENTILES}
        return {
            "reference_perplexity": reference,
            "perplexity_ratio": perplexity / reference,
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
