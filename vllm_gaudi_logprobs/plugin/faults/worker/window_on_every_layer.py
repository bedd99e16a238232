"""If every layer has a sliding window, the runner builds no mask for it.

The layers then drop the causal mask too, and leave both to the kernel, which is not told where a
chunk's context ends. This gives them the causal mask, narrowed to the window. A first chunk on the
fused kernel has no mask to narrow; `window_size_ignored` serves that chunk.
"""

import math
from typing import Any

from ...patching.hooks import Call
from ...patching.seams import ATTENTION, MASKS, RUNNER_MODULE
from .. import PULLS, Fault, has_window

FAULT = Fault(
    "window_on_every_layer",
    "with a sliding window on every layer, a prompt of several chunks gets wrong numbers",
    {
        RUNNER_MODULE: "custom_tuple_replace(obj, typename)",
        MASKS: "interleaved_sliding_window sliding_window",
        ATTENTION: "attn_bias context_lens_tensor window_attn_bias",
    },
    upstream=f"{PULLS}1850",
    guards_reuse=has_window,
    # It reaches every prompt, since a crowded step may cut even a short one.
    in_model=lambda model: (
        not model.runner.interleaved_sliding_window
        and any(layer.sliding_window for layer in model.of_class("HPUAttentionImpl"))
    ),
)


@FAULT.around(MASKS, "process_metadata")
def with_window(
    call: Call, masks: Any, attn_metadata: Any, batch_size: int, seq_len: int, device: Any
) -> Any:
    """Builds the window's mask if every layer has a window."""
    import torch
    from vllm_gaudi.v1.worker.hpu_model_runner import custom_tuple_replace

    result, window = call(), masks.sliding_window
    if not window or masks.interleaved_sliding_window or not result.is_prompt:
        return result
    bias = result.attn_bias  # [batch, 1, tokens, padded context and then tokens]
    if bias is None or result.window_attn_bias is not None:  # upstream may have built it
        return result
    if bias.shape[-1] > window:
        # Positions count from the chunk's first token. A chunk with context runs alone.
        context = bias.shape[-1] - seq_len
        queries = torch.arange(seq_len, dtype=torch.int32, device=device)[:, None]
        columns = torch.arange(-context, seq_len, dtype=torch.int32, device=device)
        keys = columns + (columns < 0) * (context - result.context_lens_tensor[:1])
        bias = bias.masked_fill(keys <= queries - window, -math.inf)
        # A padding token must still see itself: an empty row gives NaN, which would spread.
        bias = bias.masked_fill(columns == queries, 0)
    return custom_tuple_replace(result, "TrimmedAttentionMetadata", window_attn_bias=bias)
