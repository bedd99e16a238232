"""Faults that put the scores of a prompt with an image off."""

import itertools
from typing import Any

from ..patching.drift import defines
from ..patching.fault import PULLS, Fault, LoadedModel
from ..patching.hooks import Call, wrap_each
from ..patching.seams import MODEL_CONFIG, RUNNER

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
    ),
    reaches=lambda request, found: bool(request.mm_features),
)


@PIXELS.mend(f"{_MODULE}:{_CLASS}", "get_image_embeds")
def normalise(model: LoadedModel) -> bool:
    """Passes the pixels of an image or a video through vLLM's own normalisation, once.

    Every other call of that layer then only casts, in case a release of vllm-gaudi makes one.
    """
    (norm,), (tower,) = model.of_class("FusedInputNorm"), model.of_class(_CLASS)
    normalised = norm.forward
    norm.forward = lambda pixels, dtype: pixels.to(dtype)

    def on_normalised(call: Call, pixel_values: Any) -> Any:
        return call(pixel_values=normalised(pixel_values, pixel_values.dtype))

    return wrap_each([tower], "get_image_embeds", on_normalised)


def _packs_images_unfused(model: LoadedModel) -> bool:
    """Towers that take images of any size, as Qwen's and GLM's do, pack them into one line."""
    tower = vars(model.config.hf_config).get("vision_config")
    return bool(tower and "spatial_merge_size" in vars(tower) and not model.is_fused)


# Without the fused kernel, a tower's attention ignores the borders between the images in a line,
# and returns a shape that the tower does not expect.
UNFUSED_TOWER = Fault(
    "image_stops_unfused_attention",
    "with VLLM_PROMPT_USE_FUSEDSDPA=0, an image may stop the engine or see other images",
    {RUNNER: "supports_mm_inputs"},
    remedy="Unset VLLM_PROMPT_USE_FUSEDSDPA.",
    at_risk=_packs_images_unfused,
    in_model=lambda model: _packs_images_unfused(model) and model.runner.supports_mm_inputs,
    reaches=lambda request, found: bool(request.mm_features),
)


@UNFUSED_TOWER.mend("vllm.model_executor.custom_op:CustomOp", "forward")
def attend_within_each_image(model: LoadedModel) -> bool:
    """Runs a tower's attention image by image, as vllm-gaudi does with the fused kernel."""
    return wrap_each(model.of_class("MMEncoderAttention"), "forward", _on_each_image)


def _on_each_image(call: Call, query: Any, key: Any, value: Any, cu_seqlens: Any = None) -> Any:
    import torch

    if cu_seqlens is None:
        return call()
    images = [slice(*ends) for ends in itertools.pairwise(cu_seqlens.cpu().tolist())]
    outputs = [
        call(query=query[:, it], key=key[:, it], value=value[:, it], cu_seqlens=None)
        for it in images
    ]
    return torch.cat(outputs, 1).reshape(query.shape)
