"""Running sums over the documents, in memory that does not grow with their number."""

import math
from collections.abc import Callable
from typing import Any

import numpy as np

from .contents import Text
from .corpus import Document
from .outcomes import Array, ScoredDocument

# Percentiles come from a histogram. Each bin is 1.2% wide; the outer two are open.
EDGES = np.logspace(-8, 3, 11 * 200 + 1)
_PERCENTILES = (50, 90, 99, 99.9)
_WORST = 5
_BEFORE, _AFTER = 24, 8  # tokens shown around one with a high KL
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
    def __init__(self, bos_text: str = "") -> None:
        self._bos_text = bos_text  # it is not scored, so its bytes do not count
        self.documents, self._bytes, self._is_text = 0, 0, True
        self._logprobs = _Moments()

    def add(self, document: Document, logprobs: Array) -> None:
        self.documents += 1
        if isinstance(document.content, Text):
            self._bytes += len(document.content.text.removeprefix(self._bos_text).encode())
        else:
            self._is_text = False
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
        # Over documents, the sums of each product of two of these: their summed KL and tokens.
        self._products = np.zeros((2, 2))
        self._worst_documents: list[dict[str, Any]] = []
        self._worst_tokens: list[dict[str, Any]] = []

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
        with np.errstate(invalid="ignore"):  # the KL may be infinite
            self._products += np.outer((total, len(kl)), (total, len(kl)))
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

        tokens, reference = self._differences.count, self._reference.summary()["perplexity"]
        percentiles = {str(p): self._percentile(p) for p in _PERCENTILES}
        return {
            "reference_perplexity": reference,
            "perplexity_ratio": perplexity / reference,
            "perplexity_ratio_standard_error": self._differences.error(perplexity / reference),
            "kl": self._kl / tokens,
            "kl_standard_error": self._kl_error(),
            "kl_percentiles": percentiles | {"100": self._largest},
            "covered_mass": self._covered / tokens,
            "top1_agreement": self._agreements / tokens,
            "worst_documents": [decoded(entry) for entry in self._worst_documents],
            "worst_tokens": [decoded(entry) for entry in self._worst_tokens],
        }

    def _kl_error(self) -> float | None:
        """Documents are the independent samples, and the mean is a ratio of two sums over them."""
        documents, tokens = self._reference.documents, self._differences.count
        if documents < 2 or not math.isfinite(self._kl):
            return None
        weights = np.array([1, -self._kl / tokens])
        squares = max(float(weights @ self._products @ weights), 0)  # of KL - mean * tokens
        return math.sqrt(squares * documents / (documents - 1)) / tokens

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
