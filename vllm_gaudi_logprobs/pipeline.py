"""One step's flow: chunks -> layout -> tiles -> scorer -> accumulator.

What runs on the device depends on the step's chunks alone, never on a result or on an earlier
step. So tensor-parallel ranks stay in step although only one of them keeps any results.
"""

from collections.abc import Iterable, Mapping, Sequence
from dataclasses import replace

from torch import Tensor

from .accumulator import Accumulator, Failure, Result
from .layout import Chunk, Layout, LayoutError, Span, resolve
from .log import report
from .scorer import Scorer
from .settings import Settings
from .shapes import Shapes, real_k
from .tiles import Tile, Tiler

# Beyond this, narrowing by blocks saves nothing and the shards' summaries get large.
_MAX_FUSED_K = 2048
# Summaries wait on the device so that it never idles for the host, but only up to this size.
_MAX_UNREAD_BYTES = 16 * 2**20


class Pipeline:
    """Each step calls `begin`, `expect`, `collect` after every forward, and `finish`."""

    def __init__(
        self,
        plain: Scorer,
        shapes: Shapes,
        *,
        raw_logits: bool = False,
        keep_results: bool = True,
        max_host_mb: int = Settings.max_host_mb,
    ) -> None:
        self.plain = plain
        self.fused: Scorer | None = None
        self.shapes = shapes
        self.accumulator = Accumulator(max_host_mb)
        self._raw_logits = raw_logits
        self._keep_results = keep_results
        self._tiler = Tiler(shapes, plain.execution)
        self._chunks: dict[str, Chunk] = {}
        self._expected: list[tuple[Tensor, Layout]] = []  # by the identity of their token ids
        self._unread: list[tuple[Scorer, list[Span], list[int], Tensor]] = []

    @property
    def is_mid_prompt(self) -> bool:
        return not all(chunk.is_last for chunk in self._chunks.values())

    def scorer_for(self, k: int) -> Scorer:
        if self.fused and k <= min(_MAX_FUSED_K, self.fused.head.narrowest):
            return self.fused
        return self.plain

    def begin(self, chunks: Iterable[Chunk]) -> None:
        vocab_size = self.plain.head.vocab_size
        self._chunks = {c.req_id: replace(c, k=real_k(c.k, vocab_size)) for c in chunks}
        if self._keep_results:
            for chunk in self._chunks.values():
                self.accumulator.add(chunk)

    def expect(
        self,
        forwards: Iterable[tuple[Sequence[str], Tensor]],  # request ids, token ids [B, T]
        scheduled: Mapping[str, int],
        merged: bool = False,
    ) -> None:
        if not self._chunks:
            return
        try:
            for req_ids, token_ids in forwards:
                if asking := [req_id for req_id in req_ids if req_id in self._chunks]:
                    try:
                        tokens = token_ids.cpu().tolist()
                        layout = resolve(self._chunks, req_ids, scheduled, tokens, merged)
                        self._expected.append((token_ids, layout))
                    except LayoutError as error:
                        self._fail(asking, Failure.LAYOUT, str(error))
        except Exception as error:  # inputs of another form, or a copy that the device refused
            self._fail(self._chunks, Failure.LAYOUT, f"unreadable prefill inputs: {error!r}")

    def collect(self, token_ids: Tensor, output: Tensor, lora_mask: Tensor | None = None) -> None:
        """Take the wanted rows out of a forward's output. Other forwards are passed over."""
        layout = next((layout for ids, layout in self._expected if ids is token_ids), None)
        if layout is None:
            return
        self._expected = [pair for pair in self._expected if pair[0] is not token_ids]
        try:
            layout.check(getattr(output, "shape", ()))
            if lora_mask is not None and any(s.slot >= len(lora_mask) for s in layout.spans):
                raise LayoutError("the LoRA mask has fewer rows than the forward has requests")
        except LayoutError as error:
            self._fail((span.req_id for span in layout.spans), Failure.LAYOUT, str(error))
            return
        self._launch(self._tiler.add(layout.spans, output, lora_mask))

    def finish(self) -> dict[str, Result]:
        """The results of the requests whose prompts ended in this step."""
        self._launch(self._tiler.flush())
        self._read()
        unseen = (span.req_id for _, layout in self._expected for span in layout.spans)
        self._fail(unseen, Failure.LAYOUT, "its prefill forward was not seen")
        chunks, self._chunks, self._expected = self._chunks.values(), {}, []
        if not self._keep_results:
            return {}
        return {c.req_id: self.accumulator.pop(c.req_id) for c in chunks if c.is_last}

    def _launch(self, tiles: Iterable[Tile]) -> None:
        for tile in tiles:
            scorer = self.scorer_for(tile.padded_k)
            summaries = scorer.launch(tile)
            if self._keep_results:
                self._unread.append((scorer, tile.spans, tile.padded_targets, summaries))
            del summaries  # with a large k, the next tile needs the room
            if sum(4 * unread[-1].numel() for unread in self._unread) > _MAX_UNREAD_BYTES:
                self._read()

    def _read(self) -> None:
        unread, self._unread = self._unread, []
        for scorer, spans, targets, summaries in unread:
            try:
                self.accumulator.write(spans, scorer.read(summaries, targets, self._raw_logits))
            except Exception:  # the device may report an error only when it is waited for
                report("read", "reading a tile's scores raised an exception.", traceback=True)
                self._fail((span.req_id for span in spans), Failure.SCORES)

    def _fail(self, req_ids: Iterable[str], failure: Failure, detail: str = "") -> None:
        if self._keep_results:
            for req_id in req_ids:
                self.accumulator.fail(req_id, failure, detail)
