"""A preempted request that resumes from cached blocks samples several tokens in one step.

The runner samples at every position from a prompt's end on. It counts earlier outputs as part of
the prompt only if the request comes back with nothing computed. This counts them in every case.
"""

from typing import Any

from ...patching.hooks import Call
from ...patching.seams import BATCH, RUNNER, Runner
from .. import PULLS, Fault

FAULT = Fault(
    "extra_tokens_after_preemption",
    "a preempted request may sample wrong tokens, or stop the engine",
    {BATCH: "num_prompt_tokens req_id_to_index"},
    upstream=f"{PULLS}1848",
)


@FAULT.around(RUNNER, "_update_states")
def count_outputs(call: Call, runner: Runner) -> Any:
    """Counts a resumed request's outputs as part of its prompt."""
    result, batch = call(), runner.input_batch
    for req_id, slot in batch.req_id_to_index.items():
        request = runner.requests[req_id]
        known = len(request.prompt_token_ids) + len(request.output_token_ids)
        if request.output_token_ids and request.num_computed_tokens < known - 1:  # no decode
            batch.num_prompt_tokens[slot] = known
    return result
