"""vllm-gaudi ignores that Llama 4 weighs an expert's input."""

from .. import FIELD_REPORTS, Fault
from .experts import EXPERTS, experts

FAULT = Fault(
    "expert_weight_on_output",
    "all scores are off: an expert's output is weighted in place of its input",
    {EXPERTS: "apply_router_weight_on_input"},
    upstream=f"{FIELD_REPORTS}moe-router-weight-on-input.md",
    in_model=lambda model: any(layer.apply_router_weight_on_input for layer in experts(model)),
)
