"""The plugin's pipeline, driven around a transformers model in place of vLLM's runner."""

from collections.abc import Sequence

import torch

from .. import settings
from ..hpu import hpu_execution
from ..scoring import factory
from ..scoring.accumulator import Accumulator, Piece
from ..scoring.ask import Ask
from ..scoring.device import Execution
from ..scoring.failure import Failure
from ..scoring.layout import Chunk
from ..scoring.rows import Rows
from ..scoring.scorer import Head
from ..scoring.shapes import Shapes
from ..scoring.warmup import Probe
from .answers import Position
from .errors import CannotRun
from .local import Checkpoint

_CHUNK = 256


class LocalScorer:
    def __init__(self, checkpoint: Checkpoint, max_k: int, extras: bool = False) -> None:
        self._model = model = checkpoint.model
        vocab_size, hidden_size = model.get_output_embeddings().weight.shape
        on_hpu = model.device.type == "hpu"
        with torch.inference_mode():
            self._pipeline = factory.build(
                Head(checkpoint.project, vocab_size),
                Shapes.fit(settings.load().rows, max_k, vocab_size, extras),
                hpu_execution(may_compile=True) if on_hpu else Execution(),
                settings.load(),
                Probe(hidden_size, model.dtype, model.device),
            )
        self.name = self._pipeline.scorer_name

    def rows(self, prompt: Sequence[int], ask: Ask) -> Rows:
        """The model's output goes through the pipeline chunk by chunk, as a runner's does."""
        pipeline, token_ids = self._pipeline, torch.tensor([prompt])
        accumulator = Accumulator(prompt, ask, settings.load().max_host_mb)
        with torch.inference_mode():
            hidden = self._model.base_model(token_ids.to(self._model.device), use_cache=False)[0]
            for start in range(0, len(prompt), _CHUNK):
                chunk = Chunk("text", prompt, ask, start, min(_CHUNK, len(prompt) - start))
                inputs, output = (whole[:, start : start + _CHUNK] for whole in (token_ids, hidden))
                pipeline.begin([chunk])
                pipeline.expect([([chunk.req_id], inputs)], {chunk.req_id: chunk.length})
                pipeline.collect(inputs, output)
                accumulator.write(chunk.positions, pipeline.finish().get(chunk.req_id, Piece()))
        if isinstance(rows := accumulator.read(), Failure):
            raise CannotRun(f"the text gets no scores: {rows.value}")
        return rows

    def positions(self, prompt: Sequence[int], k: int) -> list[Position]:
        columns = (part.tolist() for part in self.rows(prompt, Ask(k))[:3])
        return [
            Position(scores[0], rank, list(zip(ids[1:], scores[1:], strict=True)))
            for ids, scores, (rank,) in zip(*columns, strict=True)
        ]
