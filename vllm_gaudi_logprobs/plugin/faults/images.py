"""Faults that put the scores of a prompt with an image off."""

from typing import Any

from ..patching.drift import defines, source_of
from ..patching.fault import PULLS, Fault, LoadedModel
from ..patching.hooks import Call, wrap_each
from ..patching.seams import (
    MODEL_CONFIG,
    RUNNER,
)

_MODULE, _CLASS = "vllm_gaudi.models.qwen2_5_vl", "Qwen2_5_VisionTransformerStaticShape"

# From 0.28, vLLM leaves the pixels to the model, in a method that vllm-gaudi overrides.
PIXELS = Fault(
    "pixels_not_normalised",
    "scores from an image on are off: its pixels are not normalised; text is right",
    {
        MODEL_CONFIG: "multimodal_config",
        RUNNER: "supports_mm_inputs",
        f"{_MODULE}:{_CLASS}": "get_image_embeds(pixel_values)",
    },
    is_needed=lambda: defines("vllm.config.multimodal:MultiModalConfig", "mm_device_do_normalize"),
    releases="the main of August 2026",
    upstream=f"{PULLS}1852",
    remedy="Add --no-mm-device-do-normalize.",
    at_risk=lambda model: model.model_type == "qwen2_5_vl",
    in_model=lambda model: (
        model.model_type == "qwen2_5_vl"
        and model.runner.supports_mm_inputs
        and vars(model.config.multimodal_config).get("mm_device_do_normalize")
        and b"input_norm" not in source_of(_MODULE).read_bytes()
    ),
    reaches=lambda request, found: bool(request.mm_features),
)


@PIXELS.mend(f"{_MODULE}:{_CLASS}", "get_image_embeds")
def normalise(model: LoadedModel) -> bool:
    """Passes the pixels of an image or a video through vLLM's own normalisation."""
    (norm,), (tower,) = model.of_class("FusedInputNorm"), model.of_class(_CLASS)

    def on_normalised(call: Call, pixel_values: Any) -> Any:
        return call(pixel_values=norm(pixel_values, pixel_values.dtype))

    return wrap_each([tower], "get_image_embeds", on_normalised)
