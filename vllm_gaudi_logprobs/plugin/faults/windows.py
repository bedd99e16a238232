"""Faults of local attention: sliding windows, and Llama 4's attention in chunks.

A mask is [batch, 1, tokens, padded context and then tokens], with 0 where a query sees a key.
"""

import math
import os
from functools import partial
from typing import Any

from ..patching.fault import PULLS, Fault, LoadedModel, NoSuchLayer
from ..patching.hooks import Call
from ..patching.seams import ATTENTION, MASKS, RUNNER, RUNNER_MODULE, ModelConfig
from . import attention_check as check
from .attention_check import LAYER
from .attention_inputs import OLDEST, Inputs, Kind, Shape
from .fused_kernel import FUSED, KERNEL, UNFUSE


def has_window(config: ModelConfig) -> bool:
    return bool(config.get_sliding_window())


def _stated_window(model: LoadedModel) -> Any:
    """Some configs state a window that none of their layers uses."""
    is_used = any("slid" in it for it in model.stated("layer_types") or ["sliding_attention"])
    return is_used and model.stated("sliding_window")


def _stated_reach(model: LoadedModel) -> Any:
    has_chunks = "chunked_attention" in (model.stated("layer_types") or ())
    return _stated_window(model) or (has_chunks and model.stated("attention_chunk_size"))


def _local_layers(model: LoadedModel) -> list[Any]:
    """Those with a window or with chunks. If the config states a window, some layer has one."""
    if not (has_window(model.config) or _stated_reach(model)):
        return []
    layers = model.of_class("HPUAttentionImpl")
    if _stated_window(model) and not any(layer.sliding_window for layer in layers):
        raise NoSuchLayer("no attention layer has the config's sliding window")
    return [layer for layer in layers if check.kind_of(model, layer).reach]


def _windowed_layers(model: LoadedModel) -> list[Any]:
    layers = _local_layers(model) if has_window(model.config) else []
    return [layer for layer in layers if layer.sliding_window]


def _least_reach(model: LoadedModel, layers: list[Any]) -> int:
    return min((check.kind_of(model, layer).reach for layer in layers), default=0)


def _edges(kind: Kind, shape: Shape) -> list[int]:
    """One needle leaves the window within the chunk, and another comes into view after that."""
    return [shape.tokens - 24 - kind.reach, shape.tokens - 12]


def _sliced_reach(model: LoadedModel) -> int:
    is_sliced = _stated_reach(model) and model.is_fused and model.setting("enable_fsdpa_slicing")
    reach = _least_reach(model, _local_layers(model)) if is_sliced else 0
    return reach if reach < model.config.max_model_len else 0


# vllm-gaudi can slice attention itself. It then passes no mask for the older slices of a context,
# which suits full attention alone. So local layers run in tiles of queries instead.
SLICED = Fault(
    "slicing_drops_the_window",
    "with VLLM_BUCKETING_STRATEGY=pad, scores past the sliding window or attention chunk are off",
    FUSED,
    remedy="Set VLLM_HPU_FSDPA_SLICE_ENABLED=false.",
    guards_reuse=lambda config: (
        has_window(config) and os.environ.get("VLLM_BUCKETING_STRATEGY") == "pad"
    ),
    at_risk=_stated_reach,
    in_model=_sliced_reach,
    reaches=lambda request, reach: request.num_prompt_tokens > reach,
)


@SLICED.mend(KERNEL, "forward")
def keep_the_mask(model: LoadedModel) -> Any:
    """Keeps local attention away from vllm-gaudi's slicing."""
    from .kernel_calls import hooked, unsliced

    hook = partial(unsliced, _sliced_reach(model))
    inputs = Inputs(lambda kind, shape: [OLDEST], suits=lambda shape: shape.context > 0)
    return check.adopt(model, SLICED, _local_layers(model), inputs, lambda it: hooked(it, hook))


def _window_left_to_the_kernel(model: LoadedModel) -> int:
    layers = _windowed_layers(model) if model.is_fused else []
    # If only some layers have a window, the runner builds its mask unless this is set.
    is_sliced = layers and model.setting("PT_HPU_SDPA_QKV_SLICE_MODE_FWD")
    if not layers or (model.runner.interleaved_sliding_window and not is_sliced):
        return 0
    from ...hpu import MASK_BYTES

    window, tokens = _least_reach(model, layers), model.runner.max_num_batched_tokens
    raises = any(map(check.is_quantized, layers))  # an FP8 kernel does not take the argument
    is_huge = tokens * model.config.max_model_len * model.config.dtype.itemsize >= MASK_BYTES
    return window if window < tokens or raises or is_huge else 0


