"""vLLM's `MLPBlock` slices axis 1 to the hidden size, and here that axis is the tokens."""

from ...patching.seams import RUNNER
from .. import Fault, LoadedModel
from .experts import flatten_inputs


def _longest_safe_prompt(model: LoadedModel) -> int | None:
    """None if no chunk can be too long."""
    if model.model_type != "gpt_oss" or model.setting("flatten_input"):
        return None
    size: int = model.config.get_hidden_size()
    if model.runner.max_num_batched_tokens <= size:
        return None
    # The buckets are not made yet. Padding may double a chunk, and merging may lengthen any.
    return 1 if model.runner.use_merged_prefill else size // 2


FAULT = Fault(
    "long_chunk_stops_gpt_oss",
    "a padded chunk with more tokens than the hidden size stops the engine",
    {RUNNER: "max_num_batched_tokens"},
    remedy="Set VLLM_FLATTEN_INPUT=1.",
    in_model=_longest_safe_prompt,
    reaches=lambda request, longest: request.num_prompt_tokens > longest,
)


@FAULT.mend("vllm.model_executor.models.gpt_oss:MLPBlock", "forward")
def flatten(model: LoadedModel) -> None:
    """Gives gpt-oss's experts one axis of tokens."""
    flatten_inputs(model.of_class("MLPBlock"))
