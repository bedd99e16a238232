"""Gets a scored prompt past two faults in how vllm-gaudi samples under sync scheduling.

Both hit any prompt of several chunks. Beside structured output, a chunk in mid-prompt returns a
token, which ends or corrupts the request. With speculative decoding, a step that samples nothing
raises, which stops the engine. The async path samples every chunk and throws the early tokens
away; this does the same, but only in steps that hold an unfinished scored prompt.
"""

from collections.abc import Callable
from typing import Any


def sample(runner: Any, sample_tokens: Callable[[Any], Any], grammar: Any) -> Any:
    batch, scheduled = runner.input_batch, runner.scheduler_output.num_scheduled_tokens
    unfinished = [
        req_id
        for req_id, index in batch.req_id_to_index.items()
        if batch.num_computed_tokens_cpu[index] + scheduled[req_id] < batch.num_prompt_tokens[index]
    ]
    would_raise = bool(runner.speculative_config) and len(unfinished) == len(scheduled)
    # While it prepares inputs, the runner takes this to mean "sample every chunk".
    runner.use_structured_output = grammar is not None or would_raise
    output = sample_tokens(grammar)
    for req_id in unfinished:
        index = batch.req_id_to_index[req_id]
        if early := len(output.sampled_token_ids[index]):
            output.sampled_token_ids[index] = []
            del runner.requests[req_id].output_token_ids[-early:]
            batch.num_tokens_no_spec[index] -= early
            batch.num_tokens[index] -= early
    return output
