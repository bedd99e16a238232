"""Packs rows from any number of requests and forwards into tiles of fixed shape."""

from collections.abc import Iterable, Iterator
from dataclasses import dataclass

import torch
from torch import Tensor

from .device import Execution, errors_logged
from .layout import Span
from .shapes import Shapes


@dataclass(frozen=True)
class Tile:
    spans: list[Span]  # in the order of their rows; the rows after them are padding
    hidden: Tensor  # [padded rows, H]
    lora_mask: Tensor | None  # [padded rows, adapter slots * rank]
    padded_k: int

    @property
    def padded_targets(self) -> list[int]:
        targets = [target for span in self.spans for target in span.targets]
        return targets + [0] * (len(self.hidden) - len(targets))


class Tiler:
    """Holds the one tile that is being filled."""

    def __init__(self, shapes: Shapes, execution: Execution) -> None:
        self._shapes = shapes
        self._mark_step = execution.mark_step
        self._spans: list[Span] = []
        self._hidden: Tensor | None = None  # [rows, H]
        self._lora_mask: Tensor | None = None

    def add(
        self, spans: Iterable[Span], output: Tensor, lora_mask: Tensor | None = None
    ) -> Iterator[Tile]:
        """Copy rows out of one forward's output, which the next forward may overwrite.

        Yields each tile as it fills. `lora_mask` has one row for each of the forward's slots.
        """
        self._mark_step()  # the forward's last graph must be the same whether or not it is scored
        room = self._shapes.rows - sum(map(len, self._spans))
        pieces: list[Span] = []
        for span in spans:
            while span:
                piece, span = span.split(min(room, len(span)))
                pieces.append(piece)
                room -= len(piece)
                if room == 0:
                    self._copy(pieces, output, lora_mask)
                    yield from self.flush()
                    room, pieces = self._shapes.rows, []
        if pieces:
            self._copy(pieces, output, lora_mask)
        if lora_mask is not None:  # the next forward may load other adapters into these slots
            yield from self.flush()

    def flush(self) -> Iterator[Tile]:
        spans, hidden, mask = self._spans, self._hidden, self._lora_mask
        self._spans, self._hidden, self._lora_mask = [], None, None
        if hidden is not None:
            rows = self._shapes.padded_rows(sum(map(len, spans)))
            k = self._shapes.padded_k(max(span.k for span in spans))
            yield Tile(spans, hidden[:rows], None if mask is None else mask[:rows], k)

    def _copy(self, pieces: list[Span], output: Tensor, lora_mask: Tensor | None) -> None:
        size, filled = self._shapes.rows, sum(map(len, self._spans))
        self._spans += pieces

        def select(source: Tensor, rows: list[int]) -> Tensor:
            # A slice would compile for each start and length; an index's values are free.
            index = rows[:1] * filled + rows + rows[:1] * (size - filled - len(rows))
            return source.index_select(0, torch.tensor(index, dtype=torch.int32).to(source.device))

        with errors_logged():
            rows = [row for piece in pieces for row in range(piece.row, piece.row + len(piece))]
            hidden = select(output.reshape(-1, output.shape[-1]), rows)
            if self._hidden is not None:
                is_old = (torch.arange(size) < filled).unsqueeze(1).to(output.device)
                hidden = torch.where(is_old, self._hidden, hidden)
            self._hidden = hidden
            if lora_mask is not None:
                self._lora_mask = select(lora_mask, [p.slot for p in pieces for _ in p.targets])
            self._mark_step()
            return
        self._hidden = output.new_full((size, output.shape[-1]), torch.nan)
