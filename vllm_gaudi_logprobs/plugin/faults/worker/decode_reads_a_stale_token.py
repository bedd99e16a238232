"""The runner fills its device buffer of input ids from the last step's samples alone.

A request that resumes with one token left, or that missed a step, has its token only on the host.
"""

from typing import Any

from ...patching import compat
from ...patching.hooks import Call
from ...patching.seams import BATCH, RUNNER, Runner, Step
from .. import Fault

FAULT = Fault(
    "decode_reads_a_stale_token",
    "under async scheduling, a preempted request may sample wrong tokens",
    {
        RUNNER: "input_ids_cpu input_ids_hpu _is_prompt(req_idx, scheduler_output)",
        BATCH: "prev_req_id_to_index req_id_to_index",
        **compat.RESUMED,
    },
)


@FAULT.around(RUNNER, "_prepare_input_ids")
def upload_first(call: Call, runner: Runner, scheduler_output: Step) -> Any:
    """Uploads the input ids if a decode's token is only on the host."""
    batch = runner.input_batch
    sampled, slots = batch.prev_req_id_to_index or {}, batch.req_id_to_index
    for req_id in compat.resumed_ids(scheduler_output):
        sampled.pop(req_id, None)  # the scheduler has discarded that sample
    unfed = (slots[req_id] for req_id in slots.keys() - sampled.keys())
    if not all(runner._is_prompt(slot, scheduler_output) for slot in unfed):
        runner.input_ids_hpu.copy_(runner.input_ids_cpu)  # the last samples then go over it
    return call()
