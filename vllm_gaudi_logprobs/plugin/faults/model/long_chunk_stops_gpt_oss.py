"""vLLM's `MLPBlock` slices axis 1 to the hidden size, and here that axis is the tokens."""

from ...patching.seams import RUNNER
from .. import Fault, LoadedModel
from .experts import flatten_inputs


def _hidden_size_if_exceeded(model: LoadedModel) -> int:
    if model.model_type != "gpt_oss" or model.setting("flatten_input"):
        return 0
    size: int = model.config.get_hidden_size()
    return size if model.runner.max_num_batched_tokens > size else 0


FAULT = Fault(
    "long_chunk_stops_gpt_oss",
    "a padded chunk with more tokens than the hidden size stops the engine",
    {RUNNER: "max_num_batched_tokens"},
    remedy="Set VLLM_FLATTEN_INPUT=1.",
    in_model=_hidden_size_if_exceeded,
    reaches=lambda request, size: 2 * request.num_prompt_tokens > size,  # padding may double it
)


@FAULT.mend("vllm.model_executor.models.gpt_oss:MLPBlock", "forward")
def flatten(model: LoadedModel) -> None:
    """Gives gpt-oss's experts one axis of tokens."""
    flatten_inputs(model.of_class("MLPBlock"))
