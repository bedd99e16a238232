"""A prompt reads a block whose last token another request decodes in the same step.

The runner runs decodes after prefills, so that token is not written yet. Such a block now enters
the prefix cache only once the step has been scheduled.
"""

from typing import Any

from ..hooks import Original, after_init, around
from ..seams import Request, Scheduler, Step


def patch(module: Any) -> None:
    @after_init(module.Scheduler)
    def start(scheduler: Any) -> None:
        scheduler._blocks_to_cache = []

        @around(scheduler.kv_cache_manager, "allocate_slots")
        def allocate(
            allocate: Original, request: Request, count: int, *args: Any, **kw: Any
        ) -> Any:
            hit = args[0] if args else kw.get("num_new_computed_tokens", 0)
            start, size = request.num_computed_tokens + hit, scheduler.block_size
            end = min(start + count, request.num_tokens)
            if start >= request.num_prompt_tokens and start // size < end // size:
                kw["delay_cache_blocks"] = True
                scheduler._blocks_to_cache.append((request, end))
            return allocate(request, count, *args, **kw)

    @around(module.Scheduler, "schedule")
    def schedule(schedule: Original, scheduler: Scheduler, *args: Any, **kwargs: Any) -> Step:
        step: Step = schedule(scheduler, *args, **kwargs)
        while delayed := vars(scheduler)["_blocks_to_cache"]:
            request, end = delayed.pop()
            if request.request_id in step.num_scheduled_tokens:
                scheduler.kv_cache_manager.cache_blocks(request, end)
        return step
