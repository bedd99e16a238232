"""Settings in a checkpoint's config that vLLM or the runner overlooks."""

import copy
from typing import Any

from ..patching.fault import Fault, LoadedModel
from ..patching.hooks import Call, wrap_each
from ..patching.seams import MODEL_CONFIG, RUNNER
from .configs import BACK_END, on_the_back_end

_MODELS = "vllm.model_executor.models"
_IMPL = "vllm_gaudi.attention.backends.hpu_attn:HPUAttentionImpl"


def _attention_chunk(model: LoadedModel) -> Any:
    """Some configs state a size that none of their layers uses."""
    is_used = "chunked_attention" in (model.stated("layer_types") or ())
    return is_used and model.stated("attention_chunk_size")


def _unmasked_chunk(model: LoadedModel) -> Any:
    if not (size := _attention_chunk(model)):
        return None
    is_masked = any(layer.is_chunked_attention for layer in model.of_class("HPUAttentionImpl"))
    return None if is_masked and model.runner.model_has_chunked_attention else size


# The runner looks for the size under `text_config`, which only a multimodal checkpoint has.
ATTENTION_CHUNKS = Fault(
    "attention_chunks_ignored",
    "scores past the first attention chunk are off: attention crosses the chunks' borders",
    {
        RUNNER: "model_has_chunked_attention",
        "vllm.model_executor.layers.attention.attention:Attention": "impl",
    },
    at_risk=_attention_chunk,
    in_model=_unmasked_chunk,
    reaches=lambda request, size: request.num_prompt_tokens > size + 1,
)


@ATTENTION_CHUNKS.mend(_IMPL, "is_chunked_attention")
def mask_the_chunks(model: LoadedModel) -> bool:
    """Sets up a text-only Llama 4 as the runner sets up the multimodal one."""
    layers, config = model.of_class("ChunkedLocalAttention"), model.config.hf_config
    vars(config).setdefault("text_config", copy.copy(config))
    for layer in layers:
        layer.impl.is_chunked_attention = True
    model.runner.model_has_chunked_attention = True
    return True


_TUNING = "attn_temperature_tuning"


def _first_tuned_length(model: LoadedModel) -> Any:
    length = model.model_type.startswith("llama4") and model.stated("floor_scale")
    return length if length and model.config.max_model_len > length else None


def _wants_tuning(model: LoadedModel) -> bool:
    """The checkpoint's config is read again, since vLLM has overwritten this value in its copy."""
    from vllm.transformers_utils.config import get_config

    served = model.config
    saved = get_config(served.hf_config_path or served.model, False, served.revision)
    values = vars(vars(saved).get("text_config", saved)) | served.override_generation_config
    return bool(values[_TUNING])


def _mistuned_length(model: LoadedModel) -> Any:
    if not (length := _first_tuned_length(model)):
        return None
    tuned = {it.attn_temperature_tuning for it in model.of_class("Llama4Attention") if it.nope}
    return length if tuned - {_wants_tuning(model)} else None


# From `floor_scale` on, Llama 4 sharpens attention in its layers without RoPE. vLLM does that only
# if --max-model-len is above 32,768, whatever the checkpoint says.
TEMPERATURE = Fault(
    "attention_temperature_ignored",
    "scores past Llama 4's floor_scale are off: its attention temperature is not as configured",
    {
        MODEL_CONFIG: "hf_config_path max_model_len model override_generation_config revision",
        f"{_MODELS}.llama4:Llama4Attention": "nope",
        "vllm.transformers_utils.config": "get_config(model, trust_remote_code, revision)",
    },
    remedy="Set --max-model-len above 32768.",
    at_risk=_first_tuned_length,
    in_model=_mistuned_length,
    reaches=lambda request, length: request.num_prompt_tokens > length,
)


