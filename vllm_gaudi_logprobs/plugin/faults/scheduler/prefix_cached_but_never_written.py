"""With priority scheduling, the prefix cache can hold blocks that were never computed.

vLLM caches a block when it schedules it, but may then preempt that request within the same step.
"""

from typing import Any

from ...patching.hooks import Call
from ...patching.seams import KV_MANAGER, SCHEDULER, Request, Scheduler
from .. import Fault

FAULT = Fault(
    "prefix_cached_but_never_written",
    "with priority scheduling, a preempted request may sample from wrong numbers",
    {SCHEDULER: "block_size", KV_MANAGER: "enable_caching"},
)


@FAULT.around(SCHEDULER, "_preempt_request")
def evict_unwritten(call: Call, scheduler: Scheduler, request: Request) -> Any:
    """Evicts a preempted request's blocks that no step has written."""
    manager = scheduler.kv_cache_manager
    if manager.enable_caching:
        written = request.num_computed_tokens // scheduler.block_size
        for block_ids in manager.get_block_ids(request.request_id):
            manager.evict_blocks(set(block_ids[written:]))
    return call()
