"""The error for a request that is known beforehand not to be servable."""

import copy
import uuid
from collections.abc import AsyncGenerator
from typing import Any

from vllm.exceptions import VLLMValidationError
from vllm.sampling_params import SamplingParams

from ..patching.hooks import Call
from ..wire.extra_args import KNOWN_FAULT, scoring_params_of

MODEL_IS_GONE = "model: it was unloaded or swapped while the request waited."
NEEDS_A_WHOLE_PROMPT = "prompt_logprobs needs the whole prompt at once, not a stream of inputs."


class Refusal(VLLMValidationError, ValueError):  # type: ignore[misc]
    """From vLLM 0.30 on, only the first base gives HTTP 400, and it is no `ValueError`."""

    CAUSES = ("invalid", "max_entries", "max_host_mb", KNOWN_FAULT, "drift")

    def __init__(self, message: str, cause: str = "invalid", request: Any = None) -> None:
        """Give the `EngineCoreRequest` if the prompt has been rendered, and may have images."""
        super().__init__(message)
        self.cause, self._images = cause, _images_of(request) if request else None

    def take_images(self) -> Any:
        images, self._images = self._images, None
        return images


def hand_over_images(call: Call, engine: Any) -> Any:
    """Sends a refused request's images to the engine, whose cache must match the front end's."""
    try:
        return call()
    except Refusal as refusal:
        if images := refusal.take_images():
            engine.engine_core.add_request(images)
        raise


async def hand_over_images_async(
    call: Call, engine: Any, request_id: str, prompt: Any, params: Any
) -> Any:
    """Sends a refused request's images to the engine, whose cache must match the front end's."""
    # vLLM renders a stream in a task of its own, where a refusal would lose the images.
    if isinstance(prompt, AsyncGenerator) and scoring_params_of(
        params, engine.model_config.get_vocab_size()
    ):
        raise Refusal(NEEDS_A_WHOLE_PROMPT)
    try:
        return await call()
    except Refusal as refusal:
        if images := refusal.take_images():
            await engine.engine_core.add_request_async(images)
        raise


def _images_of(request: Any) -> Any:
    """A request that brings this one's images to the engine and ends there, or else None.

    The front end notes an image as sent when it renders the prompt, and never sends it again.
    """
    if not getattr(request, "mm_features", None):  # a refusal for drift comes here too
        return None
    carrier = copy.copy(request)
    carrier.request_id, carrier.sampling_params = uuid.uuid4().hex, SamplingParams(max_tokens=1)
    carrier.abort_immediately, carrier.resumable = True, False
    return carrier
