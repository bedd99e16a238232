"""How the mends change a call of the fused attention kernel.

The kernel's tensors are [batch, heads, tokens, size], and its mask is [batch, 1, tokens, keys] or
None. These hooks run inside the model's graphs, so they decide by shapes alone.
"""

import math
from typing import Any

import torch
from torch import Tensor
from torch.nn.functional import pad

from ...hpu import MASK_BYTES
from ..patching.hooks import Call
from . import attention_check
from .attention_check import ALIGNMENT

# Those of `ModuleFusedSDPA.forward`. Intel Neural Compressor's kernel has other names for them, and
# lacks the last two.
_PARAMETERS = (
    *("query", "key", "value", "attn_mask", "dropout_p", "is_causal", "scale", "softmax_mode"),
    *("recompute_mode", "valid_sequence_lengths", "padding_side", "window_size", "sinks"),
)


def hooked(forward: Call, hook: Call) -> Call:
    """The hook gets `call`, and the kernel's arguments by name. `call(name=value)` changes one."""

    def mended(*args: Any, **kwargs: Any) -> Any:
        given = dict(zip(_PARAMETERS, args, strict=False))

        def call(**changes: Any) -> Any:
            values = [changes.get(name, it) for name, it in given.items()] + [*args[len(given) :]]
            while len(values) > len(_PARAMETERS) - 2 and values[-1] is None:
                values.pop()
            return forward(*values, **{name: changes.get(name, it) for name, it in kwargs.items()})

        return hook(call, **given, **kwargs)

    return mended


def accurate_if_long(
    call: Call, key: Tensor, attn_mask: Tensor | None, softmax_mode: str, **_: Any
) -> Any:
    is_at_risk = softmax_mode == "fast" and _count(key, attn_mask) > attention_check.FAST_KEYS
    return call(softmax_mode="None") if is_at_risk else call()


def window_as_mask(call: Call, **arguments: Any) -> Any:
    """It also tiles the mask that `window_on_every_layer` passes, if that would give NaN."""
    mask = arguments["attn_mask"]
    is_huge = mask is not None and mask.numel() * mask.element_size() >= MASK_BYTES
    return in_tiles(call, **arguments) if is_huge or arguments.get("window_size") else call()


def unsliced(reach: int, call: Call, is_causal: bool, **arguments: Any) -> Any:
    """vllm-gaudi slices causal calls that have a mask and a context. A tile is not causal."""
    mask = arguments["attn_mask"]
    loses_mask = is_causal and mask is not None and mask.shape[-1] > max(reach, mask.shape[-2])
    return in_tiles(call, **arguments) if loses_mask else call()


def in_tiles(
    call: Call,
    query: Tensor,
    key: Tensor,
    value: Tensor,
    attn_mask: Tensor | None,
    window_size: tuple[int, int] | None = None,
    **_: Any,
) -> Any:
    """Makes plain calls: contiguous tensors, aligned lengths, small masks and no `window_size`."""
    batch, tokens, keys = query.shape[0], query.shape[-2], _count(key, attn_mask)
    if (keys != tokens) if attn_mask is None else window_size:
        return call()  # it is unknown what upstream means by these, and the check will tell
    window, tile = window_size[0] if window_size else tokens, attention_check.TILE
    if attn_mask is None and tokens <= window:  # the padding comes last, where no query sees it
        query, key, value = (_padded(x, -tokens % ALIGNMENT) for x in (query, key, value))
        return call(query=query, key=key, value=value, window_size=None)[:, :, :tokens]
    outputs = []
    for index in range((tokens + tile - 1) // tile):  # Dynamo then guards on the count alone
        start, end, seen = index * tile, min((index + 1) * tile, tokens), (key, value)
        if attn_mask is None:
            first = max(0, start - window)
            seen = key[:, :, first:end], value[:, :, first:end]
            mask = query.new_ones(batch, 1, end - start, end - first)
            mask = mask.tril(start - first).triu(start - first - window + 1).log()
        else:
            mask = attn_mask[:, :, start:end]
        more_queries, more_keys = (-length % ALIGNMENT for length in mask.shape[-2:])
        if more_keys:
            mask = pad(mask, (0, more_keys), value=-math.inf)
        output = call(
            query=_padded(query[:, :, start:end], more_queries),
            key=_padded(seen[0], more_keys),
            value=_padded(seen[1], more_keys),
            attn_mask=_padded(mask, more_queries),  # a row that saw no key would give NaN
            is_causal=False,
            valid_sequence_lengths=None,
            window_size=None,
        )
        outputs.append(output[:, :, : end - start])
    return torch.cat(outputs, -2)


def with_sink_keys(
    call: Call,
    query: Tensor,
    key: Tensor,
    value: Tensor,
    attn_mask: Tensor | None,
    scale: float,
    window_size: Any = None,
    sinks: Tensor | None = None,
    **_: Any,
) -> Any:
    """Puts 128 keys with the value 0 in front, which together weigh as much as the head's sink.

    Their logit is the product over spare dimensions of the heads, in which the other keys are 0.
    """
    if sinks is None or window_size:  # a source patch has applied them, or `in_tiles` gave up
        return call()
    size = query.shape[-1]
    spare = 64 - size % 64  # operators ran the kernel on heads that are a multiple of 64 wide
    # Many small and unequal factors fit an FP8 scale, and their rounding errors cancel.
    factors = (1 + torch.arange(spare, device=key.device) / spare).to(key.dtype)
    logits = (sinks.float() - math.log(ALIGNMENT)).view(1, -1, 1, 1)
    in_query = (logits / (scale * spare) / factors).to(query.dtype)
    query = torch.cat([query, in_query.expand(*query.shape[:-1], spare)], -1)
    sink_keys = pad(factors, (size, 0)).expand(*key.shape[:2], ALIGNMENT, -1)
    key = torch.cat([sink_keys, pad(key, (0, spare))], -2)
    shared = {"key": key, "value": pad(value, (0, spare, ALIGNMENT, 0)), "sinks": None}
    if attn_mask is not None:
        return call(query=query, attn_mask=pad(attn_mask, (ALIGNMENT, 0)), **shared)[..., :size]
    # As many dummy queries keep the causal square, so no mask is needed.
    query = pad(query, (0, 0, ALIGNMENT, 0))
    return call(query=query, valid_sequence_lengths=None, **shared)[..., ALIGNMENT:, :size]


def _count(key: Tensor, mask: Tensor | None) -> int:
    """On some models the runner forbids Dynamo to branch on the keys' own length."""
    return key.shape[-2] if mask is None else mask.shape[-1]


def _padded(tensor: Tensor, rows: int) -> Tensor:
    """A contiguous copy with more rows of zeros. `contiguous` alone may return a sliced view."""
    if rows:
        return pad(tensor, (0, 0, 0, rows)).contiguous()
    return tensor.clone(memory_format=torch.contiguous_format)
