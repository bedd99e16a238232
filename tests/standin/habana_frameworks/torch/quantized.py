"""The ops that quantized formats need. Their meanings are inferred from their callers.

A scale has the type `Any`, since callers pass a tensor, a number or None to the same op.
"""

import torch
from torch.nn import functional

from . import kernels


def _op(name, arguments, result="Tensor"):
    torch.library.define(f"hpu::{name}", f"({arguments}) -> {result}")

    def register(function):
        torch.library.impl(f"hpu::{name}", "CompositeImplicitAutograd", function)
        return function

    return register


def _tensor(scale):
    return torch.as_tensor(1.0 if scale is None else scale).float()


@_op(
    "cast_to_fp8_v2.scalar",
    "Tensor input, Any scale, bool stochastic_rounding, bool is_amax, ScalarType dtype",
    "(Tensor, Tensor)",
)
def _cast_to_fp8(x, scale, *options):
    return torch.ops.hpu.cast_to_fp8_v2.default(x, _tensor(scale), *options)


@_op("cast_from_fp8", "Tensor input, Tensor scale, ScalarType out_dtype")
@_op("cast_from_fp8.scalar", "Tensor input, Any scale, ScalarType out_dtype")
def _cast_from_fp8(x, scale, dtype):
    return (x.float() * _tensor(scale)).to(dtype)


def _rounded(x, scale):
    """`x` after a round trip through FP8, in which 1 stands for `scale`."""
    narrow, _ = _cast_to_fp8(x, 1 / _tensor(scale), False, False, torch.float8_e4m3fn)
    return _cast_from_fp8(narrow, scale, torch.float32)


@_op(
    "fp8_gemm_v2.scalar",
    "Tensor A, bool trans_A, Tensor B, bool trans_B, Tensor? D, ScalarType out_dtype,"
    " Any A_scale_inv, Any B_scale_inv, Tensor? bias, bool accumulate",
)
def _fp8_gemm(*arguments):
    *operands, a_scale, b_scale, bias, accumulates = arguments
    scales = _tensor(a_scale), _tensor(b_scale)
    return torch.ops.hpu.fp8_gemm_v2.default(*operands, *scales, bias, accumulates)


@_op(
    "calculate_scale_for_cast",
    "Tensor input, int maxMode, int scaleMode, int reduceAxis=0, bool reduceKeepdim=False,"
    " float fullscale=1, float backoff=1",
)
def _scale_for_cast(x, max_mode, scale_mode, axis=0, keepdim=False, fullscale=1, backoff=1):
    """The maximum is of nothing (0), of the tensor (1) or along an axis (2)."""
    if max_mode:
        x = x.abs().amax() if max_mode == 1 else x.abs().amax(axis, keepdim)
        x = (x / (fullscale * backoff)).clamp(min=2**-40)  # a row of zeros must stay finite
    return x.float().log2().ceil().exp2().to(x.dtype) if scale_mode else x


_SOFTMAX = "Tensor input, int dim, Any input_scale, Any output_scale, Tensor? inv_attn_heads"


@_op("softmax_fp8", _SOFTMAX)
@_op("softmax_fp8.Scalar_scales", _SOFTMAX)
def _softmax_fp8(x, dim, input_scale, output_scale, inverse_heads):
    assert inverse_heads is None, "the stand-in has no other form"
    weights = (x.float() * _tensor(input_scale)).softmax(dim)
    return _cast_to_fp8(weights, output_scale, False, False, torch.float8_e4m3fn)[0]


def fp8_fused_sdpa(query, key, value, *, attn_mask, dropout_p, is_causal, scale, **options):
    """The output, and the largest attention weight. Calibration passes bf16 and no scales."""
    query, key, value = (
        _cast_from_fp8(x, options.get(f"d_scale_{name}"), torch.bfloat16)
        for name, x in zip("qkv", (query, key, value), strict=True)
    )
    rest = "None", True, options["valid_seq_len"], options["seq_padding_type"]
    output = kernels.FusedSDPA.apply(
        query, key, value, attn_mask, dropout_p, is_causal, scale, *rest
    )
    if "q_scale_o" in options:
        output, _ = _cast_to_fp8(output, options["q_scale_o"], False, False, torch.float8_e4m3fn)
    return output, torch.ones(1)


_ROUTED = (
    "Tensor hidden_states, Tensor expert_routing_table, Tensor router_weights, Tensor[] w12,"
    " Tensor[] w3"
)
_RANGE = "bool permuted_weights, str activation, int experts_min, int experts_max"
_SCALES = (
    "Any d_scale_hidden_states, Any d_scale_intermediate_hidden_states, Any d_scale_w12,"
    " Any d_scale_w3"
)


def _inner(x, w12, activation):
    gate, up = functional.linear(x, w12).chunk(2, dim=-1)
    return kernels._ACTIVATIONS[activation](gate) * up


@_op(
    "mixture_of_experts.fp8_measurement_fused_weights",
    f"{_ROUTED}, {_RANGE}, bool measurement_mode",
    "(Tensor, Tensor)",
)
def _measuring_experts(hidden, table, weights, w12, w3, is_permuted, activation, first, last, _):
    """Also returns the largest inner activation of each expert."""
    output = torch.ops.hpu.mixture_of_experts.default(
        hidden, table, weights, w12, w3, is_permuted, activation, first, last
    )
    largest = [_inner(hidden.float(), w.float(), activation).abs().max() for w in w12]
    return output, torch.stack(largest)


@_op("mixture_of_experts.fp8_fused_weights", f"{_ROUTED}, {_SCALES}, {_RANGE}")
@_op("mixture_of_experts.fp8_fused_weights_scalars", f"{_ROUTED}, {_SCALES}, {_RANGE}")
def _static_fp8_experts(hidden, table, weights, w12, w3, scale, inner_scales, *options):
    w12_scales, w3_scales, is_permuted, activation, first, last = options

    def matrix(weight, scales):
        return (weight if is_permuted else weight.T).float() * _tensor(scales).view(-1, 1)

    def expert(index, x):
        inner = _inner(x, matrix(w12[index], w12_scales[index]), activation)
        inner = _rounded(inner, inner_scales[index])
        return functional.linear(inner, matrix(w3[index], w3_scales[index]))

    hidden = _cast_from_fp8(hidden, scale, weights.dtype)
    return kernels._mix(expert, range(first, last + 1), hidden, table, weights)


def _nibbles(packed):
    """[rows, columns / 8] of int32 to [rows, columns], lowest bits first."""
    return (packed[..., None] >> torch.arange(0, 32, 4) & 15).flatten(-2)


@_op(
    "convert_from_uint4",
    "Tensor input, Tensor scale, Tensor zero_point, ScalarType out_dtype, Tensor? group_index=None",
)
def _convert_from_uint4(packed, scales, zeros, dtype, groups=None):
    """[inputs, outputs]. Each group of inputs has a row of scales and a row of zero points."""
    if groups is None:
        groups = torch.arange(len(packed)) // (len(packed) // len(scales))
    return ((_nibbles(packed) - _nibbles(zeros)[groups]) * scales[groups].float()).to(dtype)
