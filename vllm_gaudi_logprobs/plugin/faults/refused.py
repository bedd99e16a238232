"""Faults that no small hook mends. Each is a row of data, and refuses the requests it reaches."""

from typing import Any

from ..patching.fault import PULLS, Fault, LoadedModel
from ..patching.seams import MODEL_CONFIG, RUNNER
from .configs import BACK_END, on_the_back_end, stated_rope
from .flat_input import LONGROPE, LONGROPE_CLASS

_NATIVE = "Serve it with vLLM's own code for the model, if there is any."


def _if_exceeded(model: LoadedModel, length: Any) -> Any:
    return length if length and model.config.max_model_len > length else None


def _original_length_if_exceeded(model: LoadedModel) -> Any:
    rope = stated_rope(model, "longrope")
    return _if_exceeded(model, rope.get("original_max_position_embeddings"))


def _longest_with_wrong_factors(model: LoadedModel) -> int:
    ropes = [rope for rope in model.of_class(LONGROPE_CLASS) if rope.use_long_rope]
    return max((rope.original_max_position_embeddings for rope in ropes), default=0)


# vLLM picks LongRoPE's factors by --max-model-len, where the model picks by the prompt's length.
# There is no mend: a request's keys would then depend on its length, and a cached prefix would not.
LONGROPE_FACTORS = Fault(
    "longrope",
    "prompts within the model's original length are off: they get the long RoPE factors",
    BACK_END
    | {MODEL_CONFIG: "max_model_len", LONGROPE: "original_max_position_embeddings use_long_rope"},
    remedy="Lower --max-model-len to the model's original_max_position_embeddings.",
    at_risk=lambda model: not on_the_back_end(model) and _original_length_if_exceeded(model),
    in_model=_longest_with_wrong_factors,
    reaches=lambda request, original: request.num_prompt_tokens <= original,
)


def _longest_unstretched(model: LoadedModel) -> Any:
    rope = stated_rope(model, "dynamic")
    return rope and "alpha" not in rope and model.stated("max_position_embeddings")


# Dynamic RoPE is stretched to the length of a long prompt. vLLM's table ends before such a prompt
# does, and the Transformers back end stretches it anew for each chunk.
DYNAMIC_ROPE = Fault(
    "dynamic_rope",
    "prompts past max_position_embeddings are off: RoPE is not stretched to their length",
    {MODEL_CONFIG: "max_model_len"},
    remedy="Score shorter prompts.",
    at_risk=lambda model: _if_exceeded(model, _longest_unstretched(model)),
    reaches=lambda request, longest: request.num_prompt_tokens > longest,
)


def _masks_images_causally(model: LoadedModel) -> bool:
    """From v0.30.0 on, a runner that opens the mask within Gemma 4's images says so."""
    is_opened = vars(model.runner).get("_gemma4_mm_prefix")
    return bool(model.runner.supports_mm_inputs and model.config.is_mm_prefix_lm and not is_opened)


# The runner's masks are causal, though some models let an image's tokens see each other.
CAUSAL_IMAGES = Fault(
    "images_masked_causally",
    "scores from an image on are off: its tokens do not see the later ones; text is right",
    {
        MODEL_CONFIG: "is_mm_prefix_lm",
        RUNNER: "supports_mm_inputs",
        "vllm.multimodal.inputs:MultiModalFeatureSpec": "modality",
    },
    upstream=f"{PULLS}1797",
    remedy="Score text alone. For Gemma 4, vllm-gaudi v0.30.0 has the mask.",
    at_risk=lambda model: model.config.is_mm_prefix_lm,
    in_model=_masks_images_causally,
    reaches=lambda request, found: any(x.modality != "audio" for x in request.mm_features or ()),
)


def _most_keys_chosen(model: LoadedModel) -> Any:
    """DeepSeek's indexer chooses tokens. MiniMax-M3's chooses blocks, in either of two configs."""
    nested = model.stated("sparse_attention_config") or {}
    blocks = model.stated("index_topk_blocks") or nested.get("sparse_topk_blocks")
    size = model.stated("index_block_size") or nested.get("sparse_block_size")
    return blocks * size if blocks and size else model.stated("index_topk")


# vllm-gaudi runs no indexer. The last token is only a target, so one token more is still right.
SPARSE_ATTENTION = Fault(
    "sparse_attention_runs_dense",
    "scores past the keys that the indexer may choose are off: a token attends to all before it",
    upstream=f"{PULLS}1760",
    remedy="Score shorter prompts, or accept the fault on a vllm-gaudi that has the indexer.",
    at_risk=_most_keys_chosen,
    reaches=lambda request, most_keys: request.num_prompt_tokens > most_keys + 1,
)


