"""vllm-gaudi scales the chosen experts' weights to sum to 1, whatever the model says."""

from .. import PULLS, Fault
from .experts import EXPERTS, plainly_routed

FAULT = Fault(
    "experts_renormalised",
    "all scores are off: the experts' weights are scaled to sum to 1",
    {EXPERTS: "custom_routing_function renormalize use_grouped_topk"},
    upstream=f"{PULLS}1922",
    in_model=lambda model: any(not layer.renormalize for layer in plainly_routed(model)),
)
