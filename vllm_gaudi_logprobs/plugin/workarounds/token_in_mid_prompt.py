"""Under sync scheduling, two faults hit a prompt of several chunks.

Beside structured output, a chunk in mid-prompt returns a token, which ends or corrupts the request.
With speculative decoding or LoRA, a chunk that samples nothing raises, which stops the engine.
The async path samples every chunk and throws the early tokens away; this does the same.
"""

from typing import Any, Protocol

from ..hooks import Original, around
from ..seams import RunnerOutput, SamplingRunner, SlottedRunner, WorkerModule


class _Runner(SamplingRunner, SlottedRunner, Protocol): ...


def patch(module: WorkerModule) -> None:
    around(module.HPUModelRunner, "sample_tokens")(_sample)


def _sample(sample: Original, runner: _Runner, grammar_output: Any) -> Any:
    if runner.use_async_scheduling or runner.scheduler_output is None:
        return sample(runner, grammar_output)
    batch, scheduled = runner.input_batch, runner.scheduler_output.num_scheduled_tokens
    unfinished = [
        req_id
        for req_id, slot in batch.req_id_to_index.items()
        if batch.num_computed_tokens_cpu[slot] + scheduled[req_id] < batch.num_prompt_tokens[slot]
    ]
    would_raise = bool(unfinished and (runner.speculative_config or runner.lora_config))
    # While it prepares inputs, the runner takes this to mean "sample every chunk".
    runner.use_structured_output = grammar_output is not None or would_raise
    output: RunnerOutput = sample(runner, grammar_output)
    for req_id in unfinished:
        slot = batch.req_id_to_index[req_id]
        if early := len(output.sampled_token_ids[slot]):
            output.sampled_token_ids[slot] = []
            del runner.requests[req_id].output_token_ids[-early:]
            batch.num_tokens_no_spec[slot] -= early
            batch.num_tokens[slot] -= early
    return output
