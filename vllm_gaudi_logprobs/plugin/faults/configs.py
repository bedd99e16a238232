"""What the searches of several subjects read from a model's configs."""

from typing import Any

from ..patching.fault import LoadedModel
from ..patching.seams import MODEL_CONFIG, Seams

BACK_END: Seams = {MODEL_CONFIG: "using_transformers_backend()"}


def on_the_back_end(model: LoadedModel) -> bool:
    """Whether vLLM's Transformers back end runs transformers' own code for this model."""
    return bool(model.config.using_transformers_backend())


def stated_rope(model: LoadedModel, kind: str) -> dict[str, Any]:
    """The parameters of that type of RoPE, if any. A config may have a set for each layer type."""
    rope = model.stated("rope_parameters") or {}
    sets = [it for it in (rope, *rope.values()) if isinstance(it, dict)]
    return next((it for it in sets if it.get("rope_type") == kind), {})
