"""Laguna's checkpoints keep the router's bias among the experts' weights, where vLLM skips it."""

from collections.abc import Iterable, Iterator
from typing import Any

from ...patching.drift import source_of
from ...patching.hooks import Call
from .. import Fault
from .experts import EXPERTS

_LAGUNA = "vllm.model_executor.models.laguna"

FAULT = Fault(
    "router_bias_not_loaded",
    "all scores are off: the router's bias stays 0",
    {EXPERTS: "e_score_correction_bias"},
    # vLLM 0.24 loads Laguna's experts in a loop of its own, which takes the bias too.
    is_needed=lambda: b"expert_params_mapping" not in source_of(_LAGUNA).read_bytes(),
    releases="v0.26.0 to the main of August 2026",
    in_model=lambda model: model.model_type == "laguna",
)


@FAULT.around(EXPERTS, "load_weights")
def load_the_bias(call: Call, layer: Any, weights: Iterable[tuple[str, Any]]) -> Any:
    """Copies the router's bias as the experts' weights pass."""

    def passing() -> Iterator[tuple[str, Any]]:
        for name, weight in weights:
            bias = layer.e_score_correction_bias
            if name == "e_score_correction_bias" and bias is not None:
                bias.data.copy_(weight.to(bias.dtype))
            yield name, weight

    return call(weights=passing())
