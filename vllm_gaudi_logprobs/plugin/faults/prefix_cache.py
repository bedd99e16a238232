"""Three ways in which a request hits KV blocks that have not been written."""

from typing import Any

from ..patching import compat
from ..patching.fault import PULLS, Fault
from ..patching.hooks import Call
from ..patching.seams import (
    BATCH,
    BATCH_MODULE,
    KV_MANAGER,
    REQUEST,
    RUNNER,
    SCHEDULER,
    Request,
    Runner,
    Scheduler,
    Step,
)
from . import sampling

# With priority scheduling, the prefix cache can hold blocks that were never computed. vLLM caches a
# block when it schedules it, but may then preempt that request within the same step.
NEVER_WRITTEN = Fault(
    "prefix_cached_but_never_written",
    "with priority scheduling, a preempted request may sample from wrong numbers",
    {SCHEDULER: "block_size", KV_MANAGER: "enable_caching"},
)


@NEVER_WRITTEN.around(SCHEDULER, "_preempt_request")
def evict_unwritten(call: Call, scheduler: Scheduler, request: Request) -> Any:
    """Evicts a preempted request's blocks that no step has written."""
    manager = scheduler.kv_cache_manager
    if manager.enable_caching:
        written = request.num_computed_tokens // scheduler.block_size
        for block_ids in manager.get_block_ids(request.request_id):
            manager.evict_blocks(set(block_ids[written:]))
    return call()


class _Delayed:
    def __init__(self, scheduler: Scheduler) -> None:
        self.scheduler = scheduler
        self.ends: list[tuple[Request, int]] = []  # how far to cache each request after this step


# A prompt reads a block whose last token another request decodes in the same step. The runner runs
# decodes after prefills, so that token is not written yet. Such a block now enters the prefix cache
# only once the step has been scheduled.
BEFORE_DECODE = Fault(
    "prefix_read_before_its_decode",
    "a prompt that repeats a running generation may sample from wrong numbers",
    {
        SCHEDULER: "block_size",
        REQUEST: "num_prompt_tokens num_tokens",
        KV_MANAGER: """cache_blocks(request, num_computed_tokens)
            allocate_slots(*, delay_cache_blocks)""",
    },
    for_scheduler=_Delayed,
)


@BEFORE_DECODE.around(KV_MANAGER, "allocate_slots")
def delay_caching(
    call: Call,
    state: _Delayed,
    request: Request,
    num_new_tokens: int,
    num_new_computed_tokens: int = 0,
) -> Any:
    """Keeps a block that this step's decode completes out of the prefix cache."""
    start, size = request.num_computed_tokens + num_new_computed_tokens, state.scheduler.block_size
    end = min(start + num_new_tokens, request.num_tokens)
    if start < request.num_prompt_tokens or start // size == end // size:
        return call()
    state.ends.append((request, end))
    return call(delay_cache_blocks=True)


@BEFORE_DECODE.around(SCHEDULER, "schedule")
def cache_afterwards(call: Call, state: _Delayed) -> Step:
    """Caches those blocks once the step has been scheduled."""
    step = call()
    while state.ends:
        request, end = state.ends.pop()
        if request.request_id in step.num_scheduled_tokens:
            state.scheduler.kv_cache_manager.cache_blocks(request, end)
    return step


# A request reads a shared prefix before another request of the same step has written it. vLLM lets
# a request hit blocks that are only scheduled. The runner runs prefills one after another, in an
# order that it shuffles. This moves a reader behind its writer, and nothing else.
BEFORE_PREFILL = Fault(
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
    needs=(sampling.WRONG_ROW,),
)


@BEFORE_PREFILL.around(RUNNER, "_ensure_decodes_first")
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
