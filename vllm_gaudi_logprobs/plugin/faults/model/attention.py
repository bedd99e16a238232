"""What the faults in a model's attention share.

Their mends wrap a layer's fused kernel. Its tensors are [batch, heads, tokens, size], and its mask
is [batch, 1, tokens, keys] or None. Each mend decides by shapes alone, since graphs are cached by
shape.
"""

from typing import Any

from ...patching.seams import Seams
from .. import LoadedModel

LAYER = "vllm_gaudi.attention.backends.hpu_attn:HPUAttentionImpl"
KERNEL = "vllm_gaudi.extension.utils:ModuleFusedSDPA"
FUSED: Seams = {
    LAYER: "fused_scaled_dot_product_attention sinks sliding_window",
    KERNEL: """forward(query, key, value, attn_mask, dropout_p, is_causal, scale, softmax_mode,
        recompute_mode, valid_sequence_lengths, padding_side, window_size, sinks)""",
}
UNFUSE = "Set VLLM_PROMPT_USE_FUSEDSDPA=0."


def fused_layers(model: LoadedModel) -> list[Any]:
    return model.of_class("HPUAttentionImpl") if model.is_fused else []


def is_unquantized(kernel: Any) -> bool:
    """FP8 attention has a kernel of another class."""
    return type(kernel).__name__ == "ModuleFusedSDPA"
