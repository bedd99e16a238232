"""vLLM's LongRoPE indexes with two dimensions, and picks its factors by --max-model-len."""

from .. import Fault

FAULT = Fault(
    "longrope",
    "the engine may stop; if not, short prompts are off where --max-model-len is long",
    {},
    in_model=lambda model: bool(model.having("long_short_cos_sin_cache")),
)
