"""Under sync scheduling, two faults hit a prompt of several chunks.

Beside structured output, a chunk in mid-prompt returns a token, which ends or corrupts the request.
With speculative decoding or LoRA, a chunk that samples nothing raises, which stops the engine.
The async path samples every chunk and throws the early tokens away; this does the same.
"""

from typing import Any

from ...patching.hooks import Call, shadowed
from ...patching.seams import BATCH, BATCH_MODULE, RUNNER, Runner
from .. import Fault

FAULT = Fault(
    "token_in_mid_prompt",
    "with drafts, LoRA or structured output, a long prompt may stop the engine",
    {
        RUNNER: "scheduler_output speculative_config use_async_scheduling use_structured_output",
        BATCH: """num_computed_tokens_cpu num_prompt_tokens num_tokens num_tokens_no_spec
            req_id_to_index make_selective_sampling_metadata(req_id_output_token_ids)""",
        f"{BATCH_MODULE}:SamplingMetadata": "generators",
        "vllm.v1.outputs:ModelRunnerOutput": "sampled_token_ids",
    },
)


@FAULT.around(RUNNER, "sample_tokens")
def sample_every_chunk(call: Call, runner: Runner, grammar_output: Any) -> Any:
    """Under sync scheduling, throws away the token of a chunk in mid-prompt."""
    if runner.use_async_scheduling or runner.scheduler_output is None:
        return call()
    batch, scheduled = runner.input_batch, runner.scheduler_output.num_scheduled_tokens
    unfinished = {
        req_id
        for req_id, slot in batch.req_id_to_index.items()
        if batch.num_computed_tokens_cpu[slot] + scheduled[req_id] < batch.num_prompt_tokens[slot]
    }
    if not unfinished:
        return call()
    # While it prepares inputs, the runner takes this to mean "sample every chunk".
    would_raise = bool(runner.speculative_config or runner.lora_config)
    runner.use_structured_output = grammar_output is not None or would_raise
    select = batch.make_selective_sampling_metadata

    def keep_seeds(req_id_output_token_ids: Any, *args: Any, **kwargs: Any) -> Any:
        """A token that is thrown away must not use up a seeded draw."""
        metadata = select(req_id_output_token_ids, *args, **kwargs)
        for row, (req_id, _) in enumerate(req_id_output_token_ids):
            if req_id in unfinished:
                metadata.generators.pop(row, None)
        return metadata

    with shadowed(batch, "make_selective_sampling_metadata", keep_seeds):
        output = call()
    for req_id in unfinished:
        slot = batch.req_id_to_index[req_id]
        if early := len(output.sampled_token_ids[slot]):
            output.sampled_token_ids[slot] = []
            del runner.requests[req_id].output_token_ids[-early:]
            batch.num_tokens_no_spec[slot] -= early
            batch.num_tokens[slot] -= early
    return output