# For a prompt's first chunk, the runner passes the fused kernel `window_size` in place of a mask.
# Operators report that the kernel ignores it, and by Intel's manual it is one token too wide. A
# mask for the whole chunk could take gigabytes, so each tile of queries gets the keys that it sees.
SIZE_IGNORED = Fault(
    "window_size_ignored",
    "scores past the sliding window are off: the fused attention kernel ignores the window",
    FUSED | {RUNNER: f"{FUSED[RUNNER]} interleaved_sliding_window"},
    releases="v0.26.0 and v0.30.0 on Gaudi software 1.24.1, as operators report from cards",
    is_reproduced=False,
    remedy=UNFUSE,
    guards_reuse=has_window,
    at_risk=_stated_window,
    in_model=_window_left_to_the_kernel,
    reaches=lambda request, window: request.num_prompt_tokens > window,
)


@SIZE_IGNORED.mend(KERNEL, "forward")
def mask_the_window(model: LoadedModel) -> Any:
    """Gives the kernel a mask in place of `window_size`."""
    from .kernel_calls import hooked, window_as_mask

    inputs, layers = Inputs(_edges, suits=lambda shape: not shape.context), _windowed_layers(model)
    return check.adopt(model, SIZE_IGNORED, layers, inputs, lambda it: hooked(it, window_as_mask))


def _positions(mask: Any) -> tuple[Any, Any]:
    """The queries' positions [batch, 1, tokens, 1] and the keys' [batch, 1, 1, keys].

    They count from the first column. The context ends at the last key that the first query sees.
    """
    import torch

    tokens, keys = mask.shape[-2:]
    columns, context = torch.arange(keys, dtype=torch.int32, device=mask.device), keys - tokens
    is_seen = (mask[:, :, :1] == 0) & (columns < context)
    length = (is_seen * (columns + 1)).amax(-1, keepdim=True)
    return length + columns[:tokens, None], columns + (columns >= context) * (length - context)


def _local_mask(causal: Any, first_seen: Call) -> Any:
    """A copy of the causal mask, closed before the position that each query sees first."""
    import torch

    queries, keys = _positions(causal)
    mask = causal.masked_fill(keys < first_seen(queries), -math.inf)
    # A padding token must still see itself: an empty row gives NaN, which would spread.
    columns = torch.arange(mask.shape[-1], dtype=torch.int32, device=mask.device)
    return mask.masked_fill_(columns == columns[-mask.shape[-2] :, None], 0)


def _changed(metadata: Any, **changes: Any) -> Any:
    from vllm_gaudi.v1.worker.hpu_model_runner import custom_tuple_replace

    return custom_tuple_replace(metadata, "TrimmedAttentionMetadata", **changes)


def _with_a_window_mask(metadata: Any, window: int) -> Any:
    mask = metadata.attn_bias
    if mask.shape[-1] > window:
        mask = _local_mask(mask, lambda query: query - window + 1)
    # Gemma 4's shorter list of blocks would not fit a mask that has the whole context.
    return _changed(metadata, window_attn_bias=mask, window_block_list=None)


_MASK_SEAMS = {
    RUNNER_MODULE: "custom_tuple_replace(obj, typename)",
    f"{RUNNER_MODULE}:HpuModelAdapter": "metadata_processor",
    RUNNER: "interleaved_sliding_window model",
    ATTENTION: "attn_bias window_attn_bias window_block_list",
    LAYER: "sliding_window",
}


def _confirm_by_the_check(fault: Fault) -> None:
    """A hook on the runner's masks may match nothing, or raise, in a release or on a card."""

    @fault.assign(MASKS, "gaudi_logprobs_narrows")
    def switch_on(owner: type) -> bool:
        """Adds the switch with which the start-up check takes the hooks on masks off."""
        return True

    @fault.mend(LAYER, "forward")
    def confirm(model: LoadedModel) -> Any:
        """Checks at start-up that the masks are right, and otherwise leaves them to the runner."""
        is_kernel_right = SIZE_IGNORED.name not in model.unmended
        inputs = Inputs(_edges, suits=lambda shape: shape.context > 0 or is_kernel_right)

        def take_off() -> None:
            model.runner.model.metadata_processor.gaudi_logprobs_narrows = False

        return check.keep_or_take_off(model, fault, _local_layers(model), inputs, take_off)


