"""Copies of a checkpoint in the FP8 formats that people serve."""

import json
import shutil
from pathlib import Path

import torch
from safetensors.torch import load_file, save_file

_GROUP = {"targets": ["Linear"], "weights": {"num_bits": 8, "type": "float", "strategy": "channel"}}
# Each format's config, the name of its scale, and the rows and columns that share a scale.
FORMATS = {
    "blocks": ({"quant_method": "fp8", "weight_block_size": [32, 32]}, "_scale_inv", (32, 32)),
    "tensors": ({"quant_method": "fp8", "activation_scheme": "static"}, "_scale", (None, None)),
    "rows": (
        {
            "quant_method": "compressed-tensors",
            "format": "float-quantized",
            "config_groups": {"group_0": _GROUP},
        },
        "_scale",
        (1, None),
    ),
    "modelopt": ({"quant_method": "modelopt", "quant_algo": "FP8"}, "_scale", (None, None)),
}


def copy(source, target, form, dequantized=False):
    """Rounds each projection of a one-file checkpoint. `dequantized` saves those values in fp32."""
    quantization, suffix, block = FORMATS[form]
    target = Path(shutil.copytree(source, target))
    weights = load_file(target / "model.safetensors")
    for name in [name for name in weights if name.endswith("_proj.weight")]:
        weight = weights[name].float()
        rows, columns = (step or size for step, size in zip(block, weight.shape, strict=True))
        blocks = weight.view(len(weight) // rows, rows, -1, columns)
        scale = blocks.abs().amax((1, 3), keepdim=True) / 448
        rounded = (blocks / scale).to(torch.float8_e4m3fn)
        if dequantized:
            weights[name] = (rounded.float() * scale).view_as(weight)
            continue
        weights[name] = rounded.view_as(weight)
        weights[name + suffix] = scale[:, 0, :, 0] if any(block) else scale.view(())
        if not any(block):
            weights[name.removesuffix("weight") + "input_scale"] = torch.tensor(0.1)
    save_file(weights, target / "model.safetensors", {"format": "pt"})
    if not dequantized:
        config = json.loads((target / "config.json").read_text())
        config["quantization_config"] = quantization
        (target / "config.json").write_text(json.dumps(config))
    return target
