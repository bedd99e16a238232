"""The fused kernels that the tested models need, in plain torch."""

import enum

import torch
from torch.nn import functional


class FusedRMSNorm:
    @staticmethod
    def apply(x, weight, eps):
        wide = x.float()
        return (wide * torch.rsqrt(wide.square().mean(-1, keepdim=True) + eps)).to(x.dtype) * weight


class FusedSDPA:
    """Only the forms whose meaning is plain: an explicit mask, or a causal square."""

    @staticmethod
    def apply(query, key, value, mask, dropout, is_causal, scale, *options):
        assert mask is not None or query.shape[-2] == key.shape[-2]
        assert options[6:] in ((), ((-1, -1), None)), "the stand-in has no window and no sinks"
        wide = [x if x is None else x.float() for x in (query, key, value, mask)]
        return functional.scaled_dot_product_attention(
            *wide, is_causal=is_causal, scale=scale, enable_gqa=True
        ).to(query.dtype)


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
    assert permuted_weights and activation == "silu", "the stand-in has no other form"
    wide = hidden_states.float()
    total = torch.zeros_like(wide)
    for expert, first, second in zip(range(experts_min, experts_max + 1), w12, w3, strict=True):
        share = (router_weights * (expert_routing_table == expert)).sum(-1, keepdim=True)
        gate, up = functional.linear(wide, first.float()).chunk(2, dim=-1)
        total += share * functional.linear(functional.silu(gate) * up, second.float())
    return total.to(hidden_states.dtype)
