"""A request that is preempted and resumed between two steps keeps its old KV blocks.

A cache reset, a pause or a sleep does that. The runner never sees the request leave the batch, so
it appends the new blocks to the old table. Taking the request out makes the runner add it afresh.
"""

from typing import Any, cast

from ..hooks import Original, around
from ..seams import RemovableSlots, SlottedRunner, Step, WorkerModule


def patch(module: WorkerModule) -> None:
    around(module.HPUModelRunner, "_update_states")(_remove_resumed)


def _remove_resumed(
    update: Original, runner: SlottedRunner, step: Step, *args: Any, **kwargs: Any
) -> Any:
    batch = cast(RemovableSlots, runner.input_batch)
    # A vLLM without this field sends a resumed request as a new one.
    resumed = sorted(getattr(step.scheduled_cached_reqs, "resumed_req_ids", ()))
    if slots := [slot for slot in map(batch.remove_request, resumed) if slot is not None]:
        batch.condense(sorted(slots, reverse=True))
    return update(runner, step, *args, **kwargs)
