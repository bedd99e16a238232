"""The fused kernel's fast softmax, which the runner asks for, goes wrong where a few keys dominate.

Operators saw that from 32K tokens, and none of it up to 128K with the kernel's plain softmax.
"""

from typing import Any

from ...patching.hooks import Call, wrap
from ...patching.seams import MODEL_CONFIG
from .. import Fault, LoadedModel
from .attention import FUSED, KERNEL, is_unquantized

FAST_KEYS = 16384


def _kernels(model: LoadedModel) -> list[Any]:
    """Those of latent attention too."""
    layers = model.having("fused_scaled_dot_product_attention")
    return list(filter(is_unquantized, (x.fused_scaled_dot_product_attention for x in layers)))


FAULT = Fault(
    "fast_softmax_on_long_prompts",
    f"scores past position {FAST_KEYS} may be off: the fused kernel's fast softmax is inaccurate",
    FUSED | {MODEL_CONFIG: "max_model_len"},
    releases="v0.26.0 and v0.30.0 on Gaudi software 1.24.1, as operators report from cards",
    is_reproduced=False,
    remedy="Set VLLM_FP32_SOFTMAX=1.",
    in_model=lambda model: (
        model.config.max_model_len > FAST_KEYS
        and model.is_fused
        and not model.setting("fp32_softmax")
        and bool(_kernels(model))
    ),
    reaches=lambda request, found: request.num_prompt_tokens > FAST_KEYS,
)


@FAULT.mend(KERNEL, "forward")
def use_the_plain_softmax(model: LoadedModel) -> None:
    """Asks for the accurate softmax where a prefill has many keys."""
    for kernel in _kernels(model):
        wrap(kernel, "forward", _accurate_if_long)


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
