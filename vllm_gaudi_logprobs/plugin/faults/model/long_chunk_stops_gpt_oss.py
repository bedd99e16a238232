"""vLLM's `MLPBlock` slices axis 1 to the hidden size, and here that axis is the tokens."""

from ...patching.seams import RUNNER
from .. import Fault

FAULT = Fault(
    "long_chunk_stops_gpt_oss",
    "a padded chunk with more tokens than the hidden size stops the engine",
    {RUNNER: "max_num_batched_tokens"},
    remedy="Set VLLM_FLATTEN_INPUT=1.",
    in_model=lambda model: (
        model.model_type == "gpt_oss"
        and not model.setting("flatten_input")
        and model.runner.max_num_batched_tokens > model.config.get_hidden_size()
    ),
)
