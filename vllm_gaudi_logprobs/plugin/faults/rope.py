"""Faults in rotary position embeddings."""

from ..patching import compat
from ..patching.fault import PULLS, Fault, LoadedModel
from ..patching.seams import (
    MODEL_CONFIG,
)

_ROPE = "vllm.model_executor.layers.rotary_embedding.base:RotaryEmbeddingBase"
_ACCURATE_POSITIONS = 131072

# The card's cos and sin are inaccurate for large angles, and vLLM builds the RoPE table there.
FAR_POSITIONS = Fault(
    "far_positions",
    f"scores past about position {_ACCURATE_POSITIONS} are off: the RoPE table is inaccurate there",
    {MODEL_CONFIG: "max_model_len", _ROPE: "_compute_cos_sin_cache()"},
    is_needed=lambda: compat.is_before(0, 30),
    releases="v0.26.0, as operators report from cards",
    upstream=f"{PULLS}1816",
    is_reproduced=False,
    remedy="Upgrade to vllm-gaudi v0.30.0.",
    in_model=lambda model: (
        model.config.max_model_len > _ACCURATE_POSITIONS
        and bool(model.having("cos_sin_cache") or model.having("long_short_cos_sin_cache"))
    ),
    reaches=lambda request, found: request.num_prompt_tokens > _ACCURATE_POSITIONS,
)


@FAR_POSITIONS.mend(_ROPE, "cos_sin_cache")
def rebuild_on_the_host(model: LoadedModel) -> bool:
    """Builds each long RoPE table again, on the host."""
    import torch

    from ...hpu import hpu_execution

    for rope in model.having("cos_sin_cache"):
        if len(table := rope.cos_sin_cache) > _ACCURATE_POSITIONS:
            with torch.device("cpu"):
                accurate = rope._compute_cos_sin_cache().to(table.dtype)
            table.copy_(accurate)
    hpu_execution(may_compile=False).settle()  # before warm-up, in which nothing is computed
    return not model.having("long_short_cos_sin_cache")  # LongRoPE builds its table in another way