@TEMPERATURE.mend(f"{_MODELS}.llama4:Llama4Attention", _TUNING)
def tune_as_configured(model: LoadedModel) -> bool:
    """Tunes Llama 4's attention temperature if its checkpoint says so."""
    is_wanted = _wants_tuning(model)
    for layer in model.of_class("Llama4Attention"):
        layer.attn_temperature_tuning = layer.nope and is_wanted
    return True


def _query_scale(model: LoadedModel) -> dict[str, Any]:
    """The parameters of RoPE, if they also scale the queries. The back end applies that itself."""
    rope = model.stated("rope_parameters") or {}
    return rope if rope.get("llama_4_scaling_beta") and not on_the_back_end(model) else {}


def _first_scaled_position(model: LoadedModel) -> Any:
    return _query_scale(model).get("original_max_position_embeddings")


# Ministral 3 scales its queries by their position. vLLM reads that from Mistral's own config alone.
QUERY_SCALE = Fault(
    "query_scale_ignored",
    "scores past the model's original length are off: queries are not scaled by their position",
    BACK_END
    | {
        f"{_MODELS}.mistral:MistralAttention": """llama_4_scaling_beta
            llama_4_scaling_original_max_position_embeddings"""
    },
    remedy="Serve the checkpoint in Mistral's own format.",
    at_risk=_first_scaled_position,
    in_model=lambda model: (
        _query_scale(model)
        and not all(layer.do_llama_4_scaling for layer in model.of_class("MistralAttention"))
        and _first_scaled_position(model)
    ),
    reaches=lambda request, position: request.num_prompt_tokens > position + 1,
)


@QUERY_SCALE.mend(f"{_MODELS}.mistral:MistralAttention", "do_llama_4_scaling")
def scale_the_queries(model: LoadedModel) -> bool:
    """Gives Ministral 3's attention the values that Mistral's own config would."""
    for layer in model.of_class("MistralAttention"):
        layer.llama_4_scaling_beta = _query_scale(model)["llama_4_scaling_beta"]
        layer.llama_4_scaling_original_max_position_embeddings = _first_scaled_position(model)
        layer.do_llama_4_scaling = True
    return True


# The runner pads positions with -1, where that scale is the logarithm of 0. The NaN then spreads
# from the padding's keys to every row.
PADDED_POSITIONS = Fault(
    "query_scale_nan_in_padding",
    "a prompt that is padded gives NaN: the scale of the padding's queries is not finite",
    at_risk=lambda model: bool(
        model.stated("llama_4_scaling")
        or (model.stated("rope_parameters") or {}).get("llama_4_scaling_beta")
    ),
)


@PADDED_POSITIONS.mend(RUNNER, "get_model")
def pad_with_position_zero(model: LoadedModel) -> bool:
    """Gives the padding position 0."""
    return wrap_each([model.runner.get_model()], "forward", _on_real_positions)


def _on_real_positions(call: Call, input_ids: Any, positions: Any) -> Any:
    return call(positions=positions.clamp(min=0))


# vLLM loads the bias of Phi-3.5-MoE's head, and does not pass it to the logits processor.
HEAD_BIAS = Fault(
    "head_bias_dropped",
    "all scores are off: the head's bias is left out",
    BACK_END
    | {
        f"{_MODELS}.phimoe:PhiMoEForCausalLM": "lm_head logits_processor",
        "vllm.model_executor.layers.vocab_parallel_embedding:ParallelLMHead": "bias",
    },
    at_risk=lambda model: (
        model.model_type == "phimoe"
        and bool(model.stated("lm_head_bias"))
        and not on_the_back_end(model)
    ),
)


@HEAD_BIAS.mend(f"{_MODELS}.phimoe:PhiMoEForCausalLM", "compute_logits")
def pass_the_bias(model: LoadedModel) -> bool:
    """Computes Phi-3.5-MoE's logits with the head's bias."""
    (phi,) = model.of_class("PhiMoEForCausalLM")

    def compute_logits(hidden_states: Any) -> Any:
        return phi.logits_processor(phi.lm_head, hidden_states, phi.lm_head.bias)

    phi.compute_logits = compute_logits
    return True
