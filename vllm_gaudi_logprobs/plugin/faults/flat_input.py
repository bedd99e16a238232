"""Layers of vLLM that expect [tokens, hidden], where the runner passes [batch, tokens, hidden]."""

from typing import Any

from ..patching import compat
from ..patching.fault import FIELD_REPORTS, PULLS, Fault, LoadedModel
from ..patching.hooks import Call, wrap_each
from ..patching.seams import (
    RUNNER,
)

LONGROPE_CLASS = "Phi3LongRoPEScaledRotaryEmbedding"
LONGROPE = (
    f"vllm.model_executor.layers.rotary_embedding.phi3_long_rope_scaled_rope:{LONGROPE_CLASS}"
)


def _flatten_the_input_of(fault: Fault, place: str) -> None:
    @fault.mend(place, "forward")
    def flatten(model: LoadedModel) -> bool:
        """Gives these layers one axis of tokens."""
        return wrap_each(model.of_class(place.partition(":")[2]), "forward", _on_flat_input)


def _on_flat_input(call: Call, hidden: Any) -> Any:
    return call(hidden=hidden.flatten(0, -2)).view(hidden.shape)


# GLM-4.5's experts take only a flat input. The runner flattens GLM-4.5's, but not GLM-4.5V's.
GLM = Fault(
    "glm_experts_stop_on_batches",
    "GLM-4.5V stops the engine at its first request",
    upstream=f"{FIELD_REPORTS}glm4-moe-3d-input.md",
    in_model=lambda model: (
        bool(model.of_class("Glm4MoE"))
        and not (model.model_type == "glm4_moe" and model.setting("flatten_input"))
    ),
)
_flatten_the_input_of(GLM, "vllm.model_executor.models.glm4_moe:Glm4MoE")


def _longest_safe_prompt(model: LoadedModel) -> int | None:
    """None if no chunk can be too long."""
    if model.model_type != "gpt_oss" or model.setting("flatten_input"):
        return None
    size: int = model.config.get_hidden_size()
    if model.runner.max_num_batched_tokens <= size:
        return None
    # The buckets are not made yet. Padding may double a chunk, and merging may lengthen any.
    return 1 if model.runner.use_merged_prefill else size // 2


# vLLM's `MLPBlock` slices axis 1 to the hidden size, and here that axis is the tokens.
GPT_OSS = Fault(
    "long_chunk_stops_gpt_oss",
    "a padded chunk with more tokens than the hidden size stops the engine",
    {RUNNER: "max_num_batched_tokens"},
    remedy="Set VLLM_FLATTEN_INPUT=1.",
    at_risk=lambda model: model.model_type == "gpt_oss",
    in_model=_longest_safe_prompt,
    reaches=lambda request, longest: request.num_prompt_tokens > longest,
)
_flatten_the_input_of(GPT_OSS, "vllm.model_executor.models.gpt_oss:MLPBlock")


# vLLM's LongRoPE expects one axis of tokens, and the runner passes [batch, tokens].
LONGROPE_STOPS = Fault(
    "longrope_stops_the_engine",
    "a model with LongRoPE stops the engine at its first request",
    {LONGROPE: "forward(positions, query, key)"},
    is_needed=lambda: compat.is_before(0, 33),
    upstream=f"{PULLS}1820",
    in_model=lambda model: bool(model.of_class(LONGROPE_CLASS)),
)


@LONGROPE_STOPS.mend(LONGROPE, "forward")
def flatten_for_longrope(model: LoadedModel) -> bool:
    """Gives LongRoPE one axis of tokens."""
    return wrap_each(model.of_class(LONGROPE_CLASS), "forward", _on_flat_tokens)


def _on_flat_tokens(call: Call, positions: Any, query: Any, key: Any) -> tuple[Any, Any]:
    turned = call(positions=positions.flatten(), query=query.flatten(0, -2), key=key.flatten(0, -2))
    return turned[0].view(query.shape), turned[1].view(key.shape)
