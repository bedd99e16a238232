"""Reads what a step has to score from the scheduler's output and the runner's inputs."""

from collections.abc import Iterator, Sequence
from contextlib import suppress
from typing import Any

from torch import Tensor

from ....scoring.layout import Chunk
from ...patching.seams import Runner, Step
from ...wire.extra_args import scoring_params_of


def chunks(step: Step, runner: Runner) -> Iterator[Chunk]:
    """The chunks of the requests that are still owed their scores."""
    known, vocab_size = step.scheduled_cached_reqs, runner.model_config.get_vocab_size()
    outputs = dict(zip(known.req_ids, known.num_output_tokens, strict=True))
    for req_id, length in step.num_scheduled_tokens.items():
        request = runner.requests[req_id]
        # Newer runners get a preempted request back as a new one, with its outputs.
        if outputs.get(req_id, len(request.output_token_ids)):
            continue
        if (
            scoring := scoring_params_of(request.sampling_params, vocab_size)
        ) and request.prompt_token_ids:
            yield Chunk(
                req_id, request.prompt_token_ids, scoring, request.num_computed_tokens, length
            )


def list_as_scored(chunks: list[Chunk], runner: Runner) -> None:
    """Keeps the runner's list true: it has each request whose prompt's rows are still needed.

    A model's port may read it, and skip the rows of other prompts. Stock's path would take a
    request off it at its prompt's end, and knows nothing of the array route's requests.
    """
    listed = runner.input_batch.num_prompt_logprobs
    for req_id in list(listed):
        request = runner.requests[req_id]
        if request.num_computed_tokens >= len(request.prompt_token_ids or ()):
            del listed[req_id]
    for chunk in chunks:
        listed.setdefault(chunk.req_id, chunk.scoring.k)


def shared_lines(inputs: Any, runner: Runner) -> list[Tensor]:
    """The token ids of the forwards that have more prompts than lines, and so need a flat output.

    For a listed request, the runner indexes the output by the request's place in the forward.
    """
    with suppress(AttributeError, TypeError, ValueError):  # the pipeline reports another form
        if runner.input_batch.num_prompt_logprobs:
            return [ids for req_ids, ids in prefills(inputs) if len(req_ids) > len(ids)]
    return []


def prefills(inputs: Any) -> Iterator[tuple[Sequence[str], Tensor]]:
    """Request ids and token ids for each prefill forward, from `_prepare_inputs`' result."""
    (real, _data_parallel_dummies), _decodes = inputs
    yield from zip(real.request_ids, real.token_ids, strict=True)
