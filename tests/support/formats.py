"""Quantized copies of a checkpoint, laid out as each format's own tools save them.

A format has the model's `quantization_config`, and a function of one weight [outputs, inputs]. That
returns the tensors to save, by the ends of their names, and the values that they stand for.
"""

import json
import shutil
from functools import partial
from pathlib import Path

import torch
from safetensors.torch import load_file, save_file

from tests.support.models import Checkpoint

GROUP = 32  # inputs that share a scale


def _power_of_two(scale):
    return scale.log2().ceil().exp2()


def _static_fp8(weight):
    scale = _power_of_two(weight.abs().max() / 448)
    narrow = (weight / scale).to(torch.float8_e4m3fn)
    saved = {"weight": narrow, "weight_scale": scale, "input_scale": torch.tensor(0.1)}
    return saved, narrow.float() * scale


def _fp8_by_blocks(weight):
    blocks = weight.view(-1, GROUP, weight.shape[1] // GROUP, GROUP)
    scales = _power_of_two(blocks.abs().amax((1, 3), keepdim=True) / 448)
    narrow = (blocks / scales).to(torch.float8_e4m3fn)
    saved = {"weight": narrow.view_as(weight), "weight_scale_inv": scales[:, 0, :, 0]}
    return saved, (narrow.float() * scales).view_as(weight)


def _fp8_values(weight):
    """Still in bf16. A server that rounds these to FP8 as it loads them changes nothing."""
    rounded = _static_fp8(weight)[1]
    return {"weight": rounded.bfloat16()}, rounded


def _int8(weight):
    scale = (weight.abs().amax(1, keepdim=True) / 127).clamp(min=1e-6)
    levels = (weight / scale).round()
    return {"weight": levels.to(torch.int8), "weight_scale": scale}, levels * scale


def _four_bits(weight, is_symmetric=False, is_shuffled=False):
    """Levels [outputs, inputs], scales and zero points [outputs, groups], each input's group, and
    the values. GPTQ's `desc_act` shuffles the inputs among the groups."""
    width = weight.shape[1]
    # Projections that vLLM merges have the same inputs, so GPTQ gives them the same order.
    order = torch.arange(width) * (7 if is_shuffled else 1) % width
    groups = order.argsort() // GROUP
    grouped = weight[:, order].view(len(weight), -1, GROUP)
    scales = (grouped.abs().amax(-1) / 7).clamp(min=1e-6).bfloat16()
    zeros = torch.full(scales.shape, 8) if is_symmetric else torch.randint(7, 10, scales.shape)
    levels = ((weight / scales[:, groups]).round() + zeros[:, groups]).clamp(0, 15).long()
    return (
        levels,
        scales,
        zeros,
        groups.int(),
        (levels - zeros[:, groups]) * scales[:, groups].float(),
    )


def _packed(levels, order=range(8)):
    """Each eight columns make one of int32, with the column `order[0]` in its lowest bits."""
    nibbles = levels.unflatten(1, (-1, 8))[..., list(order)]
    return (nibbles << torch.arange(0, 32, 4)).sum(-1).int()


def _awq(weight):
    levels, scales, zeros, _, rounded = _four_bits(weight)
    pack = partial(_packed, order=(0, 2, 4, 6, 1, 3, 5, 7))
    return {"qweight": pack(levels.T), "qzeros": pack(zeros.T), "scales": scales.T}, rounded


def _gptq(weight, offset=1):
    """GPTQ's first format saves each zero point less 1. Its second saves the zero point itself."""
    levels, scales, zeros, groups, rounded = _four_bits(weight, is_shuffled=True)
    saved = {"qweight": _packed(levels).T, "qzeros": _packed(zeros.T - offset)}
    return saved | {"scales": scales.T, "g_idx": groups}, rounded


def _int4(weight):
    levels, scales, _, _, rounded = _four_bits(weight, is_symmetric=True)
    saved = {"weight_packed": _packed(levels), "weight_scale": scales}
    return saved | {"weight_shape": torch.tensor(weight.shape)}, rounded


def _compressed(layout, weights, activations=None, **options):
    group = {"targets": ["Linear"], "weights": weights, "input_activations": activations}
    config = {"quant_method": "compressed-tensors", "format": layout, **options}
    return config | {"config_groups": {"group_0": group}, "ignore": ["lm_head", "re:.*mlp.gate$"]}


_FLOAT8 = {"num_bits": 8, "type": "float", "strategy": "tensor"}
_INT8 = {"num_bits": 8, "type": "int", "strategy": "channel"}
_INT4 = {"num_bits": 4, "type": "int", "strategy": "group", "group_size": GROUP}
_GPTQ = {"quant_method": "gptq", "bits": 4, "group_size": GROUP, "desc_act": True, "sym": False}
FORMATS = {
    "bf16": (None, _fp8_values),
    "fp8": ({"quant_method": "fp8", "activation_scheme": "static"}, _static_fp8),
    "fp8 by blocks": (
        {"quant_method": "fp8", "activation_scheme": "dynamic", "weight_block_size": [GROUP] * 2},
        _fp8_by_blocks,
    ),
    "compressed fp8": (_compressed("float-quantized", _FLOAT8, _FLOAT8), _static_fp8),
    "modelopt": ({"quant_method": "modelopt", "quant_algo": "FP8"}, _static_fp8),
    "int8": (
        _compressed("int-quantized", _INT8, _INT8 | {"strategy": "token", "dynamic": True}),
        _int8,
    ),
    "int4": (_compressed("pack-quantized", _INT4), _int4),
    "awq": ({"quant_method": "awq", "bits": 4, "group_size": GROUP, "zero_point": True}, _awq),
    "gptq": (_GPTQ, _gptq),
    "gptq_v2": (_GPTQ | {"checkpoint_format": "gptq_v2"}, partial(_gptq, offset=0)),
    "mxfp4": ({"quant_method": "mxfp4"}, None),
}
_FP4 = torch.tensor([0, 0.5, 1, 1.5, 2, 3, 4, 6, -0.0, -0.5, -1, -1.5, -2, -3, -4, -6])


def _mxfp4(weight):
    """Of gpt-oss's experts, which are [experts, inputs, outputs] until they are packed."""
    blocks = weight.mT.unflatten(-1, (-1, 32))
    scales = _power_of_two((blocks.abs().amax(-1, keepdim=True) / 6).clamp(min=2**-20))
    codes = ((blocks / scales)[..., None] - _FP4).abs().argmin(-1)
    saved = {
        "blocks": codes[..., ::2] | codes[..., 1::2] << 4,
        "scales": scales.log2()[..., 0] + 127,
    }
    saved = {end: tensor.to(torch.uint8) for end, tensor in saved.items()}
    return saved, (_FP4[codes] * scales).flatten(-2).mT


def quantize(source, folder, name):
    """A `Checkpoint` whose path has the quantized copy, and whose reference has the same values."""
    config, encode = FORMATS[name]
    weights = load_file(Path(source) / "model.safetensors")
    quantized, rounded = dict(weights), dict(weights)
    torch.manual_seed(0)
    for key, weight in weights.items():
        if encode and key.endswith("_proj.weight"):
            stem, (saved, rounded[key]) = key.removesuffix("weight"), encode(weight.float())
        elif not encode and key.endswith("_proj"):
            stem, (saved, rounded[key]) = key + "_", _mxfp4(weight.float())
        else:
            continue
        del quantized[key]
        quantized |= {stem + end: tensor for end, tensor in saved.items()}
    for copy, tensors in (("quantized", quantized), ("rounded", rounded)):
        shutil.copytree(source, folder / copy)
        tensors = {key: tensor.contiguous() for key, tensor in tensors.items()}
        save_file(tensors, folder / copy / "model.safetensors", {"format": "pt"})
    if config:
        file = folder / "quantized/config.json"
        file.write_text(json.dumps(json.loads(file.read_text()) | {"quantization_config": config}))
    checkpoint = Checkpoint(folder / "rounded")
    checkpoint.path = str(folder / "quantized")
    return checkpoint
