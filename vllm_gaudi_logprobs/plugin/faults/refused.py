"""Faults that no small hook mends. Each is a row of data, and refuses the requests it reaches."""

from ..patching.drift import source_of
from ..patching.fault import PULLS, Fault, LoadedModel
from ..patching.seams import (
    MODEL_CONFIG,
    RUNNER,
    RUNNER_MODULE,
)
from .flat_input import LONGROPE, LONGROPE_CLASS


def _original_length_if_exceeded(model: LoadedModel) -> int:
    ropes = [rope for rope in model.of_class(LONGROPE_CLASS) if rope.use_long_rope]
    return max((rope.original_max_position_embeddings for rope in ropes), default=0)


# vLLM picks LongRoPE's factors by --max-model-len, where the model picks by the prompt's length.
# There is no mend: a request's keys would then depend on its length, and a cached prefix would not.
LONGROPE_FACTORS = Fault(
    "longrope",
    "prompts within the model's original length are off: they get the long RoPE factors",
    {LONGROPE: "original_max_position_embeddings use_long_rope"},
    remedy="Lower --max-model-len to the model's original_max_position_embeddings.",
    in_model=_original_length_if_exceeded,
    reaches=lambda request, original: request.num_prompt_tokens <= original,
)


# The runner's masks are causal, though some models let an image's tokens see each other.
CAUSAL_IMAGES = Fault(
    "images_masked_causally",
    "scores from an image on are off: its tokens do not see the later ones; text is right",
    {
        MODEL_CONFIG: "is_mm_prefix_lm",
        RUNNER: "supports_mm_inputs",
        "vllm.multimodal.inputs:MultiModalFeatureSpec": "modality",
    },
    upstream=f"{PULLS}1797",
    remedy="Score text alone. For Gemma 4, a later vllm-gaudi has the mask.",
    at_risk=lambda model: model.config.is_mm_prefix_lm,
    in_model=lambda model: (
        model.runner.supports_mm_inputs
        and model.config.is_mm_prefix_lm
        and not (
            model.model_type == "gemma4"
            and b"is_mm_prefix_lm" in source_of(RUNNER_MODULE).read_bytes()
        )
    ),
    reaches=lambda request, found: any(x.modality != "audio" for x in request.mm_features or ()),
)
