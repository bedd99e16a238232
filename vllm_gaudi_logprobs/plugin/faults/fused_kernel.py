"""Features of attention that the fused kernel lacks or gets wrong. The start-up check tries each
mend, in the order of this file and then of the windows' file."""

from typing import Any

from ..patching.fault import FIELD_REPORTS, Fault, LoadedModel
from ..patching.hooks import Call
from ..patching.seams import MODEL_CONFIG, Seams
from . import attention_check as check
from .attention_check import LAYER
from .attention_inputs import OLDEST, Inputs, Kind, Shape

KERNEL = "vllm_gaudi.extension.utils:ModuleFusedSDPA"
FUSED: Seams = check.SEAMS | {
    KERNEL: """forward(query, key, value, attn_mask, dropout_p, is_causal, scale, softmax_mode,
        recompute_mode, valid_sequence_lengths, padding_side, window_size, sinks)""",
}
UNFUSE = "Set VLLM_PROMPT_USE_FUSEDSDPA=0."


def _dropped_cap(model: LoadedModel) -> Any:
    is_kept = model.having("logits_soft_cap")  # as by a release that has mended the fault
    return None if is_kept else model.stated("attn_logit_softcapping")


# vllm-gaudi's attention drops the soft cap on its logits, which Gemma 2 has. The fused kernel has
# no place for a cap, and to switch it off would slow every request. So only attention that is
# unfused already is mended.
SOFT_CAP = Fault(
    "attention_soft_cap_ignored",
    "all scores may be off: attention logits are not capped",
    check.SEAMS,
    remedy=UNFUSE,
    at_risk=lambda model: model.stated("attn_logit_softcapping"),
    in_model=_dropped_cap,
)


@SOFT_CAP.mend(LAYER, "matmul_qk")
def cap_the_logits(model: LoadedModel) -> Any:
    """Caps the product of queries and keys in unfused attention."""
    if model.setting("prompt_attn_impl") != "naive_impl":
        return False
    cap = _dropped_cap(model)

    def capped(matmul: Call) -> Call:  # the queries are scaled already
        return lambda *args, **kwargs: matmul(*args, **kwargs).div_(cap).tanh_().mul_(cap)

    # So far above the cap, a needle leads only if the cap is lost.
    inputs = Inputs(lambda kind, shape: [shape.tokens - 64], logits=(3 * cap, 3 * cap))
    layers = model.of_class("HPUAttentionImpl")
    return check.adopt(model, SOFT_CAP, layers, inputs, capped, lambda layer: layer.matmul_qk)


def _has_many_keys(model: LoadedModel) -> bool:
    return bool(model.config.max_model_len > check.FAST_KEYS and not model.config.is_attention_free)


def _with_a_fast_softmax(model: LoadedModel) -> list[Any]:
    is_fast = _has_many_keys(model) and model.is_fused and not model.setting("fp32_softmax")
    name = "HPUMLAImpl" if is_fast and model.config.use_mla else "HPUAttentionImpl"
    return [x for x in model.of_class(name) if not check.is_quantized(x)] if is_fast else []


# The fused kernel's fast softmax, which the runner asks for, goes wrong where a few keys dominate.
# Operators saw that from 32K tokens, and none of it up to 128K with the kernel's plain softmax.
FAST_SOFTMAX = Fault(
    "fast_softmax_on_long_prompts",
    f"scores past position {check.FAST_KEYS} may be off: the fused kernel's fast softmax is "
    "inaccurate",
    FUSED | check.LATENT_SEAMS | {MODEL_CONFIG: f"{FUSED[MODEL_CONFIG]} is_attention_free"},
    releases="v0.26.0 and v0.30.0 on Gaudi software 1.24.1, as operators report from cards",
    is_reproduced=False,
    remedy="Set VLLM_FP32_SOFTMAX=1.",
    at_risk=_has_many_keys,
    in_model=lambda model: bool(_with_a_fast_softmax(model)),
    reaches=lambda request, found: request.num_prompt_tokens > check.FAST_KEYS,
)


@FAST_SOFTMAX.mend(KERNEL, "forward")
def use_the_plain_softmax(model: LoadedModel) -> Any:
    """Asks for the accurate softmax where a prefill has many keys."""
    from .kernel_calls import accurate_if_long, hooked

    def needles(kind: Kind, shape: Shape) -> list[int]:  # never at a window's edge
        return [shape.tokens - 32 if kind.reach else OLDEST]

    inputs = Inputs(needles, suits=lambda shape: sum(shape) > check.FAST_KEYS)
    layers = _with_a_fast_softmax(model)
    return check.adopt(model, FAST_SOFTMAX, layers, inputs, lambda it: hooked(it, accurate_if_long))


_AROUND_THE_SINK = Inputs(logits=(-24, -4))


def _with_sinks(model: LoadedModel) -> list[Any]:
    return [layer for layer in model.of_class("HPUAttentionImpl") if layer.sinks is not None]


def _loses_sinks(model: LoadedModel) -> bool:
    """The mend doubles the heads' size, so a kernel that is right on every shape is left alone."""
    is_stated = model.model_type == "gpt_oss"
    if not model.is_fused or not (is_stated or model.having("sinks")):
        return False
    return not check.passes(model, SINKS, _with_sinks(model), _AROUND_THE_SINK, is_mended=False)


# Operators report that the fused kernel of Gaudi software 1.24.1 ignores attention sinks. Intel
# documents that it applies them only at some lengths. So the mend passes them as ordinary keys.
SINKS = Fault(
    "attention_sinks_ignored",
    "all scores are off: the fused attention kernel ignores the sinks",
    FUSED,
    releases="v0.26.0 on Gaudi software 1.24.1, as operators report from cards",
    upstream=f"{FIELD_REPORTS}sink-once.md",
    is_reproduced=False,
    remedy=UNFUSE,
    at_risk=lambda model: model.model_type == "gpt_oss" or bool(model.having("sinks")),
    in_model=_loses_sinks,
)


@SINKS.mend(KERNEL, "forward")
def pass_sinks_as_keys(model: LoadedModel) -> Any:
    """Passes each head's sink as more keys."""
    from .kernel_calls import hooked, in_tiles, with_sink_keys

    if model.runner.vllm_config.cache_config.cache_dtype.startswith("fp8"):
        return False  # the layer casts gpt-oss's fp32 queries to the cache's type, with no scale

    def mend(forward: Call) -> Call:
        return hooked(hooked(forward, with_sink_keys), in_tiles)

    return check.adopt(model, SINKS, _with_sinks(model), _AROUND_THE_SINK, mend)
