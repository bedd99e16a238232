"""The array route. It patches nothing, since vLLM loads it as an endpoint plugin."""

from ..core.feature import CORE
from ..http.feature import COMPLETION_PROTOCOL, HTTP
from ..patching.feature import Feature
from ..patching.seams import ASYNC_LLM, COMPLETIONS

ARRAYS = Feature(
    "the array route",
    "/v1/prompt_logprobs is absent",
    {
        COMPLETIONS: "render_completion_request(request)",
        COMPLETION_PROTOCOL: "CompletionRequest",
        "vllm.entrypoints.openai.models.serving:OpenAIServingModels": "lora_requests is_base_model",
        "vllm.entrypoints.serve.utils.api_utils": """load_aware_call validate_json_request
            with_cancellation""",
        "vllm.renderers.base:BaseRenderer": "tokenizer",
        "vllm.sampling_params:RequestOutputKind": "FINAL_ONLY",
        "vllm.tokenizers.protocol:TokenizerLike": "max_chars_per_token",
        "vllm.v1.serial_utils": "CUSTOM_TYPE_RAW_VIEW",
        ASYNC_LLM: "renderer",
    },
    needs=(CORE, HTTP),
)
