"""Faults of quantized checkpoints, and of Intel Neural Compressor (INC)."""

import os
from typing import Any

from ..patching.fault import Fault, LoadedModel
from ..patching.hooks import Call, wrap_each
from ..patching.seams import MODEL_CONFIG
from ..wire.reuse_state import FP8_CACHE


def _format(model: LoadedModel) -> dict[str, Any]:
    """The checkpoint's `quantization_config`. A multimodal one may keep it with its text model."""
    stated = vars(model.config.hf_config).get("quantization_config")
    return dict(stated or model.stated("quantization_config") or {})


def _is_fp8_by_blocks(model: LoadedModel) -> bool:
    """INC replaces the linear layers, and keeps the blocks' scales as they are."""
    groups = _format(model).get("config_groups", {}).values()
    sizes = [(group.get("weights") or {}).get("block_structure") for group in groups]
    return any([*sizes, _format(model).get("weight_block_size")]) and not _runs_inc()


def _runs_inc() -> bool:
    return "QUANT_CONFIG" in os.environ


def _biased(model: LoadedModel) -> list[Any]:
    """The FP8 layers that have a bias, and one scale for each channel."""
    layers = model.of_class("LinearBase") if _is_fp8_by_blocks(model) else []
    biased = [x for x in layers if x.bias is not None and x.get_parameter("weight").itemsize == 1]
    return [x for x in biased if x.get_parameter("weight_scale_inv").dim() == 1]


# On a checkpoint in FP8 by blocks, vllm-gaudi passes a linear layer's bias as its input's scale. It
# does so once it has turned the blocks' scales into one for each channel, as it does by default.
FP8_BIAS = Fault(
    "fp8_bias_taken_for_a_scale",
    "with FP8 by blocks, a linear layer's bias stops the engine, or puts all scores off",
    {
        "vllm.model_executor.layers.linear:LinearMethodBase": "apply(layer, x, bias)",
        "vllm.model_executor.layers.linear:ColumnParallelLinear": "bias",
    },
    remedy="Set VLLM_HPU_FORCE_CHANNEL_FP8=0.",
    at_risk=_is_fp8_by_blocks,
    in_model=lambda model: bool(_biased(model)),
)


@FP8_BIAS.mend("vllm.model_executor.layers.linear:LinearBase", "quant_method")
def add_the_bias(model: LoadedModel) -> bool:
    """Adds the bias after the FP8 product."""
    return wrap_each([layer.quant_method for layer in _biased(model)], "apply", _with_the_bias_last)


def _with_the_bias_last(call: Call, layer: Any, x: Any, bias: Any = None) -> Any:
    return call() if bias is None else call(bias=None) + bias


# GPTQ's first format saves each zero point less 1, and its second saves the zero point itself.
# vllm-gaudi adds 1 to both, which moves every weight by one level.
GPTQ_V2 = Fault(
    "gptq_v2_read_as_v1",
    "all scores are off: a checkpoint in GPTQ's second format is read as one in its first",
    {MODEL_CONFIG: "quantization"},
    remedy="Convert the checkpoint to the format `gptq`.",
    at_risk=lambda model: (
        "gptq_v2" in map(_format(model).get, ("checkpoint_format", "format"))
        and model.config.quantization == "gptq_hpu"
    ),
)


# With contiguous paged attention, a decode reads the first n KV blocks, and a prefill must read its
# context's blocks by id. INC's dynamically quantized KV cache reads the first n for both.
DYNAMIC_CACHE = Fault(
    "dynamic_fp8_cache_read_as_contiguous",
    "scores after a prompt's first chunk are off: INC's dynamic KV cache gives it other blocks",
    remedy="Set VLLM_CONTIGUOUS_PA=false.",
    at_risk=lambda model: (
        _runs_inc() and "VLLM_DYNAMIC_KV_QUANT" in os.environ and model.setting("use_contiguous_pa")
    ),
)


# A chunk attends to its own keys and values as they were computed, but to earlier ones as the KV
# cache has rounded them, and a hit changes where the chunks begin. This fault refuses no request.
# Instead `reuse/eligibility` turns reuse off, unless the operator accepts the fault.
ROUNDED_HIT = Fault(
    FP8_CACHE,
    "with an FP8 KV cache, reuse moves a prompt's scores by twice bf16's noise",
    remedy="Leave reuse off, or use a KV cache in bf16.",
)
