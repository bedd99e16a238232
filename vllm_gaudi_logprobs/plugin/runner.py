"""The `HPUModelRunner` subclass: wiring only."""

from typing import Any

from vllm.v1.outputs import LogprobsTensors

from ..pipeline import Pipeline
from ..warmup import rehearse_selection
from . import mid_prompt, steps
from .startup import Startup


def subclass(base: Any) -> type:
    """`base` is whatever runner the worker would have built."""

    class PromptLogprobsRunner(base):  # type: ignore[misc]
        _pipeline: Pipeline | None = None  # a pooling model has none
        _warming_up = False

        def warmup_model(self) -> None:
            if self._pipeline or self.is_pooling_model:  # the worker may call this twice
                super().warmup_model()
                return
            startup = Startup(self)
            self._pipeline, self._warming_up = startup.pipeline, True
            super().warmup_model()
            self._warming_up = False
            startup.finish()

        def _update_states(self, scheduler_output: Any, *args: Any, **kwargs: Any) -> Any:
            result = super()._update_states(scheduler_output, *args, **kwargs)
            self.input_batch.num_prompt_logprobs.clear()  # switches the stock path off
            if self._pipeline:
                for req_id in steps.ended(scheduler_output):
                    self._pipeline.accumulator.remove(req_id)
                self._pipeline.begin(steps.chunks(scheduler_output, self.requests))
            return result

        def sample_tokens(self, grammar_output: Any) -> Any:
            if self._pipeline and self._pipeline.is_mid_prompt and not self.use_async_scheduling:
                return mid_prompt.sample(self, super().sample_tokens, grammar_output)
            return super().sample_tokens(grammar_output)

        def _prepare_inputs(self, scheduler_output: Any, *args: Any, **kwargs: Any) -> Any:
            inputs = super()._prepare_inputs(scheduler_output, *args, **kwargs)
            if self._pipeline:
                scheduled = scheduler_output.num_scheduled_tokens
                self._pipeline.expect(steps.prefills(inputs), scheduled, self.use_merged_prefill)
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
            if self._pipeline:
                self._pipeline.collect(token_ids, result[0], lora_logits_mask)
                if self._warming_up and attn_metadata.is_prompt:
                    rehearse_selection(self._pipeline, result[0], lora_logits_mask)
            return result

        def _get_prompt_logprobs_dict(self, *args: Any, **kwargs: Any) -> dict[str, Any]:
            results = self._pipeline.finish() if self._pipeline else {}
            return {req_id: LogprobsTensors(*result) for req_id, result in results.items()}

    return PromptLogprobsRunner
