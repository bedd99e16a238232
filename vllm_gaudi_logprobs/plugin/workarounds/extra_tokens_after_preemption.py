"""A preempted request that resumes from cached blocks samples several tokens in one step.

The runner samples at every position from a prompt's end on. It counts earlier outputs as part of
the prompt only if the request comes back with nothing computed. This counts them in every case.
"""

from typing import Any

from ..hooks import Original, around
from ..seams import SlottedRunner, Step, WorkerModule


def patch(module: WorkerModule) -> None:
    around(module.HPUModelRunner, "_update_states")(_count_outputs)


def _count_outputs(
    update: Original, runner: SlottedRunner, step: Step, *args: Any, **kwargs: Any
) -> Any:
    result, batch = update(runner, step, *args, **kwargs), runner.input_batch
    for req_id, slot in batch.req_id_to_index.items():
        request = runner.requests[req_id]
        known = len(request.prompt_token_ids) + len(request.output_token_ids)
        if request.output_token_ids and request.num_computed_tokens < known - 1:  # no decode yet
            batch.num_prompt_tokens[slot] = known
    return result
