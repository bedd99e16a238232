"""vllm-gaudi's attention drops the soft cap on its logits, which Gemma 2 has.

The fused kernel has no place for a cap, and to switch it off would slow every request. So only
attention that is unfused already is mended.
"""

from typing import Any

from ...patching.hooks import Call, wrap
from ...patching.seams import MODEL_CONFIG
from .. import Fault, LoadedModel
from .attention import LAYER, UNFUSE


def _dropped_cap(model: LoadedModel) -> float | None:
    is_kept = model.having("logits_soft_cap")  # as by a release that has mended the fault
    return None if is_kept else vars(model.config.hf_text_config).get("attn_logit_softcapping")


FAULT = Fault(
    "attention_soft_cap_ignored",
    "all scores may be off: attention logits are not capped",
    {MODEL_CONFIG: "hf_text_config"},
    remedy=UNFUSE,
    in_model=_dropped_cap,
)


@FAULT.mend(LAYER, "matmul_qk")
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
