"""Packs rows from any number of requests and forwards into tiles of fixed shape."""

from collections.abc import Iterable, Iterator
from dataclasses import dataclass
from functools import cached_property
from itertools import accumulate
from typing import NamedTuple

import torch
from torch import Tensor

from .device import Execution
from .layout import Span
from .shapes import Columns, Shapes


class Inputs(NamedTuple):
    """On the device. Both have the rows of a full tile."""

    hidden: Tensor  # [rows, H]
    lora_mask: Tensor | None  # [rows, adapter slots * rank]


@dataclass(frozen=True)
class Tile:
    spans: list[Span]  # in the order of their rows; the rows after them are padding
    inputs: Inputs | None  # None if the device failed to copy the rows
    padded_rows: int
    columns: Columns

    def placed_spans(self) -> Iterator[tuple[int, Span]]:
        """Each span, after its first row in the tile."""
        return zip(accumulate(map(len, self.spans), initial=0), self.spans, strict=False)

    @cached_property
    def ids(self) -> Tensor:
        """On the host: each row's target, then its chosen ids if it has extras. -1 pads."""
        ids = torch.full((self.padded_rows, 1 + self.columns.widths[-1]), -1)
        for row, span in self.placed_spans():
            scoring, rows = span.chunk.scoring, slice(row, row + len(span))
            ids[rows, 0] = torch.tensor(span.targets)
            if scoring.chosen is not None:
                first = span.positions.start - scoring.start
                ids[rows, 1 : 1 + scoring.m] = torch.tensor(
                    scoring.chosen[first : first + len(span)]
                )
        return ids

    @cached_property
    def scales(self) -> Tensor:
        """On the host: 1 / temperature, [rows, 1]. It is never 0 or inf, which would give NaN."""
        fp32 = torch.finfo(torch.float32)
        scales = torch.ones(self.padded_rows, 1, dtype=torch.float32)
        for row, span in self.placed_spans():
            scale = 1 / span.chunk.scoring.temperature
            scales[row : row + len(span)] = min(max(scale, fp32.tiny), fp32.max)
        return scales


class Tiler:
    """Holds the one tile that is being filled."""

    def __init__(self, shapes: Shapes, execution: Execution) -> None:
        self._shapes = shapes
        self._execution = execution
        self._spans: list[Span] = []
        self._inputs: Inputs | None = None

    def add(
        self, spans: Iterable[Span], output: Tensor, lora_mask: Tensor | None = None
    ) -> Iterator[Tile]:
        """Copy rows out of one forward's output, which the next forward may overwrite.

        Yields each tile as it fills. `lora_mask` has one row for each of the forward's slots.
        """
        # The forward's errors are the runner's, and its last graph must not depend on scoring.
        self._execution.settle()
        room = self._shapes.rows - sum(map(len, self._spans))
        parts: list[Span] = []
        for span in spans:
            while span:
                part, span = span.split(min(room, len(span)))
                parts.append(part)
                room -= len(part)
                if room == 0:
                    self._copy(parts, output, lora_mask)
                    yield from self.flush()
                    room, parts = self._shapes.rows, []
        if parts:
            self._copy(parts, output, lora_mask)
        if lora_mask is not None:  # the next forward may load other adapters into these slots
            yield from self.flush()

    def flush(self) -> Iterator[Tile]:
        spans, inputs = self._spans, self._inputs
        self._spans, self._inputs = [], None
        if spans:
            wanted = [span.chunk.scoring for span in spans]
            k, extras = max(max(it.k, it.m) for it in wanted), any(it.has_extras for it in wanted)
            rows = self._shapes.padded_rows(sum(map(len, spans)))
            yield Tile(spans, inputs, rows, self._shapes.padded_columns(k, extras))

    def _copy(self, parts: list[Span], output: Tensor, lora_mask: Tensor | None) -> None:
        size, filled = self._shapes.rows, sum(map(len, self._spans))

        def select(source: Tensor, rows: list[int]) -> Tensor:
            # A new slice compiles a new recipe; new values in an index tensor do not.
            index = rows[:1] * filled + rows + rows[:1] * (size - filled - len(rows))
            return source.index_select(0, torch.tensor(index, dtype=torch.int32).to(source.device))

        def copy() -> Inputs:
            rows = [row for part in parts for row in range(part.row, part.row + len(part))]
            hidden = select(output.reshape(-1, output.shape[-1]), rows)
            if self._inputs is not None:
                is_old = (torch.arange(size) < filled).unsqueeze(1).to(output.device)
                hidden = torch.where(is_old, self._inputs.hidden, hidden)
            slots = [part.slot for part in parts for _ in part.positions]
            return Inputs(hidden, None if lora_mask is None else select(lora_mask, slots))

        # A failed tile still fills up, so that every rank cuts its tiles at the same rows.
        if self._inputs is not None or not filled:
            self._inputs = self._execution.attempt("selecting a tile's rows", copy)
        self._spans += parts
