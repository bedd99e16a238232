"""Qwen's hybrid models clear a recurrent state by multiplying it by 0, which keeps a NaN.

Every later request in that slot then gets NaN. This writes zeros there before a prompt starts.
"""

from typing import Any

from ...patching import compat
from ...patching.hooks import Call
from ...patching.seams import BATCH, RUNNER, RUNNER_MODULE, Runner
from .. import PULLS, Fault

FAULT = Fault(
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


@FAULT.around(RUNNER, "_form_prefill_batch")
def clear_the_slot(call: Call, runner: Runner, contents: Any) -> Any:
    """Clears the recurrent states of a prompt that starts in this forward."""
    if groups := sorted(runner._compact_gdn_group_ids):
        # A recurrent layer has two states, each [slots, ...]. Several layers may share them.
        states = {id(state): state for it in runner.kv_caches if len(it) == 2 for state in it}
        for req_id, context in zip(contents.req_ids, contents.context_lens, strict=False):
            if not context:
                row = runner.input_batch.req_id_to_index[req_id]
                slots = runner.prepare_mamba_state_idxs([row], [0], 1)[groups, 0]
                slots = slots.long().to(runner.device)
                for state in states.values():
                    state.index_copy_(0, slots, state.new_zeros(len(groups), *state.shape[1:]))
    return call()
