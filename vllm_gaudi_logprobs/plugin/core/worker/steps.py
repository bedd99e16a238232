"""Reads what a step has to score from the scheduler's output and the runner's inputs."""

from collections.abc import Iterator, Sequence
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


def prefills(inputs: Any) -> Iterator[tuple[Sequence[str], Tensor]]:
    """Request ids and token ids for each prefill forward, from `_prepare_inputs`' result."""
    (real, _data_parallel_dummies), _decodes = inputs
    yield from zip(real.request_ids, real.token_ids, strict=True)
