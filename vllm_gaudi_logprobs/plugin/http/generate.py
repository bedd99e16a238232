"""Counts the scored prompts of an HTTP request, and gives a failure its status.

Every route goes through `AsyncLLM.generate`. A program that calls it directly is not counted.
"""

from contextlib import aclosing
from typing import Any

from ... import ScoringError
from ..core.failures import Outputs, label_of
from ..core.refusal import Refusal
from ..patching import compat
from ..patching.hooks import Call
from ..wire import extra_args
from . import request as http
from .metrics import count_refusal, metrics


def generate(call: Call, engine: Any, prompt: Any, sampling_params: Any) -> Any:
    within = http.current.get()
    scoring = within and extra_args.scoring_params_of(
        sampling_params, engine.model_config.get_vocab_size()
    )
    if not (within and scoring):
        return call()
    rows = len(scoring.positions(len(token_ids_of(prompt))))
    if sampling_params.prompt_logprobs is not None and not extra_args.wants_arrays(sampling_params):
        within.entries += rows * (scoring.k + 1) * sampling_params.n
    within.prompts += 1
    return _watch(call(), within, within.prompts - 1, rows, scoring.start)


def token_ids_of(prompt: Any) -> list[int]:
    """vLLM's routes tokenize a prompt before they call `generate`."""
    fields = prompt.get("decoder_prompt", prompt) if isinstance(prompt, dict) else {}
    return fields.get("prompt_token_ids") or []


async def _watch(
    outputs: Outputs, within: http.HttpRequest, index: int, rows: int, start: int
) -> Outputs:
    is_counted = False
    try:
        async with aclosing(outputs):
            async for output in outputs:
                if not is_counted and any(sample.token_ids for sample in output.outputs):
                    is_counted = True
                    metrics().requests.inc()
                    metrics().rows.inc(rows)
                    metrics().rows_reused.inc(max(0, (output.num_cached_tokens or 0) - start))
                yield output
    except Refusal as refusal:
        raise counted(refusal, within) from None
    except ScoringError as error:
        place = f" Its prompt is at index {index} of the list." if within.prompts > 1 else ""
        message, label = f"{error}{place}", label_of(error.outputs[0])
        # For any other class of error, vLLM's routes may say only "Internal server error".
        if label == extra_args.KNOWN_FAULT:
            raise counted(Refusal(message, label), within) from None
        metrics().failures.labels(label).inc()
        raise compat.generation_error(message) from None


def counted(refusal: Refusal, within: http.HttpRequest) -> Refusal:
    """A request counts once, however many of its prompts are refused."""
    if not within.is_refused:
        within.is_refused = True
        count_refusal(refusal)
    return refusal
