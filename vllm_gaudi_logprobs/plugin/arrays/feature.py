"""The array route. It patches nothing, since vLLM loads it as an endpoint plugin."""

import os

from ..http.feature import HTTP
from ..patching import drift
from ..patching.feature import Feature
from ..patching.seams import ASYNC_LLM, COMPLETIONS

ENTRY_POINT = "gaudi_logprobs_arrays"


def is_asked_for() -> bool:
    """vLLM loads the route only if this variable names it, and only in its Python front end."""
    is_named = ENTRY_POINT in os.environ.get("VLLM_PLUGINS", "").split(",")
    return is_named and can_be_loaded() and not uses_rust_front_end()


def can_be_loaded() -> bool:
    return drift.source_of("vllm.plugins.endpoint_plugins").exists()  # from vLLM 0.26 on


def uses_rust_front_end() -> bool:
    """With "auto", vLLM 0.36 keeps its Python front end for a server that has our route."""
    return os.environ.get("VLLM_USE_RUST_FRONTEND", "").strip() not in ("", "0", "auto")


ARRAYS = Feature(
    "the array route",
    "/v1/prompt_logprobs is absent",
    {
        COMPLETIONS: "render_completion_request(request)",
        "vllm.entrypoints.openai.completion.protocol": "CompletionRequest",
        "vllm.entrypoints.openai.models.serving:OpenAIServingModels": "lora_requests is_base_model",
        "vllm.entrypoints.serve.utils.api_utils": """load_aware_call validate_json_request
            with_cancellation""",
        "vllm.renderers.base:BaseRenderer": "tokenizer",
        "vllm.sampling_params:RequestOutputKind": "FINAL_ONLY",
        "vllm.tokenizers.protocol:TokenizerLike": "max_chars_per_token",
        "vllm.v1.serial_utils": "CUSTOM_TYPE_RAW_VIEW",
        ASYNC_LLM: "renderer",
    },
    needs=(HTTP,),
)
