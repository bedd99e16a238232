"""A sliding window is one token too wide where it reaches into an earlier chunk.

Scores would then depend on where the scheduler cuts a prompt. This closes the oldest token in each
row of the mask that has too many, so a mask that is already right stays as it is.
"""

import math
from typing import Any

import torch
from torch.nn import functional

from ..hooks import Original, around


def patch(module: Any) -> None:
    around(module.HPUAttentionMetadataProcessor, "_set_attn_bias_for_sliding_window")(_narrow)


def _narrow(
    set_bias: Original,
    processor: Any,
    attn_metadata: Any,
    batch_size: int,
    seq_len: int,
    window_size: int,
    *args: Any,
    **kwargs: Any,
) -> Any:
    result = set_bias(processor, attn_metadata, batch_size, seq_len, window_size, *args, **kwargs)
    bias = getattr(result, "window_attn_bias", None)  # [batch, 1, tokens, context and then tokens]
    if bias is not None and result.is_prompt and (context := bias.shape[-1] - seq_len):
        is_open = bias == 0
        is_first = is_open & (functional.pad(bias[..., :-1], (1, 0), value=-1) != 0)
        in_context = torch.arange(bias.shape[-1], device=bias.device) < context
        too_wide = is_open.sum(-1, keepdim=True, dtype=torch.float32) > window_size
        bias.masked_fill_(is_first & in_context & too_wide, -math.inf)
    return result
