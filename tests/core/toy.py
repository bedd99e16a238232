"""A pipeline around a random head, fed the way the runner feeds it."""

import torch

from tests.support.models import prompt_of
from vllm_gaudi_logprobs import reductions, warmup
from vllm_gaudi_logprobs.device import Alone, Execution
from vllm_gaudi_logprobs.layout import Chunk
from vllm_gaudi_logprobs.pipeline import Pipeline
from vllm_gaudi_logprobs.scorer import Head, Scorer
from vllm_gaudi_logprobs.shapes import Shapes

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
        mark=None,
        **options,
    ):
        random = torch.Generator().manual_seed(0)
        self.weight = (torch.randn(vocab, HIDDEN, generator=random) / 2).to(dtype)
        self.tokens, self.places = torch.randn(2, 4096, HIDDEN, generator=random).to(dtype) * 0.7
        self.head = Head(lambda hidden, mask: self.project(hidden, mask), vocab, vocab)
        execution = Execution(mark) if mark else Execution()
        plain = Scorer(self.head, reductions.plain, execution)
        self.pipeline = Pipeline(plain, Shapes.fit(rows, max_k, vocab), **options)
        if fused:
            self.pipeline.fused = Scorer(self.head, reductions.fused, execution)
        self.probe = warmup.Probe(HIDDEN, dtype, torch.device("cpu"))

    def project(self, hidden, lora_mask):
        return torch.nn.functional.linear(hidden, self.weight)

    def check(self, every_shape=True):
        warmup.adopt_fused(self.pipeline, self.head, self.probe, Alone(), every_shape)

    def hidden(self, prompt):
        return self.tokens[prompt] + self.places[: len(prompt)]

    def reference(self, prompt, raw_logits=False):
        logits = self.project(self.hidden(prompt)[:-1], None).float()
        return logits if raw_logits else logits.log_softmax(-1)

    def step(self, *forwards, merged=False, flat=False, spoil=None, lora_masks=None):
        """Each forward is a list of chunks. `spoil` may change a forward's output."""
        chunks = [chunk for forward in forwards for chunk in forward]
        self.pipeline.begin(chunk for chunk in chunks if chunk.k is not None)
        padded = [self._pad(forward, merged) for forward in forwards]
        ids = [[chunk.req_id for chunk in forward] for forward in forwards]
        scheduled = {chunk.req_id: chunk.length for chunk in chunks}
        self.pipeline.expect(zip(ids, [p[0] for p in padded], strict=True), scheduled, merged)
        for number, (tokens, output) in enumerate(padded):
            output = output.flatten(0, 1) if flat else output
            mask = lora_masks[number] if lora_masks else None
            self.pipeline.collect(tokens, spoil(number, output) if spoil else output, mask)
            output.fill_(torch.nan)  # as the next graph replay would
        return self.pipeline.finish()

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


def whole(req_id, length, k):
    return Chunk(req_id, prompt_of(length, req_id), k, 0, length)
