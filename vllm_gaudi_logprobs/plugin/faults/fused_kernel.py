"""Faults of the fused attention kernel.

Their mends wrap a layer's kernel. Its tensors are [batch, heads, tokens, size], and its mask is
[batch, 1, tokens, keys] or None. Each mend decides by shapes alone, since graphs are cached by
shape.
"""

from typing import Any

from ..patching.fault import FIELD_REPORTS, Fault, LoadedModel
from ..patching.hooks import Call, wrap, wrap_each
from ..patching.seams import (
    MODEL_CONFIG,
    Seams,
)

LAYER = "vllm_gaudi.attention.backends.hpu_attn:HPUAttentionImpl"
KERNEL = "vllm_gaudi.extension.utils:ModuleFusedSDPA"
FUSED: Seams = {
    LAYER: "fused_scaled_dot_product_attention sinks sliding_window",
    KERNEL: """forward(query, key, value, attn_mask, dropout_p, is_causal, scale, softmax_mode,
        recompute_mode, valid_sequence_lengths, padding_side, window_size, sinks)""",
}
UNFUSE = "Set VLLM_PROMPT_USE_FUSEDSDPA=0."


def fused_layers(model: LoadedModel) -> list[Any]:
    return model.of_class("HPUAttentionImpl") if model.is_fused else []


def is_unquantized(kernel: Any) -> bool:
    """FP8 attention has a kernel of another class."""
    return type(kernel).__name__ == "ModuleFusedSDPA"


def _kernels_with_sinks(model: LoadedModel) -> list[Any]:
    layers = fused_layers(model)
    return [x.fused_scaled_dot_product_attention for x in layers if x.sinks is not None]


def _keeps_sinks(model: LoadedModel) -> bool:
    """Every logit is 0 and every value is 1, so a sink of 30 should bring the output to 0."""
    import torch

    from ...hpu import fused_attention, hpu_execution

    def probe() -> bool:
        host = torch.zeros(1, 8, 128, 64), torch.ones(1, 8, 128, 64), torch.full((8,), 30.0)
        zeros, ones, sinks = (x.to(model.config.dtype).to(model.runner.device) for x in host)
        options = (None, 0.0, True, 1.0, "fast", True, None, "right", False, False, (-1, -1))
        return bool((fused_attention(zeros, zeros, ones, *options, sinks).cpu().abs() < 0.5).all())

    execution = hpu_execution(may_compile=False)
    execution.settle()
    return bool(execution.attempt("the probe of attention sinks", probe))


# The fused kernel of Gaudi software 1.24.1 ignores attention sinks. A sink is one more key, whose
# logit is the sink and whose value is 0. So this passes such a key. The heads get a spare
# dimension, which holds the sink in each query, 1 in that key, and 0 in the others.
SINKS = Fault(
    "attention_sinks_ignored",
    "all scores are off: the fused attention kernel ignores the sinks",
    FUSED,
    releases="v0.26.0 on Gaudi software 1.24.1, as operators report from cards",
    upstream=f"{FIELD_REPORTS}sink-once.md",
    is_reproduced=False,
    remedy=UNFUSE,
    at_risk=lambda model: model.model_type == "gpt_oss",
    in_model=lambda model: bool(_kernels_with_sinks(model)) and not _keeps_sinks(model),
)


@SINKS.mend(KERNEL, "forward")
def pass_sinks_as_keys(model: LoadedModel) -> bool:
    """Passes each head's sink as one more key."""
    if not all(map(is_unquantized, _kernels_with_sinks(model))):
        return False  # the sink would not fit the queries' FP8 scale
    for kernel in _kernels_with_sinks(model):
        wrap(kernel, "forward", _with_a_sink_key)
    return True


