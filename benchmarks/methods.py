"""The ways of scoring that the benchmark compares. Each returns results on the host."""

import math
from collections.abc import Callable, Iterator
from dataclasses import dataclass, replace

import torch
from torch import Tensor

from vllm_gaudi_logprobs.scoring.accumulator import Accumulator
from vllm_gaudi_logprobs.scoring.device import Execution
from vllm_gaudi_logprobs.scoring.layout import Chunk
from vllm_gaudi_logprobs.scoring.params import ScoringParams
from vllm_gaudi_logprobs.scoring.pipeline import Pipeline
from vllm_gaudi_logprobs.scoring.reductions import Reduction, fused
from vllm_gaudi_logprobs.scoring.rows import Rows
from vllm_gaudi_logprobs.scoring.scorer import Head, Scorer
from vllm_gaudi_logprobs.scoring.shapes import Shapes

Method = Callable[["Workload", Head], list[Rows]]

CHOSEN = 32  # ids for each row, when the extras are asked for


@dataclass(frozen=True)
class Forward:
    chunk: Chunk
    token_ids: Tensor  # [1, T], padded as by the runner
    output: Tensor  # [1, T, H]


class Workload:
    """Prompts cut into steps of at most `budget` tokens, with a forward for each chunk."""

    def __init__(self, lengths: list[int], k: int, weight: Tensor, budget: int) -> None:
        random = torch.Generator().manual_seed(0)
        vocab_size, hidden_size = weight.shape
        self.ask = ScoringParams(k)
        self.prompts = [torch.randint(vocab_size, (n,), generator=random).tolist() for n in lengths]
        self.steps: list[list[Forward]] = [[]]
        for number, prompt in enumerate(self.prompts):
            for start in range(0, len(prompt), budget):
                tokens = prompt[start : start + budget]
                if sum(forward.chunk.length for forward in self.steps[-1]) + len(tokens) > budget:
                    self.steps.append([])
                padded = torch.tensor([tokens + [-1] * (-len(tokens) % 128)], dtype=torch.int32)
                output = torch.randn(*padded.shape, hidden_size, generator=random).to(weight)
                chunk = Chunk(str(number), prompt, self.ask, start, len(tokens))
                self.steps[-1].append(Forward(chunk, padded.to(weight.device), output))
        ids = (torch.randint(vocab_size, (n - 1, CHOSEN), generator=random) for n in lengths)
        self.asks_with_extras = [
            ScoringParams(k, chosen=part.int().numpy(), entropy=True) for part in ids
        ]

    def pieces(self, rows: int | None) -> Iterator[tuple[Chunk, range, Tensor]]:
        """Each forward's rows, whole, or `rows` at a time and padded to a multiple of 128."""
        for forward in (forward for step in self.steps for forward in step):
            wanted = forward.chunk.positions
            for first in range(0, len(wanted), rows or len(wanted) or 1):
                positions = wanted[first : first + rows] if rows else wanted
                size = len(positions) + (-len(positions) % 128 if rows else 0)
                yield forward.chunk, positions, forward.output[0, first : first + size]


def matmul(rows: int | None, execution: Execution) -> Method:
    def run(work: Workload, head: Head) -> list[Rows]:
        for _, _, hidden in work.pieces(rows):
            logits = head.project(hidden, None)
            execution.settle()  # with the logits alive, or a lazy graph would skip them
            del logits
        return []

    return run


def log_softmax_and_sort(logits: Tensor, targets: Tensor, k: int) -> tuple[Tensor, ...]:
    """The arithmetic of stock vllm-gaudi."""
    scores = logits.log_softmax(-1, dtype=torch.float32)
    top, top_ids = scores.topk(k, -1)
    target = scores.gather(-1, targets)
    return torch.cat([target, top], -1), top_ids, (scores >= target).sum(-1)


def per_request(reduce: Callable, rows: int | None, execution: Execution) -> Method:
    def run(work: Workload, head: Head) -> list[Rows]:
        results = [Rows.allocate(len(prompt) - 1, work.ask) for prompt in work.prompts]
        unread = []
        for chunk, positions, hidden in work.pieces(rows):
            result, n = results[int(chunk.req_id)], len(positions)
            dest = slice(positions.start, positions.stop)
            targets = torch.zeros(len(hidden), 1, dtype=torch.int64)
            result.token_ids[dest, 0] = chunk.prompt[dest.start + 1 : dest.stop + 1]
            targets[:n, 0] = torch.from_numpy(result.token_ids[dest, 0])
            found = reduce(head.project(hidden, None), targets.to(hidden.device), work.ask.k)
            execution.settle()
            unread.append((result, dest, n, found))
        for result, dest, n, found in unread:  # stock, too, waits for the device only once
            scores, top_ids, ranks = (tensor.cpu()[:n].numpy() for tensor in found)
            result.scores[dest], result.token_ids[dest, 1:] = scores, top_ids
            result.ranks[dest, 0] = ranks
        return results

    return run


def fused_without_temperature(
    logits: Tensor, target: Tensor, scale: Tensor, k: int, chosen: Tensor | None
) -> Tensor:
    """The scorer always multiplies by 1 / temperature. A compiler drops a product with this 1."""
    return fused(logits, target, torch.ones_like(scale), k, chosen)


def plugin(reduce: Reduction, rows: int, execution: Execution, extras: bool = False) -> Method:
    shapes = Shapes(rows, max_k=CHOSEN if extras else 20, extras=extras)

    def run(work: Workload, head: Head) -> list[Rows]:
        pipeline = Pipeline(Scorer(head, reduce, execution), {}, shapes)
        asks = work.asks_with_extras if extras else [work.ask] * len(work.prompts)
        results = [Accumulator(*pair, math.inf) for pair in zip(work.prompts, asks, strict=True)]
        for step in work.steps:
            pipeline.begin(replace(f.chunk, scoring=asks[int(f.chunk.req_id)]) for f in step)
            scheduled = {forward.chunk.req_id: forward.chunk.length for forward in step}
            pipeline.expect((([f.chunk.req_id], f.token_ids) for f in step), scheduled)
            for forward in step:
                pipeline.collect(forward.token_ids, forward.output)
            pieces = pipeline.finish()
            for chunk in (forward.chunk for forward in step if forward.chunk.positions):
                results[int(chunk.req_id)].write(chunk.positions, pieces[chunk.req_id])
        return [result.read() for result in results]

    return run
