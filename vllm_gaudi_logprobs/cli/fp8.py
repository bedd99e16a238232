"""Has transformers dequantize an FP8 checkpoint while it loads.

Each common format stores an FP8 weight beside the scale to multiply it by: one for the tensor,
for each row, or for each block. transformers dequantizes only the format that calls the scale
`weight_scale_inv`, so the others are presented as that one.
"""

import re
from collections.abc import Iterable
from typing import Any

import torch

from .errors import CannotRun


def is_fp8(quantization: dict[str, Any]) -> bool:
    method = quantization.get("quant_method")
    if method == "compressed-tensors":  # with transforms, the weights are not the plain model's
        is_plain = not quantization.get("transform_config")
        return is_plain and quantization.get("format") == "float-quantized"
    return method in ("fp8", "fbgemm_fp8") or quantization.get("quant_algo") == "FP8"


def dequantize(config: Any) -> dict[str, Any]:
    """Changes `config`, and returns the options for `from_pretrained`."""
    config.quantization_config = {"quant_method": "fp8", "dequantize": True}
    return {"key_mapping": {r"\.weight_scale$": ".weight_scale_inv"}}


def check_scales(name: str, model: Any, unused_keys: Iterable[str]) -> None:
    """In a format that it does not know, transformers loads a weight and drops its scale."""
    weights = dict(model.named_parameters())
    for key in sorted(unused_keys):
        if re.sub(r"_scale(_inv)?$", "", key) in weights:
            raise CannotRun(f"transformers cannot dequantize {name}; it skips {key}")


def check_blocks(quantization: dict[str, Any], skeleton: Any) -> None:
    """transformers spreads the scales evenly, which is wrong where a last block is cut short."""
    groups = (quantization.get("config_groups") or {}).values()
    blocks = [(group.get("weights") or {}).get("block_structure") for group in groups]
    shapes = {
        tuple(weight.shape[-2:])
        for module in skeleton.get_decoder().modules()
        for weight in module.parameters(recurse=False)
        if weight.dim() == 3 or (weight.dim() == 2 and isinstance(module, torch.nn.Linear))
    }
    for block in filter(None, [quantization.get("weight_block_size"), *blocks]):
        for shape in sorted(shapes):
            if any(size > step and size % step for size, step in zip(shape, block, strict=True)):
                raise CannotRun(
                    f"transformers cannot dequantize an FP8 weight of shape {list(shape)}, "
                    f"as blocks of {block} do not fill it evenly"
                )