def _with_a_sink_key(
    call: Call,
    query: Any,
    key: Any,
    value: Any,
    attn_mask: Any,
    dropout_p: float,
    is_causal: bool,
    scale: float,
    softmax_mode: str,
    recompute_mode: bool,
    valid_sequence_lengths: Any,
    padding_side: str,
    window_size: Any = None,
    sinks: Any = None,
) -> Any:
    import torch
    from torch.nn.functional import pad

    if sinks is None:  # a source patch has applied them
        return call()
    size = query.shape[-1]
    spare = 64 - size % 64  # operators ran the kernel on heads that are a multiple of 64 wide
    logits = (sinks.float() / scale).to(query.dtype).view(1, -1, 1, 1)
    query = torch.cat([query, logits.expand(*query.shape[:-1], spare)], -1)
    sink_key = pad(torch.ones_like(key[..., :1, :1]), (size, spare - 1))
    key = torch.cat([sink_key, pad(key, (0, spare))], -2)
    shared = {"key": key, "value": pad(value, (0, spare, 1, 0)), "sinks": None}
    if attn_mask is not None:
        masked = {"attn_mask": pad(attn_mask, (1, 0)), "is_causal": False}
        return call(query=query, valid_sequence_lengths=None, **masked, **shared)[..., :size]
    # A dummy query before the first keeps the causal square, so no mask is needed. The padding is
    # on the right, where no real token sees it.
    query = pad(query, (0, 0, 1, 0))
    return call(query=query, valid_sequence_lengths=None, **shared)[..., 1:, :size]


def _dropped_cap(model: LoadedModel) -> float | None:
    is_kept = model.having("logits_soft_cap")  # as by a release that has mended the fault
    return None if is_kept else vars(model.config.hf_text_config).get("attn_logit_softcapping")


# vllm-gaudi's attention drops the soft cap on its logits, which Gemma 2 has. The fused kernel has
# no place for a cap, and to switch it off would slow every request. So only attention that is
# unfused already is mended.
SOFT_CAP = Fault(
    "attention_soft_cap_ignored",
    "all scores may be off: attention logits are not capped",
    {MODEL_CONFIG: "hf_text_config"},
    remedy=UNFUSE,
    at_risk=lambda model: model.stated("attn_logit_softcapping"),
    in_model=_dropped_cap,
)


@SOFT_CAP.mend(LAYER, "matmul_qk")
def cap_the_logits(model: LoadedModel) -> bool:
    """Caps the product of queries and keys in unfused attention."""
    if model.setting("prompt_attn_impl") != "naive_impl":
        return False
    cap = _dropped_cap(model)

    def capped(call: Call) -> Any:
        return call().div_(cap).tanh_().mul_(cap)  # the queries are scaled already

    for layer in model.of_class("HPUAttentionImpl"):
        wrap(layer.matmul_qk, "forward", capped)
    return True


FAST_KEYS = 16384


def _kernels(model: LoadedModel) -> list[Any]:
    """Those of latent attention too."""
    layers = model.having("fused_scaled_dot_product_attention")
    return list(filter(is_unquantized, (x.fused_scaled_dot_product_attention for x in layers)))


# The fused kernel's fast softmax, which the runner asks for, goes wrong where a few keys dominate.
# Operators saw that from 32K tokens, and none of it up to 128K with the kernel's plain softmax.
FAST_SOFTMAX = Fault(
    "fast_softmax_on_long_prompts",
    f"scores past position {FAST_KEYS} may be off: the fused kernel's fast softmax is inaccurate",
    FUSED | {MODEL_CONFIG: "max_model_len"},
    releases="v0.26.0 and v0.30.0 on Gaudi software 1.24.1, as operators report from cards",
    is_reproduced=False,
    remedy="Set VLLM_FP32_SOFTMAX=1.",
    at_risk=lambda model: model.config.max_model_len > FAST_KEYS,
    in_model=lambda model: (
        model.config.max_model_len > FAST_KEYS
        and model.is_fused
        and not model.setting("fp32_softmax")
        and bool(_kernels(model))
    ),
    reaches=lambda request, found: request.num_prompt_tokens > FAST_KEYS,
)


@FAST_SOFTMAX.mend(KERNEL, "forward")
def use_the_plain_softmax(model: LoadedModel) -> bool:
    """Asks for the accurate softmax where a prefill has many keys."""
    return wrap_each(_kernels(model), "forward", _accurate_if_long)


def _accurate_if_long(
    call: Call,
    query: Any,
    key: Any,
    value: Any,
    attn_mask: Any,
    dropout_p: float,
    is_causal: bool,
    scale: float,
    softmax_mode: str,
) -> Any:
    is_at_risk = softmax_mode == "fast" and key.shape[-2] > FAST_KEYS
    return call(softmax_mode="None") if is_at_risk else call()
