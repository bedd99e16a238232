"""The runner's masks are causal, though some models let an image's tokens see each other."""

from ...patching.drift import source_of
from ...patching.seams import MODEL_CONFIG, RUNNER, RUNNER_MODULE
from .. import PULLS, Fault

FAULT = Fault(
    "images_masked_causally",
    "scores from an image on are off: its tokens do not see the later ones; text is right",
    {
        MODEL_CONFIG: "is_mm_prefix_lm",
        RUNNER: "supports_mm_inputs",
        "vllm.multimodal.inputs:MultiModalFeatureSpec": "modality",
    },
    upstream=f"{PULLS}1797",
    remedy="Score text alone. For Gemma 4, a later vllm-gaudi has the mask.",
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
