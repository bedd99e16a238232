"""Running sums over the documents, in memory that does not grow with their number."""

import math
from collections.abc import Callable
from typing import Any

import numpy as np

from .contents import Text
from .corpus import Document
from .means import Mean
from .outcomes import Array, ScoredDocument

# Percentiles come from a histogram. Each bin is 1.2% wide; the outer two are open.
EDGES = np.logspace(-8, 3, 11 * 200 + 1)
_PERCENTILES = (50, 90, 99, 99.9)
_WORST = 5
_BEFORE, _AFTER = 24, 8  # tokens shown around one with a high KL
_BLOCK = 8192  # rows at a time, so that a huge document is not copied


def perplexity_of(mean_logprob: float) -> float:
    return math.exp(-mean_logprob) if -mean_logprob < 700 else math.inf


class Likelihood:
    def __init__(self, bos_text: str = "") -> None:
        self._bos_text = bos_text  # it is not scored, so its bytes do not count
        self.documents, self._bytes, self._is_text = 0, 0, True
        self._logprobs = Mean()

    def add(self, document: Document, logprobs: Array) -> None:
        self.documents += 1
        if isinstance(document.content, Text):
            self._bytes += len(document.content.text.removeprefix(self._bos_text).encode())
        else:
            self._is_text = False
        self._logprobs.add(logprobs)

    def summary(self) -> dict[str, Any]:
        tokens, total = self._logprobs.tokens, self._logprobs.sum
        perplexity = perplexity_of(self._logprobs.value)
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
        self._reference, self._differences, self._kl = Mean(), Mean(), Mean()
        self._largest = self._covered = 0.0
        self._agreements = 0
        self._worst_documents: list[dict[str, Any]] = []
        self._worst_tokens: list[dict[str, Any]] = []

    def add(self, document: Document, row: ScoredDocument, saved: ScoredDocument) -> None:
        kl, agrees = row.scores.kl, row.scores.top1_agrees
        assert kl is not None and agrees is not None
        self._reference.add(saved.scores.logprobs)
        self._differences.add(saved.scores.logprobs - row.scores.logprobs)
        np.add.at(self.counts, np.searchsorted(EDGES, kl), 1)
        total = self._kl.add(kl)
        self._largest = max(self._largest, float(kl.max()))
        for start in range(0, len(kl), _BLOCK):
            block = saved.scores.top_logprobs[start : start + _BLOCK]
            self._covered += float(np.exp(block).sum(dtype=np.float64))
        self._agreements += int(agrees.sum())
        worst = [
            _token(document.id, row, saved, i) for i in np.argsort(-kl, kind="stable")[:_WORST]
        ]
        self._worst_tokens = _worst(self._worst_tokens + worst)
        around = worst[0]["context"] + worst[0]["token"] + worst[0]["after"]
        entry = {"id": document.id, "kl": total / len(kl), "tokens": len(kl), "text": around}
        self._worst_documents = _worst([*self._worst_documents, entry])

    def summary(self, perplexity: float, decode: Callable[[list[int]], str]) -> dict[str, Any]:
        def decoded(entry: dict[str, Any]) -> dict[str, Any]:
            return {name: decode(it) if isinstance(it, list) else it for name, it in entry.items()}

        tokens, reference = self._kl.tokens, perplexity_of(self._reference.value)
        percentiles = {str(p): self._percentile(p) for p in _PERCENTILES}
        return {
            "reference_perplexity": reference,
            "perplexity_ratio": perplexity / reference,
            "perplexity_ratio_standard_error": self._differences.error(perplexity / reference),
            "kl": self._kl.value,
            "kl_standard_error": self._kl.error(),
            "kl_percentiles": percentiles | {"100": self._largest},
            "covered_mass": self._covered / tokens,
            "top1_agreement": self._agreements / tokens,
            "worst_documents": [decoded(entry) for entry in self._worst_documents],
            "worst_tokens": [decoded(entry) for entry in self._worst_tokens],
        }

    def _percentile(self, percent: float) -> float:
        place = int(np.searchsorted(self.counts.cumsum(), self.counts.sum() * percent / 100))
        if place == 0:
            return 0.0
        if place == len(EDGES):
            return self._largest
        return min(math.sqrt(EDGES[place - 1] * EDGES[place]), self._largest)


def _token(name: str | int, row: ScoredDocument, saved: ScoredDocument, i: int) -> dict[str, Any]:
    """Scored token i, with the ids around it. They are decoded once the worst are known."""
    assert row.scores.kl is not None
    place, ids = int(row.positions[i]), row.token_ids
    return {
        "id": name,
        "position": place,
        "kl": float(row.scores.kl[i]),
        "logprob": float(row.scores.logprobs[i]),
        "reference_logprob": float(saved.scores.logprobs[i]),
        "context": ids[max(place - _BEFORE, 0) : place].tolist(),
        "token": ids[place : place + 1].tolist(),
        "after": ids[place + 1 : place + 1 + _AFTER].tolist(),
    }


def _worst(entries: list[dict[str, Any]]) -> list[dict[str, Any]]:
    return sorted(entries, key=lambda entry: -entry["kl"])[:_WORST]
