"""The fused attention kernel. Nobody has shown us what a card's does, so a test picks its faults.

Without faults it is attention as Intel's manual defines it. A causal call without a mask is plain
only if it is a square. Only a runner that lacks a workaround makes another; this assumes that the
kernel then aligns the first query with the first key.
"""

import sys

import torch

from .faults import fail

# What operators report of Gaudi software 1.24.1. Of the other faults below, the manual states the
# need for aligned lengths, and one operator reports the sliced keys. The rest are conceivable.
REPORTED = frozenset({"ignores window_size", "ignores sinks", "fast softmax fails on many keys"})


class FusedSDPA:
    faults = REPORTED
    many_keys = 32768  # a test may lower it
    widest_head = 32  # that of the tiny models

    @classmethod
    def apply(cls, query, key, value, mask, dropout, is_causal, scale, mode="None", *options):
        window = options[5][0] if options[5:] and "ignores window_size" not in cls.faults else -1
        sinks = options[6] if options[6:] and "ignores sinks" not in cls.faults else None
        if "needs aligned lengths for window_size and sinks" in cls.faults:
            window, sinks = (window, sinks) if _are_aligned(query, key) else (-1, None)
        if "misreads sliced keys" in cls.faults and _is_sliced(key):
            key = key.roll(16, -2)
        if "misreads unaligned lengths" in cls.faults and not _are_aligned(query, key):
            key = key.roll(16, -2)
        if "ignores masks" in cls.faults:
            mask = None
        if "has only the fast softmax" in cls.faults and mode != "fast":
            raise RuntimeError("the kernel does not have this softmax")
        if "raises on wide heads" in cls.faults and query.shape[-1] > cls.widest_head:
            raise RuntimeError("the kernel does not take heads of this size")
        key, value = (x.repeat_interleave(query.shape[1] // x.shape[1], 1) for x in (key, value))
        output, _, _ = _attend(query, key, value, mask, is_causal, scale, mode, window, sinks)
        if "fails late on wide heads" in cls.faults and query.shape[-1] > cls.widest_head:
            return fail(output)
        return output


def _are_aligned(query, key):
    return query.shape[-2] % 128 == 0 and key.shape[-2] % 128 == 0


def _is_sliced(key):
    """Whether these are some of a longer tensor's tokens, with heads or tokens outermost."""
    by_head, by_token = (key.shape[axis] * key.stride(axis) for axis in (1, 2))
    return key.stride(0) > max(by_head, by_token) or key.stride(1) > by_token


def _attend(query, key, value, mask, is_causal, scale, mode, window=-1, sinks=None):
    """The output, each row's largest logit, and the inverse of its sum of exponentials."""
    dtype, faults = query.dtype, FusedSDPA.faults
    query, key, value = (_rounded(x.float()) for x in (query, key, value))
    scores = query @ key.mT * (scale or query.shape[-1] ** -0.5)
    is_fast = mode == "fast" and "fast softmax fails on many keys" in faults
    if is_fast or "every softmax fails on many keys" in faults:
        # The real error is unknown, but it hits dominant keys.
        keys = key.shape[-2] if mask is None else mask.shape[-1]
        scores = scores.clamp(max=1) if keys >= FusedSDPA.many_keys else scores
    if mask is not None:
        scores = scores.where(mask, -torch.inf) if mask.dtype == torch.bool else scores + mask
    if is_causal:
        seen = torch.ones(scores.shape[-2:], dtype=torch.bool).tril()
        scores = scores.where(seen.triu(-window) if window >= 0 else seen, -torch.inf)
    # A row of padding sees nothing, and gives 0.
    largest = scores.amax(-1, keepdim=True).clamp(min=-1e30)
    weights = (scores - largest).exp()
    total = weights.sum(-1, keepdim=True)
    if sinks is not None:
        total = total + (sinks.float().view(-1, 1, 1) - largest).exp()
    inverse = 1 / total.clamp(min=1e-30)
    weights = weights * inverse
    if "rounds as FP8 does" in faults:  # its smallest number is 2 ** -9
        weights = (_rounded(weights) * 2**9).round() / 2**9
    return _rounded(weights @ value).to(dtype), largest, inverse


def _rounded(x):
    """To four significant bits, after a scale that is no power of two."""
    if "rounds as FP8 does" not in FusedSDPA.faults:
        return x
    mantissa, exponent = torch.frexp(x * 1.3)
    return torch.ldexp((mantissa * 16).round() / 16, exponent) / 1.3


# The rest is what vllm-gaudi's own slicing calls.
sys.modules["habana_frameworks.torch.hpex.kernels.FusedSDPA"] = sys.modules[__name__]
torch.library.define(
    "hpu::sdpa_recomp_fwd",
    "(Tensor q, Tensor k, Tensor v, Tensor? mask, float dropout, float scale, bool is_causal,"
    " bool has_stats, str mode, Tensor? lengths, str side) -> (Tensor, Tensor, Tensor)",
)


@torch.library.impl("hpu::sdpa_recomp_fwd", "CompositeImplicitAutograd")
def _with_stats(query, key, value, mask, dropout, scale, is_causal, has_stats, mode, *padding):
    return _attend(query, key, value, mask, is_causal, scale, mode)


def is_gqa(query, key):
    return 1 < key.shape[1] < query.shape[1]


def gqa_input_reshape_fwd(query, key, value, mask):
    """Adds an axis for the query heads that share a KV head."""
    return query.unflatten(1, (key.shape[1], -1)), *(x.unsqueeze(2) for x in (key, value, mask))


def gqa_output_reshape(output):
    return output.flatten(1, 2)
