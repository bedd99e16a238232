"""Builds a runner's pipeline from its configuration."""

import json
import os
from collections.abc import Callable
from functools import partial
from pathlib import Path

import torch
from torch import Tensor

from .... import settings
from ....hpu import hpu_execution
from ....log import logger
from ....scoring import factory, warmup
from ....scoring.pipeline import Pipeline
from ....scoring.shapes import Columns, Shapes
from ...patching import compat
from ...patching.seams import Runner
from ...wire import array_route
from . import heads
from .ranks import tensor_parallel_ranks


def rehearsal(runner: Runner) -> Callable[[Tensor, Tensor | None], None]:
    """To be called with each prefill output and LoRA mask of the runner's own warm-up."""
    shapes = _shapes(runner, runner.model_config.get_vocab_size())
    return partial(warmup.rehearse_selection, shapes, hpu_execution(may_compile=False))


@torch.inference_mode()
def pipeline(runner: Runner) -> Pipeline:
    config, model, ranks = runner.model_config, runner.get_model(), tensor_parallel_ranks()
    execution = hpu_execution(may_compile=not config.enforce_eager)
    every_shape = runner.enable_bucketing and not runner.skip_warmup
    # The engine reads the first rank's output, unless each rank runs an engine of its own.
    own_engine = runner.parallel_config.distributed_executor_backend == "external_launcher"

    # Under VLLM_FULL_WARMUP the runner has just told Dynamo that nothing more will compile.
    with torch.compiler.set_stance("default"):
        call = heads.trace(model)
        probe = None if is_calibrating() else _probe(runner, call)
        head = heads.whole_head(model, probe, config.get_vocab_size(), ranks, execution)
        built = factory.build(
            head,
            _shapes(runner, head.vocab_size),
            execution,
            settings.load(),
            probe,
            shard=heads.shard_head(call, head.vocab_size, ranks),
            every_shape=every_shape,
            raw_logits=config.logprobs_mode.endswith("logits"),
            keep_results=own_engine or ranks.rank == 0,
        )
    _announce(built, config.dtype, is_warm=every_shape and probe is not None)
    return built


def _shapes(runner: Runner, vocab_size: int) -> Shapes:
    """The extras take more shapes, so they are prepared only where a request can ask for them."""
    extras = array_route.is_asked_for() or compat.takes_chosen_ids(runner.vllm_config)
    return Shapes.fit(settings.load().rows, runner.model_config.max_logprobs, vocab_size, extras)


def _probe(runner: Runner, call: heads.HeadCall | None) -> warmup.Probe:
    config, lora, mask = runner.model_config, runner.lora_config, None
    if lora:
        mask = torch.zeros(1, lora.max_loras * lora.max_lora_rank, dtype=lora.lora_dtype)
    hidden_size = getattr(call and call.lm_head, "embedding_dim", None) or config.get_hidden_size()
    return warmup.Probe(hidden_size, config.dtype, runner.device, mask)


def is_calibrating() -> bool:
    """FP8 calibration records the range of the head's inputs, which random probes would distort."""
    try:
        mode = json.loads(Path(os.environ["QUANT_CONFIG"]).read_bytes())["mode"]
    except (LookupError, OSError, TypeError, ValueError):
        return False
    return str(mode).upper() in ("MEASURE", "SHAPE")


def _announce(built: Pipeline, dtype: torch.dtype, is_warm: bool) -> None:
    shapes = built.shapes
    if shapes.rows < settings.load().rows:
        message = "vllm-gaudi-logprobs: lowering %s to %d keeps each tensor under 2 GiB."
        logger.warning(message, settings.ROWS, shapes.rows)
    # If nothing is fused: the logits, two fp32 copies and a mask, and the summary's columns.
    width = len(built.scorer_for(max(shapes.column_sets)).head.shards[0])
    row_bytes = width * (dtype.itemsize + 9) + 24 * shapes.max_k
    row_bytes += shapes.extras * (4 * width + 16 * shapes.max_k)
    logger.info(
        "vllm-gaudi-logprobs: %s scorer on %d vocabulary shard(s); %d shapes (up to %d rows, "
        "k in %s%s) %s; a tile needs up to about %d MiB of device memory.",
        built.scorer_name,
        len(built.scorer_for(Columns(0)).head.shards),
        len(shapes.row_sizes) * len(shapes.column_sets),
        shapes.rows,
        shapes.k_sizes,
        ", with and without entropy and chosen ids" if shapes.extras else "",
        "warmed up" if is_warm else "compile on first use, as warm-up is skipped",
        -(-shapes.rows * row_bytes // 2**20),
    )
