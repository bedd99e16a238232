"""Faults of quantized checkpoints."""

from typing import Any

from ..patching.fault import Fault, LoadedModel
from ..patching.hooks import Call, wrap_each


def _biased(model: LoadedModel) -> list[Any]:
    layers = set(model.of_class("LinearBase")) & set(model.having("bias"))
    scaled = [x for x in model.having("weight_scale_inv") if x in layers]
    return [x for x in scaled if x.get_parameter("weight_scale_inv").dim() == 1]


# On a checkpoint in FP8 by blocks, vllm-gaudi passes a linear layer's bias as its input's scale. It
# does so once it has turned the blocks' scales into one for each channel, as it does by default.
FP8_BIAS = Fault(
    "fp8_bias_taken_for_a_scale",
    "with FP8 by blocks, a linear layer's bias stops the engine, or puts all scores off",
    {"vllm.model_executor.layers.linear:LinearMethodBase": "apply(layer, x, bias)"},
    remedy="Set VLLM_HPU_FORCE_CHANNEL_FP8=0.",
    in_model=lambda model: bool(_biased(model)),
)


@FP8_BIAS.mend("vllm.model_executor.layers.linear:LinearBase", "quant_method")
def add_the_bias(model: LoadedModel) -> bool:
    """Adds the bias after the FP8 product."""
    return wrap_each([layer.quant_method for layer in _biased(model)], "apply", _with_the_bias_last)


def _with_the_bias_last(call: Call, layer: Any, x: Any, bias: Any = None) -> Any:
    return call() if bias is None else call(bias=None) + bias
