"""Keeps the front end's cache of images equal to the engine's when a request is refused.

This needs nothing of the core, since requests are refused where the core has drifted too.
"""

from ..patching.feature import Feature
from ..patching.seams import ASYNC_LLM, SAMPLING_PARAMS

_LLM_ENGINE = "vllm.v1.engine.llm_engine:LLMEngine"

IMAGE_HANDOVER = Feature(
    "the handover of a refused request's images",
    "after a request with an image is refused, later requests with that image may fail",
    {
        ASYNC_LLM: "engine_core model_config",
        _LLM_ENGINE: "engine_core",
        SAMPLING_PARAMS: "max_tokens",
        "vllm.exceptions": "VLLMValidationError",
        "vllm.v1.engine.core_client:EngineCoreClient": """add_request(request)
            add_request_async(request)""",
        "vllm.v1.engine:EngineCoreRequest": """abort_immediately mm_features request_id resumable
            sampling_params""",
    },
)
IMAGE_HANDOVER.delegate(_LLM_ENGINE, "add_request", f"{__package__}.refusal:hand_over_images")
IMAGE_HANDOVER.delegate(ASYNC_LLM, "add_request", f"{__package__}.refusal:hand_over_images_async")
