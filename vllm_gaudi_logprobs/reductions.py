"""Two ways to reduce a tile's logits, or one rank's shard of them, to a summary.

A summary is one fp32 tensor [rows, 4 + 2k], so that it takes one collective and one copy:

    target logit | logits >= target | peak | log(sum(exp(logit - peak))) | top k | their ids

fp32 holds counts and ids exactly up to 2**24.
"""

import types
from collections.abc import Callable

import torch
from torch import Tensor

Reduction = Callable[[Tensor, Tensor, int], Tensor]  # logits [rows, V], target [rows, 1], k

_BLOCK = 128
_FLOOR = -1e30  # the peak of a shard that is all -inf, where -inf would give NaN


def plain(logits: Tensor, target: Tensor, k: int) -> Tensor:
    """The reference: a whole log-softmax, and `topk` over the whole vocabulary."""
    logits = logits.float()
    log_total = -logits.log_softmax(-1).amax(-1, keepdim=True)
    count = (logits >= target).sum(-1, keepdim=True, dtype=torch.float32)
    columns = [target, count, logits.amax(-1, keepdim=True), log_total]
    if k:
        values, ids = _best(logits, k)
        columns += [values, ids.float()]
    return torch.cat(columns, -1)


def fused(logits: Tensor, target: Tensor, k: int) -> Tensor:
    """Two passes over the logits; once compiled, nothing of their size is written."""
    rows, width = logits.shape
    block = min(_BLOCK, width)
    cut = width // block * block
    blocks = logits[:, :cut].reshape(rows, -1, block)  # [rows, blocks, block]
    tail = logits[:, cut:].float() if cut < width else None  # [rows, less than a block]

    block_peaks = blocks.amax(-1).float()  # [rows, blocks]
    peak = _beside(block_peaks, tail).amax(-1, keepdim=True).clamp(min=_FLOOR)

    # Summing block by block also keeps small terms from vanishing beside a large one.
    totals = (blocks.float() - peak.unsqueeze(-1)).exp_().sum(-1)
    counts = (blocks.float() >= target.unsqueeze(-1)).sum(-1, dtype=torch.float32)
    if tail is not None:
        totals = _beside(totals, (tail - peak).exp())
        counts = _beside(counts, (tail >= target).float())
    columns = [target, counts.sum(-1, keepdim=True), peak, totals.sum(-1, keepdim=True).log()]

    if k:
        # The k blocks with the highest peaks, and the tail, hold the top k.
        chosen = _best(block_peaks, min(k, cut // block))[1].unsqueeze(-1)  # [rows, <= k, 1]
        values = blocks.gather(1, chosen.expand(-1, -1, block)).flatten(1).float()
        offsets = torch.arange(block, dtype=torch.float32, device=logits.device)
        ids = (chosen.float() * block + offsets).flatten(1)
        if tail is not None:
            values = _beside(values, tail)
            ids = _beside(ids, (offsets[: width - cut] + cut).expand(rows, -1))
        values, places = _best(values, k)
        columns += [values, ids.gather(1, places)]
    return torch.cat(columns, -1)


def compiled_fused(backend: str) -> Reduction:
    """`fused`, compiled statically for each shape."""
    variants: dict[tuple[torch.Size, int], Reduction] = {}

    def reduce(logits: Tensor, target: Tensor, k: int) -> Tensor:
        key = (logits.shape, k)
        if key not in variants:
            # Dynamo allows a code object only 8 recompiles, so each shape gets its own copy.
            copy = types.FunctionType(fused.__code__.replace(), fused.__globals__)
            variants[key] = torch.compile(copy, backend=backend, dynamic=False, fullgraph=True)
        return variants[key](logits, target, k)

    return reduce


def _best(values: Tensor, k: int) -> tuple[Tensor, Tensor]:
    # On Gaudi `topk` is a sort, whatever k is.
    return values.max(-1, keepdim=True) if k == 1 else values.topk(k, -1)


def _beside(left: Tensor, right: Tensor | None) -> Tensor:
    return left if right is None else torch.cat([left, right], -1)
