"""Under async scheduling, a decode that was not in the last step is fed some other token.

The runner fills its device buffer of input ids from the last step's samples alone. A request that
resumes with one token left, or that missed a step, has its token only on the host.
"""

from typing import Any, Protocol, cast

from ..hooks import Original, around
from ..seams import FeedingRunner, OrderingRunner, SampledSlots, SlottedRunner, Step, WorkerModule


class _Runner(FeedingRunner, OrderingRunner, SlottedRunner, Protocol): ...


def patch(module: WorkerModule) -> None:
    around(module.HPUModelRunner, "_prepare_input_ids")(_upload_first)


def _upload_first(prepare: Original, runner: _Runner, step: Step, *args: Any, **kwargs: Any) -> Any:
    sampled = cast(SampledSlots, runner.input_batch).prev_req_id_to_index or {}
    for req_id in getattr(step.scheduled_cached_reqs, "resumed_req_ids", ()):
        sampled.pop(req_id, None)  # the scheduler has discarded that sample
    slots = runner.input_batch.req_id_to_index
    if any(not runner._is_prompt(slots[req_id], step) for req_id in slots.keys() - sampled.keys()):
        runner.input_ids_hpu.copy_(runner.input_ids_cpu)  # the last samples are then put over it
    return prepare(runner, step, *args, **kwargs)
