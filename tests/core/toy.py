"""A pipeline around a random head, fed the way the runner feeds it."""

import torch

from tests.support.models import prompt_of
from vllm_gaudi_logprobs.scoring import factory, reductions, warmup
from vllm_gaudi_logprobs.scoring.accumulator import Accumulator
from vllm_gaudi_logprobs.scoring.device import Alone, Execution
from vllm_gaudi_logprobs.scoring.layout import Chunk
from vllm_gaudi_logprobs.scoring.params import ScoringParams
from vllm_gaudi_logprobs.scoring.pipeline import Pipeline
from vllm_gaudi_logprobs.scoring.scorer import Head, Scorer
from vllm_gaudi_logprobs.scoring.shapes import Shapes
from vllm_gaudi_logprobs.settings import Settings

HIDDEN = 16


class Toy:
    def __init__(
        self,
        *,
        fused=True,
        rows=512,
        max_k=20,
        vocab=1000,
        dtype=torch.float32,
        settle=lambda: None,
        extras=False,
        ranks=None,
        shard_size=None,
        **options,
    ):
        random = torch.Generator().manual_seed(0)
        self.weight = (torch.randn(vocab, HIDDEN, generator=random) / 2).to(dtype)
        self.tokens, self.places = torch.randn(2, 4096, HIDDEN, generator=random).to(dtype) * 0.7
        self.head = Head(lambda *inputs: self.project(*inputs), vocab, ranks or Alone(), shard_size)
        self.execution, self.shapes = Execution(settle), Shapes.fit(rows, max_k, vocab, extras)
        plain = Scorer(self.head, reductions.plain, self.execution)
        scorer = Scorer(self.head, reductions.fused, self.execution)
        columns = [columns for columns in self.shapes.column_sets if fused and columns.k <= 2048]
        self.pipeline = Pipeline(plain, dict.fromkeys(columns, scorer), self.shapes, **options)
        self.accumulators, self._max_host_mb = {}, options.get("max_host_mb", 100)
        self.probe = warmup.Probe(HIDDEN, dtype, torch.device("cpu"))

    def project(self, hidden, lora_mask):
        own = self.head.own
        return torch.nn.functional.linear(hidden, self.weight[own.start : own.stop])

    def check(self, every_shape=True, scorer="auto"):
        """Replaces the pipeline with one from the factory."""
        parts = (self.head, self.shapes, self.execution, Settings(scorer=scorer), self.probe)
        self.pipeline = factory.build(*parts, every_shape=every_shape)

    def hidden(self, prompt):
        return self.tokens[prompt] + self.places[: len(prompt)]

    def reference(self, prompt, raw_logits=False):
        logits = torch.nn.functional.linear(self.hidden(prompt)[:-1], self.weight).float()
        return logits if raw_logits else logits.log_softmax(-1)

    def step(self, *forwards, merged=False, flat=False, spoil=None, lora_masks=None):
        """Each forward is a list of chunks. `spoil` may change a forward's output."""
        chunks = [chunk for forward in forwards for chunk in forward]
        self.pipeline.begin(chunk for chunk in chunks if chunk.scoring)
        padded = [self._pad(forward, merged) for forward in forwards]
        ids = [[chunk.req_id for chunk in forward] for forward in forwards]
        scheduled = {chunk.req_id: chunk.length for chunk in chunks}
        self.pipeline.expect(zip(ids, [p[0] for p in padded], strict=True), scheduled, merged)
        for number, (tokens, output) in enumerate(padded):
            output = output.flatten(0, 1) if flat else output
            mask = lora_masks[number] if lora_masks else None
            self.pipeline.collect(tokens, spoil(number, output) if spoil else output, mask)
            output.fill_(torch.nan)  # as the next graph replay would
        return self.finish(chunk for chunk in chunks if chunk.scoring)

    def finish(self, chunks):
        """Rows or a failure for each prompt that ends in this step."""
        pieces, results = self.pipeline.finish(), {}
        for chunk in chunks:
            new = Accumulator(chunk.prompt, chunk.scoring, self._max_host_mb)
            accumulator = self.accumulators.setdefault(chunk.req_id, new)
            if chunk.req_id in pieces:
                accumulator.write(chunk.positions, pieces[chunk.req_id])
            if chunk.start + chunk.length >= len(chunk.prompt):
                results[chunk.req_id] = self.accumulators.pop(chunk.req_id).read()
        return results

    def _pad(self, forward, merged):
        cuts = [(c, slice(c.start, c.start + c.length)) for c in forward]
        lines = [(c.prompt[cut], self.hidden(c.prompt)[cut]) for c, cut in cuts]
        if merged:
            lines = [([t for ids, _ in lines for t in ids], torch.cat([h for _, h in lines]))]
        width = -(-max(len(ids) for ids, _ in lines) // 128) * 128
        tokens = torch.full((len(lines), width), -1, dtype=torch.int32)
        output = torch.full((len(lines), width, HIDDEN), torch.nan, dtype=self.weight.dtype)
        for line, (ids, hidden) in enumerate(lines):
            tokens[line, : len(ids)], output[line, : len(ids)] = torch.tensor(ids), hidden
        return tokens, output


def whole(req_id, length, ask):
    """`ask` is an `ScoringParams`, a k, or None."""
    ask = ScoringParams(ask) if isinstance(ask, int) else ask
    return Chunk(req_id, prompt_of(length, req_id), ask, 0, length)
