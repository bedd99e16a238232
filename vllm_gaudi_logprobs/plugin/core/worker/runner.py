"""The `HPUModelRunner` subclass: wiring only."""

from collections.abc import Callable, Sequence
from typing import Any

from torch import Tensor
from vllm.distributed.parallel_state import get_pp_group

from ....log import logger
from ....scoring.accumulator import ChunkResult
from ....scoring.pipeline import Pipeline
from ...patching.seams import Step
from ...wire.status import ModelStatus
from . import model_faults, startup, steps


def subclass(base: Any) -> type:
    """`base` is whatever runner the worker would have built, at start-up or at a model swap."""
    logger.info("vllm-gaudi-logprobs: active; this worker's runner scores prompt logprobs with it.")

    class PromptLogprobsRunner(base):  # type: ignore[misc]
        scoring_pipeline: Pipeline | None = None  # a pooling model has none
        model_status: ModelStatus | None = None
        _shared_lines: Sequence[Tensor] = ()
        _rehearse: Callable[[Any, Tensor | None], None] | None = None

        def load_model(self, *args: Any, **kwargs: Any) -> Any:
            result = super().load_model(*args, **kwargs)
            self.model_status = model_faults.search_and_mend(self)
            return result

        def warmup_model(self) -> None:
            # The worker may call this twice. Of several pipeline stages, only the last has a head.
            if self.scoring_pipeline or self.is_pooling_model or not get_pp_group().is_last_rank:
                super().warmup_model()
                return
            self._rehearse = startup.rehearsal(self)
            try:
                super().warmup_model()
            finally:
                self._rehearse = None
            self.scoring_pipeline = startup.pipeline(self)
            if self.model_status:
                self.model_status["scorer"] = self.scoring_pipeline.scorer_name

        def _update_states(self, scheduler_output: Step, *args: Any, **kwargs: Any) -> Any:
            result = super()._update_states(scheduler_output, *args, **kwargs)
            chunks = list(steps.chunks(scheduler_output, self))
            steps.list_as_scored(chunks, self)
            if self.scoring_pipeline:
                self.scoring_pipeline.begin(chunks)
            return result

        def _prepare_inputs(self, scheduler_output: Step, *args: Any, **kwargs: Any) -> Any:
            inputs = super()._prepare_inputs(scheduler_output, *args, **kwargs)
            if self.scoring_pipeline:
                forwards, scheduled = steps.prefills(inputs), scheduler_output.num_scheduled_tokens
                self.scoring_pipeline.expect(forwards, scheduled, self.use_merged_prefill)
                self._shared_lines = steps.shared_lines(inputs, self)
            return inputs

        def _execute_model_generic(
            self,
            token_ids: Any,
            position_ids: Any,
            attn_metadata: Any,
            logits_indices: Any,
            kv_caches: Any,
            lora_logits_mask: Any,
            *args: Any,
            **kwargs: Any,
        ) -> Any:
            inputs = (token_ids, position_ids, attn_metadata, logits_indices, kv_caches)
            result = super()._execute_model_generic(*inputs, lora_logits_mask, *args, **kwargs)
            output = result[0] if isinstance(result, tuple) else None  # a patch may return anything
            if self.scoring_pipeline:
                self.scoring_pipeline.collect(token_ids, output, lora_logits_mask)
            elif self._rehearse and attn_metadata.is_prompt:
                self._rehearse(output, lora_logits_mask)
            if isinstance(output, Tensor) and any(it is token_ids for it in self._shared_lines):
                return output.flatten(0, -2), *result[1:]
            return result

        def _get_prompt_logprobs_dict(self, *args: Any, **kwargs: Any) -> dict[str, ChunkResult]:
            """vLLM never sees these: the score keeper takes them out of the step's output."""
            return self.scoring_pipeline.finish() if self.scoring_pipeline else {}

    return PromptLogprobsRunner