# If every layer has a sliding window, the runner builds no mask for it. The layers then drop the
# causal mask too, and leave both to the kernel, which is not told where a chunk's context ends.
# A first chunk on the fused kernel has no mask to narrow; `window_size_ignored` serves that chunk.
EVERY_LAYER = Fault(
    "window_on_every_layer",
    "with a sliding window on every layer, a prompt of several chunks gets wrong numbers",
    _MASK_SEAMS | {MASKS: "sliding_window"},
    upstream=f"{PULLS}1850",
    guards_reuse=has_window,
    # It reaches every prompt, since a crowded step may cut even a short one.
    at_risk=_stated_window,
    in_model=lambda model: (
        bool(_windowed_layers(model)) and not model.runner.interleaved_sliding_window
    ),
)
_confirm_by_the_check(EVERY_LAYER)


@EVERY_LAYER.around(MASKS, "process_metadata")
def with_window(call: Call, masks: Any) -> Any:
    """Builds the window's mask if there is a causal mask alone."""
    result, window = call(), masks.sliding_window
    if (
        not (window and masks.gaudi_logprobs_narrows and result.is_prompt)
        or result.attn_bias is None
    ):
        return result
    return _with_a_window_mask(result, window) if result.window_attn_bias is None else result


def _may_be_unfused() -> bool:
    names = ("VLLM_PROMPT_USE_FUSEDSDPA", "VLLM_PROMPT_USE_FLEX_ATTENTION", "VLLM_PROMPT_ATTN_IMPL")
    return not os.environ.keys().isdisjoint(names)


def _lacks_context(metadata: Any, mask: Any) -> bool:
    causal = metadata.attn_bias if metadata.is_prompt and mask is not None else None
    return causal is not None and mask.shape[-1] == mask.shape[-2] < causal.shape[-1]


# Without the fused attention kernel, a local mask has no columns for earlier chunks. These hooks
# act only where the engine would stop, so they stay on even if the check fails.
UNFUSED = Fault(
    "window_stops_unfused_attention",
    "with local attention and VLLM_PROMPT_USE_FUSEDSDPA=0, a long prompt stops the engine",
    _MASK_SEAMS | {ATTENTION: f"{_MASK_SEAMS[ATTENTION]} chunked_attn_bias"},
    guards_reuse=lambda config: has_window(config) and _may_be_unfused(),
    at_risk=_stated_reach,
    in_model=lambda model: (
        not model.is_fused
        and bool(_local_layers(model))
        and bool(model.runner.interleaved_sliding_window or not _windowed_layers(model))
    ),
)
_confirm_by_the_check(UNFUSED)


@UNFUSED.around(MASKS, "_set_attn_bias_for_sliding_window")
def window_with_context(
    call: Call, masks: Any, attn_metadata: Any, batch_size: int, seq_len: int, window_size: int
) -> Any:
    """Gives a window's mask columns for the context."""
    if (result := call()) is None or not _lacks_context(result, result.window_attn_bias):
        return result
    return _with_a_window_mask(result, window_size)


@UNFUSED.around(MASKS, "_set_attn_bias_for_chunked_attention")
def chunks_with_context(
    call: Call, masks: Any, attn_metadata: Any, batch_size: int, seq_len: int, chunk_size: int
) -> Any:
    """Gives the mask of attention in chunks columns for the context."""
    if (result := call()) is None or not _lacks_context(result, result.chunked_attn_bias):
        return result
    mask = _local_mask(result.attn_bias, lambda query: query - query % chunk_size)
    return _changed(result, chunked_attn_bias=mask)


# A sliding window is one token too wide where it reaches into an earlier chunk. Scores would then
# depend on where the scheduler cuts a prompt.
TOO_WIDE = Fault(
    "window_too_wide_across_chunks",
    "with a sliding window, a prompt of several chunks may get wrong numbers",
    _MASK_SEAMS,
    guards_reuse=has_window,
    at_risk=_stated_window,
    in_model=lambda model: (
        bool(_windowed_layers(model) and model.runner.interleaved_sliding_window)
        and model.is_fused
        and model.config.get_sliding_window()
    ),
    reaches=lambda request, window: request.num_prompt_tokens > window,
)
_confirm_by_the_check(TOO_WIDE)


@TOO_WIDE.around(MASKS, "_set_attn_bias_for_sliding_window")
def narrow(
    call: Call, masks: Any, attn_metadata: Any, batch_size: int, seq_len: int, window_size: int
) -> Any:
    """Closes the keys beyond the window. A mask that is right already stays as it is."""
    result = call()
    mask = result.window_attn_bias if result is not None and result.is_prompt else None
    if mask is not None and mask.shape[-1] > seq_len and masks.gaudi_logprobs_narrows:
        queries, keys = _positions(mask)
        mask.masked_fill_(keys <= queries - window_size, -math.inf)
    return result