def _states_windows(model: LoadedModel) -> bool:
    return any("sliding" in kind for kind in model.stated("layer_types") or ())


def _longest_with_right_windows(model: LoadedModel) -> Any:
    if not model.stated("layer_types") or model.config.disable_sliding_window:
        return None
    windows = {layer.sliding_window for layer in model.of_class("HPUAttentionImpl")} - {None}
    return not windows if _states_windows(model) else min(windows, default=None)


# vLLM drops the window of a config that lacks `use_sliding_window`, as Mellum's may. It also gives
# a stated window to layers that `layer_types` lists as full, if no layer is of another type.
WRONG_WINDOWS = Fault(
    "windows_not_as_configured",
    "scores past the sliding window are off: vLLM has not placed it as layer_types says",
    {
        MODEL_CONFIG: "disable_sliding_window",
        "vllm_gaudi.attention.backends.hpu_attn:HPUAttentionImpl": "sliding_window",
    },
    remedy="Make the config's sliding_window and use_sliding_window agree with its layer_types.",
    at_risk=_states_windows,
    in_model=_longest_with_right_windows,
    reaches=lambda request, longest: request.num_prompt_tokens > longest + 1,
)

ALIBI = Fault(
    "alibi_ignored",
    "all scores are off: attention has no ALiBi bias",
    {MODEL_CONFIG: "uses_alibi"},
    remedy="Score this model elsewhere.",
    at_risk=lambda model: bool(model.having("alibi_slopes") or model.config.uses_alibi),
)

# A rank with fewer prefills than another runs a dummy one, whose state the runner cannot look up.
HYBRID_RANKS = Fault(
    "data_parallel_stops_a_hybrid_model",
    "with data parallelism, a prompt may stop the engine of a hybrid model with experts",
    {
        MODEL_CONFIG: "is_hybrid",
        RUNNER: "parallel_config",
        "vllm.config.parallel:ParallelConfig": "data_parallel_size",
    },
    remedy="Use tensor parallelism, or a server for each rank.",
    at_risk=lambda model: (
        model.config.is_hybrid and model.runner.parallel_config.data_parallel_size > 1
    ),
)

# vLLM's Transformers back end runs transformers' own layers, a chunk at a time and with no cache
# but attention's. It puts a head of its own on them.
_HEAD_SETTINGS = "logits_scaling logits_soft_cap lm_head_multiplier logits_mup_width_multiplier"


def _changes_its_logits(model: LoadedModel) -> bool:
    is_scaled = any(model.stated(name) not in (None, 1) for name in _HEAD_SETTINGS.split())
    caps = [None, *(processor.soft_cap for processor in model.having("soft_cap"))]
    return is_scaled or model.stated("final_logit_softcapping") not in caps


BACK_END_HEAD = Fault(
    "back_end_head",
    "all scores are off: the Transformers back end does not scale or cap the logits",
    BACK_END | {"vllm.model_executor.layers.logits_processor:LogitsProcessor": "soft_cap"},
    remedy=_NATIVE,
    at_risk=lambda model: on_the_back_end(model) and _changes_its_logits(model),
)


BACK_END_EXPERTS = Fault(
    "back_end_experts",
    "all scores are off: the Transformers back end gives the experts a plain activation",
    BACK_END,
    remedy=_NATIVE,
    at_risk=lambda model: on_the_back_end(model) and bool(model.stated("swiglu_limit")),
)


def _has_other_layers_than_attention(model: LoadedModel) -> bool:
    kinds = model.stated("layer_types") or model.stated("block_types") or ()
    return not all(kind.endswith("attention") and "linear" not in kind for kind in kinds)


BACK_END_STATE = Fault(
    "back_end_state",
    "scores may be off: the Transformers back end keeps no recurrent state between chunks",
    BACK_END,
    remedy=_NATIVE,
    at_risk=lambda model: on_the_back_end(model) and _has_other_layers_than_attention(model),
)


BACK_END_ROPE = Fault(
    "back_end_rope",
    "prompts past the model's original length are off: each chunk picks its own LongRoPE factors",
    BACK_END | {MODEL_CONFIG: "max_model_len"},
    remedy=_NATIVE,
    at_risk=lambda model: on_the_back_end(model) and _original_length_if_exceeded(model),
    reaches=lambda request, original: request.num_prompt_tokens > original,
)
