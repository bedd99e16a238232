"""vLLM's LongRoPE expects one axis of tokens, and the runner passes [batch, tokens]."""

from typing import Any

from ...patching import compat
from ...patching.hooks import Call, wrap
from .. import PULLS, Fault, LoadedModel

CLASS = "Phi3LongRoPEScaledRotaryEmbedding"
LONGROPE = f"vllm.model_executor.layers.rotary_embedding.phi3_long_rope_scaled_rope:{CLASS}"

FAULT = Fault(
    "longrope_stops_the_engine",
    "a model with LongRoPE stops the engine at its first request",
    {LONGROPE: "forward(positions, query, key)"},
    is_needed=lambda: compat.is_before(0, 33),
    upstream=f"{PULLS}1820",
    in_model=lambda model: bool(model.of_class(CLASS)),
)


@FAULT.mend(LONGROPE, "forward")
def flatten(model: LoadedModel) -> None:
    """Gives LongRoPE one axis of tokens."""
    for rope in model.of_class(CLASS):
        wrap(rope, "forward", _on_flat_tokens)


def _on_flat_tokens(call: Call, positions: Any, query: Any, key: Any) -> tuple[Any, Any]:
    turned = call(positions=positions.flatten(), query=query.flatten(0, -2), key=key.flatten(0, -2))
    return turned[0].view(query.shape), turned[1].view(key.shape)
