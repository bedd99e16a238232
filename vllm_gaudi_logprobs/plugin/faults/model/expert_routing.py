"""vllm-gaudi routes experts without groups by a plain softmax, whatever the model says."""

from typing import Any

from .. import PULLS, Fault, LoadedModel
from .experts import EXPERTS, ROUTING, plainly_routed, route_as_configured, wants_a_plain_softmax


def _misrouted(model: LoadedModel) -> list[Any]:
    return [layer for layer in plainly_routed(model) if not wants_a_plain_softmax(layer)]


FAULT = Fault(
    "expert_routing",
    "all scores are off: the router's sigmoid and bias are ignored",
    ROUTING,
    upstream=f"{PULLS}1922",
    in_model=lambda model: bool(_misrouted(model)),
)


@FAULT.mend(EXPERTS, "custom_routing_function")
def route(model: LoadedModel) -> bool:
    """Routes with the model's own scoring function and bias."""
    return route_as_configured(_misrouted(model))
