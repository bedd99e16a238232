"""One host buffer for each request, from its first chunk until its result is handed over."""

from collections.abc import Sequence
from contextlib import suppress
from dataclasses import dataclass
from enum import Enum
from typing import NamedTuple

import torch
from torch import Tensor

from . import settings
from .layout import Chunk, Span
from .log import report
from .scorer import Scores


class Result(NamedTuple):
    """The first three fields of vLLM's `LogprobsTensors`. Column 0 is the prompt's own token."""

    token_ids: Tensor  # [rows, k + 1] int32
    scores: Tensor  # [rows, k + 1] fp32
    ranks: Tensor  # [rows] int32

    @classmethod
    def allocate(cls, targets: Sequence[int], k: int) -> "Result":
        token_ids = torch.empty((len(targets), k + 1), dtype=torch.int32)
        token_ids[:, 0] = torch.tensor(targets, dtype=torch.int32)
        scores = torch.empty(token_ids.shape, dtype=torch.float32)
        return cls(token_ids, scores, torch.zeros(len(targets), dtype=torch.int32))  # 0: unwritten

    @staticmethod
    def megabytes(rows: int, k: int) -> float:
        return rows * (8 * (k + 1) + 4) / 2**20

    @classmethod
    def failed(cls, targets: Sequence[int]) -> "Result":
        """NaN, in a form that the detokenizer and gateways can still read, and cheaply."""
        result = cls.allocate(targets, 0)
        result.scores.fill_(torch.nan)
        result.ranks.fill_(1)
        return result

    @property
    def has_nan(self) -> bool:
        return bool(self.scores[:, 0].isnan().any())


class Failure(Enum):
    """Why a request has no numbers, and what to do about it."""

    MISSING = (
        "part of the prompt was never computed on this server, as happens when a KV connector "
        "supplies it. Send scoring requests to a server that computes the whole prompt."
    )
    LAYOUT = (
        "the runner's prefill layout is not one that the plugin knows. Upgrade the plugin, or "
        f"use a vllm-gaudi release that it lists; {settings.SCORER}=stock turns it off."
    )
    SCORES = (
        "its scores are NaN. If an exception is logged above, that is the cause (when out of "
        f"memory, lower {settings.ROWS}); if not, check the model's weights and quantization."
    )
    HOST_MEMORY = (
        f"its result is larger than {settings.MAX_HOST_MB} allows, or than the host can allocate. "
        "Ask for fewer logprobs or send a shorter prompt."
    )
    NO_RESULT = (
        "the runner returned its first token without them. Check that every worker logged "
        "'vllm-gaudi-logprobs: active', and that no patch changes when the runner samples."
    )

    def log(self, req_id: str, detail: str = "") -> None:
        detail = f" [{detail}]" if detail else ""
        report(self.name, f"request {req_id!r} gets no prompt logprobs: {self.value}{detail}")


@dataclass
class _Entry:
    result: Result
    skip: int
    failure: Failure | None = None
    detail: str = ""


class Accumulator:
    def __init__(self, max_megabytes: int) -> None:
        self._max_megabytes = max_megabytes
        self._entries: dict[str, _Entry] = {}

    def __len__(self) -> int:
        return len(self._entries)

    def add(self, chunk: Chunk) -> None:
        """Make sure that the chunk's request has a buffer. A recompute writes over its rows."""
        if chunk.req_id in self._entries:
            return
        targets = chunk.prompt[chunk.skip + 1 :]
        size, entry = Result.megabytes(len(targets), chunk.k), None
        if size <= self._max_megabytes:  # a front end that is not vLLM's own has not checked
            with suppress(MemoryError, RuntimeError):  # torch's allocator raises the latter
                entry = _Entry(Result.allocate(targets, chunk.k), chunk.skip)
        self._entries[chunk.req_id] = entry or _Entry(
            Result.failed(targets), chunk.skip, Failure.HOST_MEMORY, f"{size:.1f} MiB"
        )

    def remove(self, req_id: str) -> None:
        self._entries.pop(req_id, None)

    def fail(self, req_id: str, failure: Failure, detail: str = "") -> None:
        entry = self._entries[req_id]
        entry.failure, entry.detail = failure, detail

    def write(self, spans: Sequence[Span], scores: Scores) -> None:
        """Hand a tile's rows to their requests, trimmed to each one's k."""
        row = 0
        for span in spans:
            entry = self._entries[span.req_id]
            first = span.position - entry.skip
            source, dest = slice(row, row + len(span)), slice(first, first + len(span))
            row += len(span)
            if entry.failure is None:
                entry.result.scores[dest, 0] = scores.target[source]
                entry.result.scores[dest, 1:] = scores.top[source, : span.k]
                entry.result.token_ids[dest, 1:] = scores.top_ids[source, : span.k]
                entry.result.ranks[dest] = scores.rank[source].clamp(min=1)

    def pop(self, req_id: str) -> Result:
        """The whole result, or a failed one if any row is missing or unsound."""
        entry = self._entries.pop(req_id)
        failure = entry.failure
        if failure is None and not entry.result.ranks.all():
            failure = Failure.MISSING
        if failure is None and entry.result.has_nan:
            failure = Failure.SCORES
        if failure is None:
            return entry.result
        failure.log(req_id, entry.detail)
        return Result.failed(entry.result.token_ids[:, 0].tolist())
