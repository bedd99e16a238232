"""The card's cos and sin are inaccurate for large angles."""

from ...patching import compat
from ...patching.seams import MODEL_CONFIG
from .. import PULLS, Fault

FAULT = Fault(
    "far_positions",
    "scores past about position 131072 are off: the RoPE table is inaccurate there",
    {MODEL_CONFIG: "max_model_len"},
    is_needed=lambda: compat.is_before(0, 30),
    upstream=f"{PULLS}1816",
    is_reproduced=False,
    in_model=lambda model: (
        model.config.max_model_len > 131072 and bool(model.having("cos_sin_cache"))
    ),
    reaches=lambda request, found: request.num_prompt_tokens > 131072,
)
