"""A request that is preempted and resumed between two steps keeps its old KV blocks.

A cache reset, a pause or a sleep does that. The runner never sees the request leave the batch, so
it appends the new blocks to the old table. Taking the request out makes the runner add it afresh.
"""

from typing import Any

from ...patching import compat
from ...patching.hooks import Call
from ...patching.seams import BATCH, RUNNER, Runner, Step
from .. import Fault

FAULT = Fault(
    "stale_blocks_after_a_reset",
    "a request that runs through a cache reset, a pause or a sleep may get wrong numbers",
    {BATCH: "remove_request(req_id) condense(empty_req_indices)", **compat.RESUMED},
    guards_reuse=lambda model: True,
)


@FAULT.around(RUNNER, "_update_states")
def remove_resumed(call: Call, runner: Runner, scheduler_output: Step) -> Any:
    """Takes a resumed request out of the batch, so that it gets a new block table."""
    resumed, slots = compat.resumed_ids(scheduler_output), []
    known = scheduler_output.scheduled_cached_reqs
    for req_id, count in zip(known.req_ids, known.num_output_tokens, strict=True):
        if req_id in resumed:
            # Later runners hold a -1 for each token in flight, which a reset has discarded.
            del runner.requests[req_id].output_token_ids[count:]
            slots.append(runner.input_batch.remove_request(req_id))
    if emptied := [slot for slot in slots if slot is not None]:
        runner.input_batch.condense(sorted(emptied, reverse=True))
    return call()
