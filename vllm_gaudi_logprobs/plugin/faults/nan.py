"""Two ways in which one request's NaN reaches a later request."""

import math
from collections.abc import Iterable
from typing import Any

from ..patching import compat
from ..patching.fault import PULLS, Fault
from ..patching.hooks import Call
from ..patching.seams import (
    ATTENTION,
    BATCH,
    RUNNER,
    RUNNER_MODULE,
    Runner,
)

# A chunk reads KV slots that are not its own, and masks them. But a mask does not hide a NaN. An
# earlier request may have left one in the spare block that pads a context, or in the rest of the
# context's last block. So this pads with the chunk's own block, and clears that rest.
MASKED_SLOTS = Fault(
    "nan_in_masked_slots",
    "a prompt that gives NaN can make a later prompt of several chunks fail",
    {
        RUNNER: "attn_block_size kv_caches",
        f"{RUNNER_MODULE}:BatchContents": "blocks context_lens token_ids",
        f"{RUNNER_MODULE}:PrefillInputData": "attn_metadata",
        ATTENTION: "window_block_list",
        "vllm_gaudi.attention.ops.hpu_paged_attn:HPUPagedAttentionMetadata": "block_list",
    },
)


@MASKED_SLOTS.around(RUNNER, "_form_prefill_batch")
def read_own_slots(call: Call, runner: Runner, contents: Any) -> Any:
    """Keeps other requests' KV slots out of a chunk's context."""
    context, tokens = sum(contents.context_lens), sum(map(len, contents.token_ids))
    batch, size = call(), runner.attn_block_size
    if not context or (metadata := batch.attn_metadata[0]).block_list is None:
        return batch
    own = contents.blocks[0][: math.ceil(context / size)]  # a chunk with context runs alone
    metadata.block_list = _padded_with_the_first(runner, own, metadata.block_list)
    if metadata.window_block_list is not None and len(batch.token_ids[0]) == 1:
        metadata.window_block_list = _padded_with_the_first(runner, own, metadata.window_block_list)
    if tokens < (room := -context % size):  # or else the chunk fills that block
        _clear(runner, int(own[-1]) * size + context % size, room)
    return batch


@MASKED_SLOTS.around(RUNNER, "initialize_kv_cache")
def warm_up(call: Call, runner: Runner) -> None:
    """Compiles the ops that clear slots, on the block that no request gets."""
    call()
    _clear(runner, 0, 1)


def _padded_with_the_first(runner: Runner, own: list[int], padded: Any) -> Any:
    import torch

    if len(padded) <= len(own):
        return padded
    blocks = [*own, *[own[0]] * (len(padded) - len(own))]
    return torch.tensor(blocks, dtype=padded.dtype).to(runner.device)


def _clear(runner: Runner, first_slot: int, count: int) -> None:
    import torch

    # The index has the same length whatever the count.
    slots = first_slot + torch.arange(runner.attn_block_size).clamp(max=count - 1)
    # An attention layer has keys, values, the keys' scales, and the values' scales by slot and by
    # block. All but the keys may be None.
    layers = (it for it in runner.kv_caches if len(it) == 4)
    parts = [part for *by_slot, scales in layers for part in (*by_slot, scales and scales[0])]
    _write_zeros(runner, [part for part in parts if part is not None], slots)


def _write_zeros(runner: Runner, caches: Iterable[Any], host_slots: Any) -> None:
    """Each cache is [slots, ...]."""
    import torch

    from ...hpu import own_graph

    with torch.inference_mode(), own_graph():
        slots = host_slots.to(runner.device)
        for cache in caches:
            cache.index_copy_(0, slots, cache.new_zeros(len(slots), *cache.shape[1:]))


# Qwen's hybrid models clear a recurrent state by multiplying it by 0, which keeps a NaN. Every
# later request in that slot then gets NaN. This writes zeros there before a prompt starts.
RECURRENT_STATE = Fault(
    "nan_outlives_its_request",
    "on Qwen's hybrid models, a prompt that gives NaN makes later requests fail",
    {
        RUNNER: """kv_caches _compact_gdn_group_ids
            prepare_mamba_state_idxs(req_indices, block_table_offsets, target_bs)""",
        f"{RUNNER_MODULE}:BatchContents": "context_lens req_ids",
        BATCH: "req_id_to_index",
    },
    is_needed=lambda: compat.is_before(0, 33),
    upstream=f"{PULLS}1895",
)


@RECURRENT_STATE.around(RUNNER, "_form_prefill_batch")
def clear_the_slot(call: Call, runner: Runner, contents: Any) -> Any:
    """Clears the recurrent states of a prompt that starts in this forward."""
    if groups := sorted(runner._compact_gdn_group_ids):
        # A recurrent layer has two states, each [slots, ...]. Several layers may share them.
        states = {id(state): state for it in runner.kv_caches if len(it) == 2 for state in it}
        for req_id, context in zip(contents.req_ids, contents.context_lens, strict=False):
            if not context:
                row = runner.input_batch.req_id_to_index[req_id]
                slots = runner.prepare_mamba_state_idxs([row], [0], 1)[groups, 0]
                _write_zeros(runner, states.values(), slots.long())
    return call()
