"""Gathers one request's rows on the host, from its steps and from the score cache."""

from collections.abc import Sequence
from contextlib import suppress
from dataclasses import dataclass
from functools import cached_property

from .failure import Failure
from .params import ScoringParams
from .rows import Rows


@dataclass(slots=True)
class ChunkResult:
    """Consecutive rows of one prompt. `failure` says why they are absent, or some are unsound."""

    rows: Rows | None = None
    failure: Failure | None = None


class Accumulator:
    def __init__(self, prompt: Sequence[int], scoring: ScoringParams, max_megabytes: float) -> None:
        self.prompt, self.scoring = prompt, scoring
        self._positions, self._max_megabytes = scoring.positions(len(prompt)), max_megabytes
        self._failure = Failure.MISSING

    @cached_property
    def _rows(self) -> Rows | None:
        """The buffer is made on first use, so that a long queue of requests holds none."""
        if self.scoring.megabytes(len(self.prompt)) <= self._max_megabytes:
            with suppress(MemoryError):
                return Rows.allocate(len(self._positions), self.scoring)
        return None

    def write(self, positions: range, result: ChunkResult) -> None:
        """A recompute writes over its rows. `positions` may begin before the first one asked."""
        skipped = max(0, self._positions.start - positions.start)
        wanted = positions[skipped:]
        if self._rows is None or not wanted:
            return
        self._failure = result.failure or self._failure
        if result.rows is None:
            self._view(self._rows, wanted).ranks[:] = 0
            return
        if result.rows.k < self._rows.k:  # some heads have fewer logits than the model has tokens
            width = 1 + result.rows.k
            ids, scores = self._rows.token_ids[:, :width], self._rows.scores[:, :width]
            self._rows = self._rows._replace(token_ids=ids, scores=scores)
        self._view(self._rows, wanted).fill(result.rows.cut(skipped, len(wanted)))

    def read(self) -> Rows | Failure:
        """All the rows, unless one of them is missing or unsound."""
        if self._rows is None:
            return Failure.HOST_MEMORY
        return self._rows if self._rows.is_sound else self._failure

    def first_bad_position(self) -> int:
        """The place in the prompt of the first token whose row is missing or unsound."""
        row = 0 if self._rows is None else int(self._rows.ranks.astype(bool).argmin())
        return self._positions.start + row + 1

    def _view(self, rows: Rows, positions: range) -> Rows:
        return rows.cut(positions.start - self._positions.start, len(positions))
