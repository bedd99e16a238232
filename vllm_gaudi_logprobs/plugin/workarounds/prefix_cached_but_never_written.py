"""With priority scheduling, the prefix cache can hold blocks that were never computed.

vLLM caches a block when it schedules it, but may then preempt that request within the same step.
"""

from typing import Any

from ..hooks import Original, around
from ..seams import Request, Scheduler


def patch(module: Any) -> None:
    around(module.Scheduler, "_preempt_request")(_evict_unwritten)


def _evict_unwritten(
    preempt: Original, scheduler: Scheduler, request: Request, *args: Any, **kwargs: Any
) -> Any:
    manager = scheduler.kv_cache_manager
    if manager.enable_caching:
        written = request.num_computed_tokens // scheduler.block_size
        for block_ids in manager.get_block_ids(request.request_id):
            manager.evict_blocks(set(block_ids[written:]))
    return preempt(scheduler, request, *args, **kwargs)
