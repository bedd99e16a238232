"""A prompt reads a block whose last token another request decodes in the same step.

The runner runs decodes after prefills, so that token is not written yet. Such a block now enters
the prefix cache only once the step has been scheduled.
"""

from typing import Any

from ...patching.hooks import Call
from ...patching.seams import (
    KV_MANAGER,
    REQUEST,
    SCHEDULER,
    Request,
    Scheduler,
    Step,
)
from .. import Fault


class _Delayed:
    def __init__(self, scheduler: Scheduler) -> None:
        self.scheduler = scheduler
        self.ends: list[tuple[Request, int]] = []  # how far to cache each request after this step


FAULT = Fault(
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


@FAULT.around(KV_MANAGER, "allocate_slots")
def delay(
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


@FAULT.around(SCHEDULER, "schedule")
def cache_afterwards(call: Call, state: _Delayed) -> Step:
    """Caches those blocks once the step has been scheduled."""
    step = call()
    while state.ends:
        request, end = state.ends.pop()
        if request.request_id in step.num_scheduled_tokens:
            state.scheduler.kv_cache_manager.cache_blocks(request, end)
    return step
