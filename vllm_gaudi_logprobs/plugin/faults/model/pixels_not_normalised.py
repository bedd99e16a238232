"""From 0.28, vLLM leaves the pixels to the model, in a method that vllm-gaudi overrides."""

from ...patching.drift import source_of
from ...patching.seams import MODEL_CONFIG, RUNNER
from .. import PULLS, Fault

FAULT = Fault(
    "pixels_not_normalised",
    "scores from an image on are off: its pixels are not normalised; text is right",
    {MODEL_CONFIG: "multimodal_config", RUNNER: "supports_mm_inputs"},
    upstream=f"{PULLS}1852",
    remedy="Add --no-mm-device-do-normalize.",
    in_model=lambda model: (
        model.runner.supports_mm_inputs
        and model.model_type == "qwen2_5_vl"
        and vars(model.config.multimodal_config).get("mm_device_do_normalize")
        and b"input_norm" not in source_of("vllm_gaudi.models.qwen2_5_vl").read_bytes()
    ),
    reaches=lambda request, found: bool(request.mm_features),
)
