"""Without the fused attention kernel, a window's mask has no columns for earlier chunks.

The mask that the runner builds for the fused kernel has them, and suits the unfused one too.
"""

import os
from typing import Any

from ...patching.hooks import Call
from ...patching.seams import MASKS
from .. import Fault, has_window

FAULT = Fault(
    "window_stops_unfused_attention",
    "with a sliding window and VLLM_PROMPT_USE_FUSEDSDPA=0, a long prompt stops the engine",
    {
        MASKS: "interleaved_sliding_window prefill_use_fusedsdpa",
        "vllm_gaudi.attention.ops.hpu_paged_attn:HPUPagedAttentionMetadata": "block_list",
    },
    guards_reuse=lambda model: has_window(model) and _may_be_unfused(),
    in_model=lambda model: bool(model.runner.interleaved_sliding_window) and not model.is_fused,
)


def _may_be_unfused() -> bool:
    names = ("VLLM_PROMPT_USE_FUSEDSDPA", "VLLM_PROMPT_USE_FLEX_ATTENTION", "VLLM_PROMPT_ATTN_IMPL")
    return not os.environ.keys().isdisjoint(names)


@FAULT.around(MASKS, "_set_attn_bias_for_sliding_window")
def with_context(call: Call, masks: Any, attn_metadata: Any) -> Any:
    """Gives unfused attention the window mask that has columns for the context."""
    if masks.prefill_use_fusedsdpa or attn_metadata is None or attn_metadata.block_list is None:
        return call()
    masks.prefill_use_fusedsdpa = True
    result = call()
    masks.prefill_use_fusedsdpa = False
    return result
