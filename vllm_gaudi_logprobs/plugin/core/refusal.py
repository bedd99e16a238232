"""The error for a request that is known beforehand not to be servable."""

import copy
import uuid
from typing import Any

from vllm.exceptions import VLLMValidationError
from vllm.sampling_params import SamplingParams

from ..wire.extra_args import KNOWN_FAULT

MODEL_IS_GONE = "model: it was unloaded or swapped while the request waited."


class Refusal(VLLMValidationError, ValueError):  # type: ignore[misc]
    """From vLLM 0.30 on, only the first base gives HTTP 400, and it is no `ValueError`."""

    CAUSES = ("invalid", "max_entries", "max_host_mb", KNOWN_FAULT)

    def __init__(self, message: str, cause: str = "invalid", request: Any = None) -> None:
        """Give the `EngineCoreRequest` if the prompt has been rendered, and may have images."""
        super().__init__(message)
        self.cause, self._images = cause, _images_of(request) if request else None

    def take_images(self) -> Any:
        images, self._images = self._images, None
        return images


def _images_of(request: Any) -> Any:
    """A request that brings this one's images to the engine and ends there, or else None.

    The front end notes an image as sent when it renders the prompt, and never sends it again.
    """
    if not request.mm_features:
        return None
    carrier = copy.copy(request)
    carrier.request_id, carrier.sampling_params = uuid.uuid4().hex, SamplingParams(max_tokens=1)
    carrier.abort_immediately, carrier.resumable = True, False
    return carrier
