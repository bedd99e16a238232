"""vllm-gaudi scales the chosen experts' weights to sum to 1, whatever the model says."""

from typing import Any

from .. import PULLS, Fault, LoadedModel
from .experts import EXPERTS, ROUTING, plainly_routed, route_as_configured, wants_a_plain_softmax


def _rescaled(model: LoadedModel) -> list[Any]:
    return [x for x in plainly_routed(model) if wants_a_plain_softmax(x) and not x.renormalize]


FAULT = Fault(
    "experts_renormalised",
    "all scores are off: the experts' weights are scaled to sum to 1",
    ROUTING,
    upstream=f"{PULLS}1922",
    in_model=lambda model: bool(_rescaled(model)),
)


@FAULT.mend(EXPERTS, "custom_routing_function")
def route(model: LoadedModel) -> bool:
    """Leaves the chosen experts' weights as the softmax gives them."""
    return route_as_configured(_rescaled(model))
