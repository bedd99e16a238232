"""Faults that hit a request when it resumes after a preemption or a cache reset."""

from typing import Any

from ..patching import compat
from ..patching.fault import PULLS, Fault
from ..patching.hooks import Call
from ..patching.seams import (
    BATCH,
    RUNNER,
    SCHEDULER,
    Request,
    Runner,
    Scheduler,
    Step,
)

# Under async scheduling, a cache reset that meets a token in flight stops the engine. vllm-gaudi's
# scheduler reads a flag that vLLM has dropped, and bypasses the counter of tokens to discard that
# replaced it. vLLM 0.28 has neither, and needs nothing of this.
TOKEN_IN_FLIGHT = Fault(
    "reset_with_a_token_in_flight",
    "a cache reset, a pause or a sleep may stop an engine that has running requests",
    is_needed=lambda: compat.is_before(0, 28),
    releases="v0.24.0 and v0.26.0",
    upstream=f"{PULLS}1794",
)


@TOKEN_IN_FLIGHT.around(SCHEDULER, "_update_request_with_output")
def discard_a_late_token(call: Call, scheduler: Scheduler, request: Request) -> Any:
    """Drops a token that was in flight at a cache reset, as vLLM's own scheduler does."""
    fields = request.__dict__
    if fields.get("async_tokens_to_discard", 0) > 0:
        fields["async_tokens_to_discard"] -= 1
        return [], False
    fields.setdefault("discard_latest_async_tokens", False)
    return call()


# The runner fills its device buffer of input ids from the last step's samples alone. A request that
# resumes with one token left, or that missed a step, has its token only on the host.
STALE_TOKEN = Fault(
    "decode_reads_a_stale_token",
    "under async scheduling, a preempted request may sample wrong tokens",
    {
        RUNNER: "input_ids_cpu input_ids_hpu _is_prompt(req_idx, scheduler_output)",
        BATCH: "prev_req_id_to_index req_id_to_index",
        **compat.RESUMED,
    },
)


@STALE_TOKEN.around(RUNNER, "_prepare_input_ids")
def upload_input_ids(call: Call, runner: Runner, scheduler_output: Step) -> Any:
    """Uploads the input ids if a decode's token is only on the host."""
    batch = runner.input_batch
    sampled, slots = batch.prev_req_id_to_index or {}, batch.req_id_to_index
    for req_id in compat.resumed_ids(scheduler_output):
        sampled.pop(req_id, None)  # the scheduler has discarded that sample
    unfed = (slots[req_id] for req_id in slots.keys() - sampled.keys())
    if not all(runner._is_prompt(slot, scheduler_output) for slot in unfed):
        runner.input_ids_hpu.copy_(runner.input_ids_cpu)  # the last samples then go over it
    return call()


# A preempted request that resumes from cached blocks samples several tokens in one step. The runner
# samples at every position from a prompt's end on. It counts earlier outputs as part of the prompt
# only if the request comes back with nothing computed. This counts them in every case.
EXTRA_TOKENS = Fault(
    "extra_tokens_after_preemption",
    "a preempted request may sample wrong tokens, or stop the engine",
    {BATCH: "num_prompt_tokens req_id_to_index"},
    upstream=f"{PULLS}1848",
)


@EXTRA_TOKENS.around(RUNNER, "_update_states")
def count_outputs(call: Call, runner: Runner) -> Any:
    """Counts a resumed request's outputs as part of its prompt."""
    result, batch = call(), runner.input_batch
    for req_id, slot in batch.req_id_to_index.items():
        request = runner.requests[req_id]
        known = len(request.prompt_token_ids) + len(request.output_token_ids)
        if request.output_token_ids and request.num_computed_tokens < known - 1:  # no decode
            batch.num_prompt_tokens[slot] = known
    return result


# A request that is preempted and resumed between two steps keeps its old KV blocks. A cache reset,
# a pause or a sleep does that. The runner never sees the request leave the batch, so it appends the
# new blocks to the old table. Taking the request out makes the runner add it afresh.
STALE_BLOCKS = Fault(
    "stale_blocks_after_a_reset",
    "a request that runs through a cache reset, a pause or a sleep may get wrong numbers",
    {BATCH: "remove_request(req_id) condense(empty_req_indices)", **compat.RESUMED},
    guards_reuse=lambda config: True,
    at_risk=lambda model: True,
    reaches=lambda request, found: request.num_preemptions > 0,
)


@STALE_BLOCKS.around(RUNNER, "_update_states")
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
