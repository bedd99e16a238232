"""A sliding window is one token too wide where it reaches into an earlier chunk.

Scores would then depend on where the scheduler cuts a prompt. This closes the oldest token in each
row of the mask that has too many, so a mask that is already right stays as it is.
"""

import math
from typing import Any

from ...patching.hooks import Call
from ...patching.seams import ATTENTION, MASKS
from .. import Fault, has_window

FAULT = Fault(
    "window_too_wide_across_chunks",
    "with a sliding window, a prompt of several chunks may get wrong numbers",
    {ATTENTION: "window_attn_bias", MASKS: "interleaved_sliding_window"},
    guards_reuse=has_window,
    in_model=lambda model: (
        model.runner.interleaved_sliding_window and model.config.get_sliding_window()
    ),
    reaches=lambda request, window: request.num_prompt_tokens > window,
)


@FAULT.around(MASKS, "_set_attn_bias_for_sliding_window")
def narrow(
    call: Call, masks: Any, attn_metadata: Any, batch_size: int, seq_len: int, window_size: int
) -> Any:
    """Closes the one token too many in each row of a window's mask."""
    import torch

    result = call()
    # [batch, 1, tokens, context and then tokens]
    bias = result.window_attn_bias if result is not None and result.is_prompt else None
    if bias is not None and (context := bias.shape[-1] - seq_len):
        is_open = (bias == 0).tril(context)  # an image's tokens also see to their right
        is_first = is_open & (torch.nn.functional.pad(bias[..., :-1], (1, 0), value=-1) != 0)
        in_context = torch.arange(bias.shape[-1], device=bias.device) < context
        too_wide = is_open.sum(-1, keepdim=True, dtype=torch.float32) > window_size
        bias.masked_fill_(is_first & in_context & too_wide, -math.inf)
    return result
