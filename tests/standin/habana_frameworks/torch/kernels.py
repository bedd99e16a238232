"""The fused kernels that the tested models need, in plain torch."""

import enum
from functools import partial

import torch
from torch.nn import functional

from .fused_sdpa import FusedSDPA  # noqa: F401

_ACTIVATIONS = {"silu": functional.silu, "gelu": partial(functional.gelu, approximate="tanh")}


class FusedRMSNorm:
    @staticmethod
    def apply(x, weight, eps):
        wide = x.float()
        return (wide * torch.rsqrt(wide.square().mean(-1, keepdim=True) + eps)).to(x.dtype) * weight


class RotaryPosEmbeddingMode(enum.Enum):
    BLOCKWISE = 0
    PAIRWISE = 1


def apply_rotary_pos_emb(x, cos, sin, position_ids, offset, mode):
    if mode is RotaryPosEmbeddingMode.BLOCKWISE:
        first, second = x.chunk(2, dim=-1)
        turned = torch.cat([-second, first], dim=-1)
    else:
        turned = torch.stack([-x[..., 1::2], x[..., ::2]], dim=-1).flatten(-2)
    return x * cos + turned * sin


@torch.library.custom_op("hpu::mixture_of_experts", mutates_args=())
def mixture_of_experts(
    hidden_states: torch.Tensor,  # [tokens, hidden]
    expert_routing_table: torch.Tensor,  # [tokens, top k], ids among all ranks' experts
    router_weights: torch.Tensor,  # [tokens, top k]
    w12: list[torch.Tensor],  # for each of this rank's experts, gate above up
    w3: list[torch.Tensor],
    permuted_weights: bool,
    activation: str,
    experts_min: int,
    experts_max: int,
) -> torch.Tensor:
    if not permuted_weights:
        w12, w3 = ([weight.T for weight in side] for side in (w12, w3))

    def expert(index, x):
        gate, up = functional.linear(x, w12[index].float()).chunk(2, dim=-1)
        return functional.linear(_ACTIVATIONS[activation](gate) * up, w3[index].float())

    experts = range(experts_min, experts_max + 1)
    return _mix(expert, experts, hidden_states, expert_routing_table, router_weights)


@mixture_of_experts.register_fake
def _shape_of_experts(hidden_states, *args, **kwargs):
    return torch.empty_like(hidden_states)


torch.library.define(
    "hpu::mixture_of_experts.bias_fused_weights",
    "(Tensor hidden_states, Tensor expert_routing_table, Tensor router_weights, Tensor[] w12,"
    " Tensor[] w3, Tensor[] w12_bias, Tensor[] w3_bias, bool permuted_weights, int experts_min,"
    " int experts_max) -> Tensor",
)


@torch.library.impl("hpu::mixture_of_experts.bias_fused_weights", "cpu")
def _gpt_oss_experts(hidden, table, weights, w12, w3, w12_bias, w3_bias, is_permuted, first, last):
    """The form with biases is for gpt-oss, whose gate and up rows alternate."""
    assert is_permuted, "the stand-in has no other form"

    def expert(index, x):
        both = functional.linear(x, w12[index].float(), w12_bias[index].float())
        gate, up = both[:, ::2].clamp(max=7), both[:, 1::2].clamp(-7, 7)
        inner = gate * (1.702 * gate).sigmoid() * (up + 1)
        return functional.linear(inner, w3[index].float(), w3_bias[index].float())

    return _mix(expert, range(first, last + 1), hidden, table, weights)


torch.library.define(
    "hpu::mixture_of_experts.fp8_fused_weights_dynamic",
    "(Tensor hidden_states, Tensor expert_routing_table, Tensor router_weights, Tensor[] w12,"
    " Tensor[] w3, Tensor d_scale_hidden_states, Tensor[] d_scale_w12, Tensor[] d_scale_w3,"
    " bool permuted_weights, str activation, int experts_min, int experts_max) -> Tensor",
)


@torch.library.impl("hpu::mixture_of_experts.fp8_fused_weights_dynamic", "cpu")
def _fp8_experts(hidden, table, weights, w12, w3, scale, w12_scales, w3_scales, *options):
    """Each token and each row of a weight has a scale. The inner activations are not rounded."""
    w12, w3 = (
        [w.float() * s.view(-1, 1) for w, s in zip(*pair, strict=True)]
        for pair in ((w12, w12_scales), (w3, w3_scales))
    )
    hidden = (hidden.float() * scale).to(weights.dtype)
    return mixture_of_experts(hidden, table, weights, w12, w3, *options)


torch.library.define(
    "hpu::cast_to_fp8_v2",
    "(Tensor input, Tensor scale, bool stochastic_rounding, bool is_amax, ScalarType dtype)"
    " -> (Tensor, Tensor)",
)


@torch.library.impl("hpu::cast_to_fp8_v2", "cpu")
def _cast_to_fp8(x, scale, is_stochastic, is_amax, dtype):
    return (x.float() * scale).clamp(-240, 240).to(dtype), torch.empty(0)  # Gaudi 2's range


torch.library.define(
    "hpu::fp8_gemm_v2",
    "(Tensor A, bool trans_A, Tensor B, bool trans_B, Tensor? D, ScalarType out_dtype,"
    " Tensor A_scale_inv, Tensor B_scale_inv, Tensor? bias, bool accumulate) -> Tensor",
)


@torch.library.impl("hpu::fp8_gemm_v2", "cpu")
def _fp8_gemm(a, turns_a, b, turns_b, addend, dtype, a_scale, b_scale, bias, accumulates):
    assert not (turns_a or accumulates), "the stand-in has no other form"
    product = a.float() @ (b.float().mT if turns_b else b.float()) * a_scale * b_scale
    return (product if bias is None else product + bias).to(dtype)


def _mix(expert, ids, hidden, table, weights):
    """Sums the outputs of this rank's experts, each by its share of each token."""
    shares = [(weights * (table == i)).sum(-1, keepdim=True) for i in ids]
    return sum(share * expert(i, hidden.float()) for i, share in enumerate(shares)).to(hidden.dtype)
