"""vllm-gaudi routes experts without groups by a plain softmax."""

from .. import PULLS, Fault
from .experts import EXPERTS, plainly_routed

FAULT = Fault(
    "expert_routing",
    "all scores are off: the router's sigmoid and bias are ignored",
    {EXPERTS: "e_score_correction_bias scoring_func"},
    upstream=f"{PULLS}1922",
    in_model=lambda model: any(
        x.scoring_func != "softmax" or x.e_score_correction_bias is not None
        for x in plainly_routed(model)
    ),
)
