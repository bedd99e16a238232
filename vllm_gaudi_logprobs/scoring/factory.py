"""Builds a pipeline that is checked, compiled and ready to serve."""

from .. import log
from ..settings import Settings
from . import reductions, warmup
from .device import Execution
from .pipeline import Pipeline
from .scorer import Head, Scorer
from .shapes import Shapes

# Beyond this, narrowing by blocks saves nothing and the shards' summaries get large.
_MAX_FUSED_K = 2048


def build(
    head: Head,
    shapes: Shapes,
    execution: Execution,
    settings: Settings,
    probe: warmup.Probe | None,
    *,
    shard: Head | None = None,
    every_shape: bool = False,
    raw_logits: bool = False,
    keep_results: bool = True,
) -> Pipeline:
    """The fused scorer works on `shard`, or else on `head`, and takes the tiles it was checked on.

    Without `every_shape`, only the smallest tiles are checked. Without a `probe`, nothing is run
    and the plain scorer serves. Call this outside compile-only mode, which returns garbage.
    """
    plain, fused = Scorer(head, reductions.plain, execution), {}
    if probe and settings.scorer == "auto":
        backend = execution.compile_backend
        reduce = reductions.compiled_fused(backend) if backend else reductions.fused
        scorer = Scorer(shard or head, reduce, execution)
        most = min(_MAX_FUSED_K, len(scorer.head.shards[-1]))
        column_sets = [columns for columns in shapes.column_sets if columns.k <= most]
        row_sizes = shapes.row_sizes if every_shape else shapes.row_sizes[:1]
        if warmup.agrees(scorer, plain, probe, shapes, row_sizes, column_sets):
            fused = dict.fromkeys(column_sets, scorer)
    if probe and every_shape:
        for columns in shapes.column_sets:
            for rows in () if columns in fused else shapes.row_sizes:
                probe.score(plain, shapes, rows, columns)
    log.flush()  # a probe's traceback must not hold back a request's
    return Pipeline(
        plain,
        fused,
        shapes,
        raw_logits=raw_logits,
        keep_results=keep_results,
        max_host_mb=settings.max_host_mb,
    )
