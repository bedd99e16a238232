"""Puts each scored prompt of an HTTP request into a batch. Every route calls `AsyncLLM.generate`.

A program that calls it outside an HTTP request meets no limit, and is not counted.
"""

from typing import Any

from ... import settings
from ..core.refusal import Refusal
from ..patching.hooks import Call
from ..wire import array_route
from ..wire.extra_args import scoring_params_of
from .batch import Prompt, too_large
from .request import current_request


def generate(call: Call, engine: Any, prompt: Any, sampling_params: Any, request_id: str) -> Any:
    """Has a scored prompt wait for the budget, counts it, and gives its failure a status."""
    request = current_request()
    scoring = request and scoring_params_of(sampling_params, engine.model_config.get_vocab_size())
    if not (request and scoring):
        return call()
    scored = Prompt(request_id, prompt, sampling_params, scoring)
    return request.batch_in_hand().add(call(), engine, scored)


def limit_entries(call: Call, processor: Any, request_id: str) -> Any:
    """Refuses each prompt of a batch that has too many entries.

    Only here, once the prompt is processed, can a refusal hand its images over to the engine.
    """
    batches = (it for prompt, it in too_large.copy().items() if prompt.request_id == request_id)
    if not (batch := next(batches, None)):
        return call()
    try:
        processed = call()
    except Refusal as refusal:
        if refusal.cause != "max_host_mb":  # by default, the limit on entries is the lower one
            raise
        processed = refusal.take_images()
    instead = ", or use POST /v1/prompt_logprobs, which returns arrays"
    raise Refusal(
        f"The request asks for {batch.entries} prompt logprob entries (positions x (k + 1) x n, "
        f"over all prompts), but {settings.MAX_ENTRIES} is {batch.max_entries}. "
        f"Ask for less{instead if array_route.is_asked_for() else ''}.",
        "max_entries",
        processed,
    )
