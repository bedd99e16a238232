"""Start-up: check the fused scorer against the plain one, and compile every shape."""

from dataclasses import dataclass, replace

import torch
from torch import Tensor

from . import reductions
from .device import Group
from .layout import Span
from .log import logger
from .pipeline import Pipeline
from .scorer import Head, Scorer, Scores
from .settings import ROWS
from .tiles import Tile, Tiler

# Both scorers reduce the same logits in fp32, so only the order of their sums differs.
_TOLERANCE = 1e-3


@dataclass(frozen=True)
class Probe:
    """Makes tiles like a model's, the same on every rank."""

    hidden_size: int
    dtype: torch.dtype
    device: torch.device
    lora_mask: Tensor | None = None  # [1, adapter slots * rank]

    def tile(self, pipeline: Pipeline, rows: int, k: int) -> Tile:
        random = torch.Generator().manual_seed(0)
        shape = (pipeline.shapes.rows, self.hidden_size)
        output = torch.randn(shape, generator=random).to(self.dtype).to(self.device)
        last_id = pipeline.plain.head.vocab_size - 1
        span = Span("probe", k, 0, 0, 0, [last_id * row // (rows - 1) for row in range(rows)])
        tiler = Tiler(pipeline.shapes, pipeline.plain.execution)
        (tile,) = (*tiler.add([span], output, self.lora_mask), *tiler.flush())
        return tile


def rehearse_selection(pipeline: Pipeline, output: Tensor, lora_mask: Tensor | None) -> None:
    """Compile the taking of rows from an output of this shape, into a new tile and a begun one."""
    tiler = Tiler(pipeline.shapes, pipeline.plain.execution)
    for _ in range(2):
        list(tiler.add([Span("probe", 0, 0, 0, 0, [0])], output, lora_mask))


def adopt_fused(
    pipeline: Pipeline, head: Head, probe: Probe, group: Group, every_shape: bool
) -> None:
    """Use the fused scorer on `head` if it agrees with the plain one on every rank of `group`."""
    execution, shapes = pipeline.plain.execution, pipeline.shapes
    backend = execution.compile_backend
    reduce = reductions.compiled_fused(backend) if backend else reductions.fused
    fused = pipeline.fused = Scorer(head, reduce, execution)
    k_sizes = [k for k in shapes.k_sizes if pipeline.scorer_for(k) is fused]
    # One more than the largest k shows whether the last place is tied.
    reference_k = min(k_sizes[-1] + 1, head.vocab_size)

    # No early exit: the other ranks are waiting in each tile's collectives.
    faults, uncompared = [], []
    for rows in shapes.row_sizes if every_shape else shapes.row_sizes[:1]:
        tile = replace(probe.tile(pipeline, rows, 0), padded_k=reference_k)
        expected = _score(pipeline.plain, tile)
        if expected is None:
            uncompared.append(rows)
        for k in k_sizes:
            if fault := _difference(_score(fused, probe.tile(pipeline, rows, k)), expected):
                faults.append(f"{fault} at {rows} rows and k = {k}")

    # The plain scorer needs more memory. Where only it fails, falling back would serve nobody.
    if shapes.row_sizes[0] in uncompared:
        faults.insert(0, "nothing to compare with: the plain scorer failed too")
    elif uncompared:
        logger.warning(
            "vllm-gaudi-logprobs: the plain scorer failed at %s rows, so the fused one is "
            "unchecked there. If the device is short of memory, lower %s.",
            uncompared,
            ROWS,
        )
    if group.all_reduce(torch.tensor([float(len(faults))]).to(probe.device)).cpu().item():
        pipeline.fused = None
        logger.warning(
            "vllm-gaudi-logprobs: the fused scorer failed its start-up check (%s), so every rank "
            "uses the slower plain scorer.",
            faults[0] if faults else "on another rank",
        )


def compile_plain_shapes(pipeline: Pipeline, probe: Probe) -> None:
    """Run the shapes that the fused scorer does not take. Its own ran in its check."""
    for rows in pipeline.shapes.row_sizes:
        for k in pipeline.shapes.k_sizes:
            if pipeline.scorer_for(k) is pipeline.plain:
                _score(pipeline.plain, probe.tile(pipeline, rows, k))


def tile_bytes(pipeline: Pipeline, dtype: torch.dtype) -> int:
    """What the largest tile needs if nothing is fused: logits, two fp32 copies, a mask, top k."""
    k = pipeline.shapes.max_k
    width = pipeline.scorer_for(k).head.shard_size
    return pipeline.shapes.rows * (width * (dtype.itemsize + 9) + 24 * k)


def _score(scorer: Scorer, tile: Tile) -> Scores | None:
    """None after an exception or a NaN."""
    summaries = scorer.launch(tile)
    try:
        scores = scorer.read(summaries, tile.padded_targets)
    except Exception:
        logger.exception("vllm-gaudi-logprobs: reading a probe tile raised an exception.")
        return None
    return None if scores.target.isnan().any() else scores


def _difference(got: Scores | None, expected: Scores | None) -> str | None:
    if got is None:
        return "an exception or NaN"
    if expected is None:
        return None
    k = got.top.shape[1]
    if not torch.allclose(got.target, expected.target, rtol=0, atol=_TOLERANCE):
        return "other target scores"
    if not torch.equal(got.rank, expected.rank):
        return "other ranks"
    if not torch.allclose(got.top, expected.top[:, :k], rtol=0, atol=_TOLERANCE):
        return "other top scores"
    same_as_next = expected.top[:, :-1] == expected.top[:, 1:]
    pad = torch.nn.functional.pad
    tied = pad(same_as_next, (0, 1)) | pad(same_as_next, (1, 0))
    if not ((got.top_ids == expected.top_ids[:, :k]) | tied[:, :k]).all():
        return "other top ids"
    return None
