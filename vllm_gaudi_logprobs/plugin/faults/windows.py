"""Faults of sliding windows. Each of them alone would put scores past the window off."""

import math
import os
from typing import Any

from ..patching.fault import PULLS, Fault, LoadedModel
from ..patching.hooks import Call, wrap_each
from ..patching.seams import (
    ATTENTION,
    MASKS,
    RUNNER,
    RUNNER_MODULE,
    ModelConfig,
)
from .fused_kernel import FUSED, KERNEL, UNFUSE, fused_layers


def has_window(config: ModelConfig) -> bool:
    return bool(config.get_sliding_window())


def _stated_window(model: LoadedModel) -> int | None:
    window: int | None = model.config.get_sliding_window()
    return window


# If every layer has a sliding window, the runner builds no mask for it. The layers then drop the
# causal mask too, and leave both to the kernel, which is not told where a chunk's context ends.
# This gives them the causal mask, narrowed to the window. A first chunk on the fused kernel has no
# mask to narrow; `window_size_ignored` serves that chunk.
EVERY_LAYER = Fault(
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
    at_risk=_stated_window,
    in_model=lambda model: (
        not model.runner.interleaved_sliding_window
        and any(layer.sliding_window for layer in model.of_class("HPUAttentionImpl"))
    ),
)


@EVERY_LAYER.around(MASKS, "process_metadata")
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


# Without the fused attention kernel, a window's mask has no columns for earlier chunks. The mask
# that the runner builds for the fused kernel has them, and suits the unfused one too.
UNFUSED = Fault(
    "window_stops_unfused_attention",
    "with a sliding window and VLLM_PROMPT_USE_FUSEDSDPA=0, a long prompt stops the engine",
    {
        MASKS: "interleaved_sliding_window prefill_use_fusedsdpa",
        "vllm_gaudi.attention.ops.hpu_paged_attn:HPUPagedAttentionMetadata": "block_list",
    },
    guards_reuse=lambda config: has_window(config) and _may_be_unfused(),
    at_risk=_stated_window,
    in_model=lambda model: bool(model.runner.interleaved_sliding_window) and not model.is_fused,
)


def _may_be_unfused() -> bool:
    names = ("VLLM_PROMPT_USE_FUSEDSDPA", "VLLM_PROMPT_USE_FLEX_ATTENTION", "VLLM_PROMPT_ATTN_IMPL")
    return not os.environ.keys().isdisjoint(names)


@UNFUSED.around(MASKS, "_set_attn_bias_for_sliding_window")
def with_context(call: Call, masks: Any, attn_metadata: Any) -> Any:
    """Gives unfused attention the window mask that has columns for the context."""
    if masks.prefill_use_fusedsdpa or attn_metadata is None or attn_metadata.block_list is None:
        return call()
    masks.prefill_use_fusedsdpa = True
    try:
        return call()
    finally:
        masks.prefill_use_fusedsdpa = False


# A sliding window is one token too wide where it reaches into an earlier chunk. Scores would then
# depend on where the scheduler cuts a prompt. This closes the oldest token in each row of the mask
# that has too many, so a mask that is already right stays as it is.
TOO_WIDE = Fault(
    "window_too_wide_across_chunks",
    "with a sliding window, a prompt of several chunks may get wrong numbers",
    {ATTENTION: "window_attn_bias", MASKS: "interleaved_sliding_window"},
    guards_reuse=has_window,
    at_risk=_stated_window,
    in_model=lambda model: (
        model.runner.interleaved_sliding_window and model.config.get_sliding_window()
    ),
    reaches=lambda request, window: request.num_prompt_tokens > window,
)


@TOO_WIDE.around(MASKS, "_set_attn_bias_for_sliding_window")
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


TILE = 2048  # queries


def _window_left_to_the_kernel(model: LoadedModel) -> int:
    windows = [layer.sliding_window for layer in fused_layers(model) if layer.sliding_window]
    if not windows or min(windows) >= model.runner.max_num_batched_tokens:
        return 0
    # If only some layers have a window, the runner builds its mask unless this is set.
    is_sliced = model.setting("PT_HPU_SDPA_QKV_SLICE_MODE_FWD")
    return min(windows) if is_sliced or not model.runner.interleaved_sliding_window else 0


# The fused kernel of Gaudi software 1.24.1 ignores `window_size`. The runner passes that argument
# in place of a mask for a prompt's first chunk. A mask for the whole chunk could take gigabytes, so
# this runs the queries in tiles, each with the keys that it can see.
SIZE_IGNORED = Fault(
    "window_size_ignored",
    "scores past the sliding window are off: the fused attention kernel ignores the window",
    FUSED | {RUNNER: "interleaved_sliding_window max_num_batched_tokens"},
    releases="v0.26.0 and v0.30.0 on Gaudi software 1.24.1, as operators report from cards",
    is_reproduced=False,
    remedy=UNFUSE,
    guards_reuse=has_window,
    at_risk=_stated_window,
    in_model=_window_left_to_the_kernel,
    reaches=lambda request, window: request.num_prompt_tokens > window,
)


@SIZE_IGNORED.mend(KERNEL, "forward")
def mask_the_window(model: LoadedModel) -> bool:
    """Gives the kernel a mask in place of `window_size`."""
    kernels = [
        x.fused_scaled_dot_product_attention for x in fused_layers(model) if x.sliding_window
    ]
    return wrap_each(kernels, "forward", in_masked_tiles)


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
