"""Llama 4 weighs an expert's input, and vllm-gaudi weighs its output.

This weighs the input, and passes on router logits that give the same expert a weight of 1. So a
release that has mended the fault does not weigh twice.
"""

from typing import Any

from ...patching.hooks import Call, wrap
from .. import FIELD_REPORTS, Fault, LoadedModel
from .experts import EXPERTS

_CERTAIN = 30  # a logit whose sigmoid is exactly 1 in fp32


def _weighing_inputs(model: LoadedModel) -> list[Any]:
    return [x for x in model.of_class("RoutedExperts") if x.apply_router_weight_on_input]


FAULT = Fault(
    "expert_weight_on_output",
    "all scores are off: an expert's output is weighted in place of its input",
    {EXPERTS: "apply_router_weight_on_input top_k forward_monolithic(x, router_logits)"},
    upstream=f"{FIELD_REPORTS}moe-router-weight-on-input.md",
    in_model=lambda model: bool(_weighing_inputs(model)),
)


@FAULT.mend(EXPERTS, "forward_monolithic")
def weigh_inputs(model: LoadedModel) -> bool:
    """Weighs the input of each token's one expert, as Llama 4 does."""
    layers = _weighing_inputs(model)
    if not model.of_class("Llama4MoE") or any(layer.top_k != 1 for layer in layers):
        return False
    for layer in layers:
        wrap(layer, "forward_monolithic", _on_weighted_input)
    return True


def _on_weighted_input(call: Call, x: Any, router_logits: Any) -> Any:
    best = router_logits.max(-1, keepdim=True).values
    weight = best.float().sigmoid().to(x.dtype).view(*x.shape[:-1], 1)
    return call(x=x * weight, router_logits=(router_logits == best).to(best.dtype) * _CERTAIN)
