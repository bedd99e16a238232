"""The fused kernel of Gaudi software 1.24.1 ignores `window_size`.

The runner passes that argument in place of a mask for a prompt's first chunk. A mask for the whole
chunk could take gigabytes, so this runs the queries in tiles, each with the keys that it can see.
"""

from typing import Any

from ...patching.hooks import Call, wrap
from ...patching.seams import RUNNER
from .. import Fault, LoadedModel, has_window
from .attention import FUSED, KERNEL, UNFUSE, fused_layers

TILE = 2048  # queries


def _window_left_to_the_kernel(model: LoadedModel) -> int:
    windows = [layer.sliding_window for layer in fused_layers(model) if layer.sliding_window]
    if not windows or min(windows) >= model.runner.max_num_batched_tokens:
        return 0
    # If only some layers have a window, the runner builds its mask unless this is set.
    is_sliced = model.setting("PT_HPU_SDPA_QKV_SLICE_MODE_FWD")
    return min(windows) if is_sliced or not model.runner.interleaved_sliding_window else 0


FAULT = Fault(
    "window_size_ignored",
    "scores past the sliding window are off: the fused attention kernel ignores the window",
    FUSED | {RUNNER: "interleaved_sliding_window max_num_batched_tokens"},
    releases="v0.26.0 and v0.30.0 on Gaudi software 1.24.1, as operators report from cards",
    is_reproduced=False,
    remedy=UNFUSE,
    guards_reuse=has_window,
    in_model=_window_left_to_the_kernel,
    reaches=lambda request, window: request.num_prompt_tokens > window,
)


@FAULT.mend(KERNEL, "forward")
def mask_the_window(model: LoadedModel) -> None:
    """Gives the kernel a mask in place of `window_size`."""
    for layer in fused_layers(model):
        if layer.sliding_window:
            wrap(layer.fused_scaled_dot_product_attention, "forward", in_masked_tiles)


def in_masked_tiles(
    call: Call,
    query: Any,
    key: Any,
    value: Any,
    attn_mask: Any,
    dropout_p: float,
    is_causal: bool,
    scale: float,
    softmax_mode: str,
    recompute_mode: bool,
    valid_sequence_lengths: Any,
    padding_side: str,
    window_size: tuple[int, int] | None = None,
) -> Any:
    import torch

    batch, _, tokens, _ = query.shape
    if window_size is None or attn_mask is not None or key.shape[-2] != tokens:
        return call()
    if tokens <= (window := window_size[0]):
        return call(window_size=None)
    outputs = []
    for start in range(0, tokens, TILE):
        first, end = max(0, start - window), min(start + TILE, tokens)
        ones = query.new_ones(batch, 1, end - start, end - first)
        tile = call(
            query=query[:, :, start:end],
            key=key[:, :, first:end],
            value=value[:, :, first:end],
            attn_mask=ones.tril(start - first).triu(start - first - window + 1).log(),
            is_causal=False,
            valid_sequence_lengths=None,
            window_size=None,
        )
        outputs.append(tile)
    return torch.cat(outputs, -2)
