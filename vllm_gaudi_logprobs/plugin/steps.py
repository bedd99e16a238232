"""Reads what a step has to score from the scheduler's output and the runner's inputs."""

from collections.abc import Iterator, Mapping, Sequence
from typing import Any

from torch import Tensor

from ..layout import Chunk


def wants_prompt_logprobs(params: Any) -> bool:
    return getattr(params, "prompt_logprobs", None) is not None


def skipped_positions(params: Any) -> int:
    return getattr(params, "prompt_logprob_start", None) or 0  # vLLM 0.35 has it


def ended(step: Any) -> list[str]:
    """Ids whose buffers are dead. A request that merely left the batch keeps its buffer."""
    return [*step.finished_req_ids, *(new.req_id for new in step.scheduled_new_reqs)]


def chunks(step: Any, requests: Mapping[str, Any]) -> Iterator[Chunk]:
    """The chunks of the requests that are still owed their prompt logprobs."""
    cached = step.scheduled_cached_reqs
    outputs = dict(zip(cached.req_ids, cached.num_output_tokens, strict=True))
    for req_id, length in step.num_scheduled_tokens.items():
        request = requests[req_id]
        # Newer runners get a preempted request back as a new one, with its outputs.
        if outputs.get(req_id, len(request.output_token_ids)):
            continue
        params, prompt = request.sampling_params, request.prompt_token_ids
        if wants_prompt_logprobs(params) and prompt is not None:
            start, skip = request.num_computed_tokens, skipped_positions(params)
            yield Chunk(req_id, prompt, params.prompt_logprobs, start, length, skip)


def prefills(inputs: Any) -> Iterator[tuple[Sequence[str], Tensor]]:
    """Request ids and token ids for each prefill forward, from `_prepare_inputs`' result."""
    (real, _data_parallel_dummies), _decodes = inputs
    yield from zip(real.request_ids, real.token_ids, strict=True)
