"""Refuses a request in the front end when it is known beforehand that it cannot be served."""

import functools
from contextvars import ContextVar
from typing import Any

from vllm.exceptions import VLLMValidationError

from .. import settings
from ..accumulator import Result
from ..shapes import real_k
from .steps import skipped_positions, wants_prompt_logprobs

# `validate_request` is not told the model, and one process may serve several.
_model_config: ContextVar[Any] = ContextVar("model_config", default=None)


class Refused(VLLMValidationError, ValueError):  # type: ignore[misc]
    """From vLLM 0.30 on, only the first base gives HTTP 400, and it is no `ValueError`."""


def patch(processor_class: Any, platform_class: Any) -> None:
    process_inputs, validate = processor_class.process_inputs, platform_class.validate_request

    @functools.wraps(process_inputs)
    def process_for_model(self: Any, *args: Any, **kwargs: Any) -> Any:
        token = _model_config.set(self.model_config)
        try:
            return process_inputs(self, *args, **kwargs)
        finally:
            _model_config.reset(token)

    def validate_request(processed_inputs: Any, params: Any, *args: Any, **kwargs: Any) -> None:
        validate(processed_inputs, params, *args, **kwargs)
        if wants_prompt_logprobs(params) and (config := _model_config.get()) is not None:
            inputs = processed_inputs.get("decoder_prompt", processed_inputs)
            _check(inputs.get("prompt_token_ids"), params, config.get_vocab_size())

    processor_class.process_inputs = process_for_model
    platform_class.validate_request = staticmethod(validate_request)


def _check(prompt: list[int] | None, params: Any, vocab_size: int) -> None:
    if prompt is None:
        raise Refused("prompt_logprobs needs a prompt of text or token ids, not of embeddings.")
    if min(prompt, default=0) < 0:  # it would come back as a target, and crash the detokenizer
        raise Refused(f"prompt_logprobs cannot score the negative token id {min(prompt)}.")
    rows = (len(prompt) - 1 - skipped_positions(params)) * params.n  # each sample has a copy
    k = real_k(params.prompt_logprobs, vocab_size)
    size_mb, limit_mb = Result.megabytes(rows, k), settings.load().max_host_mb
    if size_mb > limit_mb:
        raise Refused(
            f"prompt_logprobs={params.prompt_logprobs} for {len(prompt)} tokens and n={params.n} "
            f"needs {size_mb:.1f} MiB of host memory, but {settings.MAX_HOST_MB} is {limit_mb}. "
            "Ask for fewer logprobs, send a shorter prompt, or raise that setting."
        )
