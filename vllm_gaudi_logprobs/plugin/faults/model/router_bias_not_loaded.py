"""Laguna's checkpoints keep the router's bias among the experts' weights, where vLLM skips it."""

from collections.abc import Iterable, Iterator
from typing import Any

from ...patching.hooks import Call
from .. import Fault
from .experts import EXPERTS

_BIAS = "e_score_correction_bias"

FAULT = Fault(
    "router_bias_not_loaded",
    "all scores are off: the router's bias stays 0",
    {EXPERTS: _BIAS},
    in_model=lambda model: model.model_type == "laguna",
)


@FAULT.around("vllm.model_executor.models.laguna:LagunaModel", "load_weights")
def load_the_bias(call: Call, model: Any, weights: Iterable[tuple[str, Any]]) -> Any:
    """Copies the router's bias as the model's weights pass."""

    def passing() -> Iterator[tuple[str, Any]]:
        for name, weight in weights:
            if name.endswith(f".{_BIAS}"):  # vLLM keeps it deeper in that module
                for own, bias in model.named_parameters():
                    if own.startswith(name.removesuffix(_BIAS)) and own.endswith(_BIAS):
                        bias.data.copy_(weight.to(bias.dtype))
            yield name, weight

    return call(weights=passing())
