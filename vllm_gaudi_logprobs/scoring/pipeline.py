"""One step's flow: chunks -> layout -> tiles -> scorer -> a result for each chunk.

Which tiles run depends on the step's chunks alone, never on a result or on an earlier step. So
tensor-parallel ranks stay in step although only one of them reads any results.
"""

from collections.abc import Iterable, Mapping, Sequence
from dataclasses import replace
from typing import Any

from torch import Tensor

from ..log import report
from ..settings import Settings
from .accumulator import ChunkResult
from .failure import Failure
from .layout import Chunk, Layout, LayoutError, Span, resolve
from .rows import Rows
from .scorer import Scorer
from .shapes import Columns, Shapes
from .tiles import Tile, Tiler

# Summaries wait on the device so that it never idles for the host, but only up to this size.
_MAX_UNREAD_BYTES = 16 * 2**20


class Pipeline:
    """Each step calls `begin`, `expect`, `collect` after every forward, and `finish`."""

    def __init__(
        self,
        plain: Scorer,
        fused: Mapping[Columns, Scorer],  # the plain scorer takes all other tiles
        shapes: Shapes,
        *,
        raw_logits: bool = False,
        keep_results: bool = True,
        max_host_mb: int = Settings.max_host_mb,
    ) -> None:
        self.plain, self.fused, self.shapes = plain, fused, shapes
        self._raw_logits = raw_logits
        self._keep_results = keep_results
        self._max_host_mb = max_host_mb
        self._execution = plain.execution
        self._tiler = Tiler(shapes, plain.execution)
        self._chunks: dict[str, Chunk] = {}
        self._results: dict[str, ChunkResult] = {}
        self._expected: list[tuple[Tensor, Layout]] = []  # found again by their token id tensor
        self._unread: list[tuple[Tile, Tensor]] = []

    @property
    def scorer_name(self) -> str:
        return "fused" if self.fused else "plain"

    def scorer_for(self, columns: Columns) -> Scorer:
        return self.fused.get(columns, self.plain)

    def begin(self, chunks: Iterable[Chunk]) -> None:
        """Starts afresh, since a patched runner may have ended the last step without `finish`."""
        self._chunks, self._results, self._expected, self._unread = {}, {}, [], []
        self._tiler = Tiler(self.shapes, self._execution)
        for chunk in chunks:
            # The accumulator refuses an oversized result, so its k must not widen a shared tile.
            if chunk.positions and chunk.scoring.megabytes(len(chunk.prompt)) <= self._max_host_mb:
                scoring = replace(chunk.scoring, k=min(chunk.scoring.k, self.plain.head.vocab_size))
                self._chunks[chunk.req_id] = replace(chunk, scoring=scoring)
        for req_id, chunk in self._chunks.items() if self._keep_results else ():
            try:
                self._results[req_id] = ChunkResult(
                    Rows.allocate(len(chunk.positions), chunk.scoring)
                )
            except MemoryError:
                self._results[req_id] = ChunkResult(failure=Failure.HOST_MEMORY)

    def expect(
        self,
        forwards: Iterable[tuple[Sequence[str], Tensor]],  # request ids, token ids [B, T]
        scheduled: Mapping[str, int],
        merged: bool = False,
    ) -> None:
        if not self._chunks:
            return
        self._execution.settle()  # errors up to here are the runner's own
        try:
            for req_ids, token_ids in forwards:
                try:
                    layout = resolve(self._chunks, req_ids, scheduled, token_ids.shape, merged)
                    if layout.spans:
                        self._expected.append((token_ids, layout))
                        self._check_tokens(token_ids, layout)
                except LayoutError as error:
                    self._misplaced(req_ids, str(error))
        except (AttributeError, LookupError, TypeError, ValueError) as error:
            self._misplaced(self._chunks, f"the prefill inputs have another form: {error!r}")

    def collect(self, token_ids: Tensor, output: Any, lora_mask: Tensor | None = None) -> None:
        """Take the wanted rows out of a forward's output. Other forwards are passed over."""
        layout = next((layout for ids, layout in self._expected if ids is token_ids), None)
        if layout is None:
            return
        self._expected = [pair for pair in self._expected if pair[0] is not token_ids]
        try:
            layout.check_output(getattr(output, "shape", ()))
            if lora_mask is not None and any(s.slot >= len(lora_mask) for s in layout.spans):
                raise LayoutError("the LoRA mask has fewer rows than the forward has requests")
        except LayoutError as error:
            self._misplaced(_owners(layout.spans), str(error))
            return
        self._launch(self._tiler.add(layout.spans, output, lora_mask))

    def finish(self) -> dict[str, ChunkResult]:
        """The rows at each chunk's `positions`."""
        if self._chunks:
            self._execution.settle()  # errors up to here are the runner's own
            self._launch(self._tiler.flush())
            self._read()
        for _, layout in self._expected:
            self._misplaced(_owners(layout.spans), "a prefill forward was not seen")
        results, self._chunks, self._results, self._expected = self._results, {}, {}, []
        return results

    def _check_tokens(self, token_ids: Tensor, layout: Layout) -> None:
        """The rows are scored whatever this finds, since the other ranks do not look."""
        if self._keep_results:
            tokens = self._execution.attempt("reading a forward's token ids", token_ids.cpu)
            if tokens is None:
                self._fail(_owners(layout.spans), Failure.DEVICE)
            else:
                layout.check_tokens(tokens.tolist())

    def _launch(self, tiles: Iterable[Tile]) -> None:
        for tile in tiles:
            summaries = self.scorer_for(tile.columns).launch(tile)
            if summaries is None:
                self._fail(_owners(tile.spans), Failure.DEVICE)
            elif self._keep_results:
                self._unread.append((replace(tile, inputs=None), summaries))
            del summaries  # with a large k, the next tile needs the room
            if sum(4 * unread.numel() for _, unread in self._unread) > _MAX_UNREAD_BYTES:
                self._read()

    def _read(self) -> None:
        unread, self._unread = self._unread, []
        for tile, summaries in unread:
            rows = self.scorer_for(tile.columns).read(tile, summaries, self._raw_logits)
            if rows is None:
                self._fail(_owners(tile.spans), Failure.DEVICE)
                continue
            for row, span in tile.placed_spans():
                result, found = self._results[span.chunk.req_id], rows.cut(row, len(span))
                if result.rows is not None:
                    first = span.positions.start - span.chunk.positions.start
                    result.rows.cut(first, len(span)).fill(found)
                    result.failure = result.failure if found.is_sound else Failure.NAN

    def _misplaced(self, req_ids: Iterable[str], detail: str) -> None:
        report("finding a prompt's rows", f"a prompt's rows cannot be found: {detail}.")
        self._fail(req_ids, Failure.LAYOUT)

    def _fail(self, req_ids: Iterable[str], failure: Failure) -> None:
        for req_id in self._results.keys() & req_ids:
            self._results[req_id] = ChunkResult(failure=failure)


def _owners(spans: Iterable[Span]) -> list[str]:
    return [span.chunk.req_id for span in spans]
