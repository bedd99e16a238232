"""Builds a runner's pipeline from its configuration, and warms it up."""

from typing import Any

import torch
from vllm.distributed import get_tp_group

from .. import reductions, settings, warmup
from ..log import logger
from ..pipeline import Pipeline
from ..scorer import Scorer
from ..shapes import Shapes
from . import heads
from .bridge import hpu_execution


class Startup:
    """The pipeline exists before the runner's warm-up, and is checked and compiled after it."""

    @torch.inference_mode()
    def __init__(self, runner: Any) -> None:
        config, lora, model = runner.model_config, runner.lora_config, runner.get_model()
        self._group = get_tp_group()
        self._every_shape = runner.enable_bucketing and not runner.skip_warmup
        self._call = heads.trace(model)

        hidden_size = getattr(self._call and self._call.lm_head, "embedding_dim", None)
        lora_mask = None
        if lora:
            shape = (1, lora.max_loras * lora.max_lora_rank)
            lora_mask = torch.zeros(shape, dtype=lora.lora_dtype, device=runner.device)
        self._probe = warmup.Probe(
            hidden_size or config.get_hidden_size(), config.dtype, runner.device, lora_mask
        )

        execution = hpu_execution(may_compile=not config.enforce_eager)
        head = heads.whole_head(model, self._probe, config.get_vocab_size(), self._group, execution)
        shapes = Shapes.fit(settings.load().rows, config.max_logprobs, head.vocab_size)
        if shapes.rows < settings.load().rows:
            logger.warning(
                "vllm-gaudi-logprobs: lowering %s to %d keeps each tensor under 2 GiB.",
                settings.ROWS,
                shapes.rows,
            )
        # The engine reads the first rank's output, unless each rank runs an engine of its own.
        own_engine = runner.parallel_config.distributed_executor_backend == "external_launcher"
        self.pipeline = Pipeline(
            Scorer(head, reductions.plain, execution),
            shapes,
            raw_logits=config.logprobs_mode.endswith("logits"),
            keep_results=own_engine or self._group.rank_in_group == 0,
            max_host_mb=settings.load().max_host_mb,
        )

    @torch.inference_mode()
    def finish(self) -> None:
        """Call outside compile-only mode, in which the device returns garbage."""
        pipeline, shapes, whole = self.pipeline, self.pipeline.shapes, self.pipeline.plain.head
        # Under VLLM_FULL_WARMUP the runner has just told Dynamo that nothing more will compile.
        with torch.compiler.set_stance("default"):
            if settings.load().scorer == "auto":
                head = heads.shard_head(self._call, whole.vocab_size, self._group) or whole
                warmup.adopt_fused(pipeline, head, self._probe, self._group, self._every_shape)
            if self._every_shape:
                warmup.compile_plain_shapes(pipeline, self._probe)
        logger.info(
            "vllm-gaudi-logprobs: %s scorer on %d vocabulary shard(s); %d shapes (up to %d rows, "
            "k in %s) %s; a tile needs up to about %d MiB of device memory.",
            "fused" if pipeline.fused else "plain",
            pipeline.scorer_for(0).head.group.world_size,
            len(shapes.row_sizes) * len(shapes.k_sizes),
            shapes.rows,
            shapes.k_sizes,
            "warmed up" if self._every_shape else "compile on first use, as warm-up is skipped",
            -(-warmup.tile_bytes(pipeline, self._probe.dtype) // 2**20),
        )
