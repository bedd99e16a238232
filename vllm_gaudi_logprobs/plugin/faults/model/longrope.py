"""vLLM picks LongRoPE's factors by --max-model-len, where the model picks by the prompt's length.

There is no mend: a request's keys would then depend on its length, and a cached prefix would not.
"""

from .. import Fault, LoadedModel
from .longrope_stops_the_engine import CLASS, LONGROPE


def _original_length_if_exceeded(model: LoadedModel) -> int:
    ropes = [rope for rope in model.of_class(CLASS) if rope.use_long_rope]
    return max((rope.original_max_position_embeddings for rope in ropes), default=0)


FAULT = Fault(
    "longrope",
    "prompts within the model's original length are off: they get the long RoPE factors",
    {LONGROPE: "original_max_position_embeddings use_long_rope"},
    remedy="Lower --max-model-len to the model's original_max_position_embeddings.",
    in_model=_original_length_if_exceeded,
    reaches=lambda request, original: request.num_prompt_tokens <= original,
)
