"""A request reads a shared prefix before another request of the same step has written it.

vLLM lets a request hit blocks that are only scheduled. The runner runs prefills one after another,
in an order that it shuffles. This moves a reader behind its writer, and nothing else.
"""

from ...patching import compat
from ...patching.hooks import Call
from ...patching.seams import BATCH, BATCH_MODULE, RUNNER, Runner, Step
from .. import PULLS, Fault
from . import options_on_the_wrong_row

FAULT = Fault(
    "prefix_read_before_its_prefill",
    "requests that share a prefix and arrive together may sample from wrong numbers",
    {
        RUNNER: "_is_prompt(req_idx, scheduler_output)",
        BATCH: "req_id_to_index swap_states(i1, i2)",
        f"{BATCH_MODULE}:CachedRequestState": "block_ids",
        "vllm.v1.core.sched.output:SchedulerOutput": "scheduled_new_reqs",
        "vllm.v1.core.sched.output:NewRequestData": "req_id",
        **compat.RESUMED,
    },
    upstream=f"{PULLS}1918",
    needs=(options_on_the_wrong_row.FAULT,),
)


@FAULT.around(RUNNER, "_ensure_decodes_first")
def writers_first(call: Call, runner: Runner, scheduler_output: Step) -> None:
    """Runs a prefix's writer before its readers."""
    call()
    step, slots = scheduler_output, runner.input_batch.req_id_to_index
    admitted = [*(new.req_id for new in step.scheduled_new_reqs), *compat.resumed_ids(step)]
    if not any(runner.requests[req_id].num_computed_tokens for req_id in admitted):
        return  # nobody hit the prefix cache in this step
    # A writer shares its first block with its readers, and starts at an earlier position.
    families: dict[object, list[str]] = {}
    for req_id in sorted(slots, key=slots.get):
        if runner._is_prompt(slots[req_id], step):
            first = tuple(tuple(ids[:1]) for ids in runner.requests[req_id].block_ids)
            families.setdefault(first, []).append(req_id)
    for family in families.values():
        places = [slots[req_id] for req_id in family]
        family.sort(key=lambda req_id: runner.requests[req_id].num_computed_tokens)
        for req_id, place in zip(family, places, strict=True):
            if slots[req_id] != place:
                runner.input_batch.swap_states(slots[req_id], place)
