"""Layers of vLLM that expect [tokens, hidden], where the runner passes [batch, tokens, hidden]."""

from typing import Any

from ..patching import compat
from ..patching.fault import FIELD_REPORTS, PULLS, Fault, LoadedModel
from ..patching.hooks import Call, wrap_each
from ..patching.seams import RUNNER
from .configs import BACK_END, on_the_back_end, stated_rope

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
    at_risk=lambda model: model.model_type == "glm4v_moe",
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
    # The buckets are not made yet. Padding may double a chunk, and merging may lengthen any.
    return 1 if model.runner.use_merged_prefill else size // 2


# vLLM's `MLPBlock` slices axis 1 to the hidden size, and here that axis is the tokens.
GPT_OSS = Fault(
    "long_chunk_stops_gpt_oss",
    "a padded chunk with more tokens than the hidden size stops the engine",
    remedy="Set VLLM_FLATTEN_INPUT=1.",
    at_risk=lambda model: model.model_type == "gpt_oss",
    in_model=_longest_safe_prompt,
    reaches=lambda request, longest: request.num_prompt_tokens > longest,
)
_flatten_the_input_of(GPT_OSS, "vllm.model_executor.models.gpt_oss:MLPBlock")


_FLAT_MODELS = ("afmoe", "gemma4_text", "hy_v3", "mellum", "minicpm3")

# The runner flattens the input of a few model types, and these need that too.
FLAT_MODELS = Fault(
    "model_stops_on_batches",
    "this model stops the engine at its first request, as it expects one axis of tokens",
    remedy="Set VLLM_FLATTEN_INPUT=1.",
    at_risk=lambda model: model.model_type in _FLAT_MODELS and not model.setting("flatten_input"),
)


@FLAT_MODELS.mend(RUNNER, "get_model")
def flatten_the_tokens(model: LoadedModel) -> bool:
    """Gives the model one axis of tokens, as VLLM_FLATTEN_INPUT does."""
    return wrap_each([model.runner.get_model()], "forward", _on_flat_ids)


def _on_flat_ids(call: Call, input_ids: Any) -> Any:
    return call(input_ids=input_ids.flatten())


# The Transformers back end takes its input for a single line of tokens.
BACK_END_BATCHES = Fault(
    "back_end_stops_on_batches",
    "on the Transformers back end, two requests in one forward may stop the engine",
    BACK_END,
    at_risk=on_the_back_end,
)


@BACK_END_BATCHES.mend(RUNNER, "get_model")
def join_the_lines(model: LoadedModel) -> bool:
    """Gives the Transformers back end a batch as one line of tokens."""
    return wrap_each([model.runner.get_model()], "forward", _on_one_line)


def _on_one_line(call: Call, input_ids: Any, positions: Any, *, inputs_embeds: Any = None) -> Any:
    if positions.numel() == input_ids.numel():  # M-RoPE's are [3, tokens] already
        positions = positions.flatten()
    if inputs_embeds is not None:
        inputs_embeds = inputs_embeds.flatten(0, -2)
    return call(input_ids=input_ids.flatten(), positions=positions, inputs_embeds=inputs_embeds)


# vLLM's LongRoPE expects one axis of tokens, and the runner passes [batch, tokens].
LONGROPE_STOPS = Fault(
    "longrope_stops_the_engine",
    "a model with LongRoPE stops the engine at its first request",
    BACK_END | {LONGROPE: "forward(positions, query, key)"},
    is_needed=lambda: compat.is_before(0, 33),
    upstream=f"{PULLS}1820",
    at_risk=lambda model: bool(stated_rope(model, "longrope")) and not on_the_back_end(model),
    in_model=lambda model: bool(model.of_class(LONGROPE_CLASS)),
)


@LONGROPE_STOPS.mend(LONGROPE, "forward")
def flatten_for_longrope(model: LoadedModel) -> bool:
    """Gives LongRoPE one axis of tokens."""
    return wrap_each(model.of_class(LONGROPE_CLASS), "forward", _on_flat_tokens)


def _on_flat_tokens(call: Call, positions: Any, query: Any, key: Any) -> tuple[Any, Any]:
    turned = call(positions=positions.flatten(), query=query.flatten(0, -2), key=key.flatten(0, -2))
    return turned[0].view(query.shape), turned[1].view(key.shape)
