"""Limits and counts the scored prompts of an HTTP request, and gives a failure its status.

Every route goes through `AsyncLLM.generate`. A program that calls it directly is not counted.
"""

import asyncio
from contextlib import aclosing
from typing import Any

from vllm.sampling_params import SamplingParams

from ... import ScoringError, settings
from ..patching import compat
from ..patching.hooks import Call
from ..wire import asks
from . import http
from .failures import Outputs, label_of
from .metrics import counting_refusals, metrics
from .refusal import Refusal, images_of

_sending: set[asyncio.Task[None]] = set()  # the event loop keeps only weak references


def generate(call: Call, engine: Any, prompt: Any, sampling_params: Any) -> Any:
    within = http.current.get()
    ask = within and asks.ask_of(sampling_params, engine.model_config.get_vocab_size())
    if not (within and ask):
        return call()
    # vLLM's routes have tokenized the prompt by now.
    fields = prompt.get("decoder_prompt", prompt) if isinstance(prompt, dict) else {}
    rows = len(ask.positions(len(fields.get("prompt_token_ids", ()))))
    if sampling_params.prompt_logprobs is not None and not asks.wants_arrays(sampling_params):
        # A route makes the generators of all its prompts before it starts any, and before it
        # starts a stream. So a refusal here is an HTTP 400, with nothing computed.
        within.entries += rows * (ask.k + 1) * sampling_params.n
        if within.entries > settings.load().max_entries:
            if fields.get("type") == "multimodal":
                _send_images(engine, prompt)
            with counting_refusals():
                raise _too_many(within.entries)
    within.prompts += 1
    return _watch(call(), within, within.prompts - 1, rows, ask.start)


def _too_many(entries: int) -> Refusal:
    return Refusal(
        f"The request asks for at least {entries} prompt logprob entries "
        f"(positions x (k + 1) x n, over all prompts), but {settings.MAX_ENTRIES} is "
        f"{settings.load().max_entries}. Ask for less, or use POST /v1/prompt_logprobs, which "
        "returns arrays.",
        "max_entries",
    )


def _send_images(engine: Any, prompt: Any) -> None:
    request = engine.input_processor.process_inputs(
        "refused", prompt, SamplingParams(max_tokens=1), supported_tasks=("generate",)
    )
    _sending.add(
        task := asyncio.create_task(engine.engine_core.add_request_async(images_of(request)))
    )
    task.add_done_callback(_sending.discard)


async def _watch(
    outputs: Outputs, within: http.HttpRequest, index: int, rows: int, start: int
) -> Outputs:
    is_counted = False
    with counting_refusals():  # by admission or by the engine, once the stream starts
        try:
            async with aclosing(outputs):
                async for output in outputs:
                    if not is_counted and any(sample.token_ids for sample in output.outputs):
                        is_counted = True
                        metrics().requests.inc()
                        metrics().rows.inc(rows)
                        metrics().rows_reused.inc(max(0, (output.num_cached_tokens or 0) - start))
                    yield output
        except ScoringError as error:
            place = f" Its prompt is at index {index} of the list." if within.prompts > 1 else ""
            raise _with_status(f"{error}{place}", label_of(error.outputs[0])) from None


def _with_status(message: str, label: str) -> Exception:
    """For any other class of error, vLLM's routes may say only "Internal server error"."""
    if label == asks.KNOWN_FAULT:
        return Refusal(message, label)
    metrics().failures.labels(label).inc()
    return compat.generation_error(message)
