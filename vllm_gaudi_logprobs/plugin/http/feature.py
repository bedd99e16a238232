"""What the plugin adds to vLLM's HTTP server: limits, errors with a cause, and metrics."""

from typing import Any

from ..core.feature import CORE
from ..patching import compat
from ..patching.feature import Feature
from ..patching.seams import (
    ASYNC_LLM,
    COMPLETIONS,
    COMPLETIONS_MODULE,
    ENGINE,
    INPUTS,
    MODEL_CONFIG,
    ROUTERS_MODULE,
    SAMPLING_PARAMS,
)
from ..wire.status import STATUS_METHOD
from .shutdown import tell_those_that_wait

CHAT = "vllm.entrypoints.openai.chat_completion.serving:OpenAIServingChat"
CHAT_PROTOCOL = "vllm.entrypoints.openai.chat_completion.protocol"
COMPLETION_PROTOCOL = "vllm.entrypoints.openai.completion.protocol"

# It stays on where the core has drifted, and counts the refusals there.
HTTP = Feature(
    "the tracking of HTTP requests",
    "the limit on entries and the metrics are off, and a failed request gets a bare HTTP 500",
    {
        ASYNC_LLM: "input_processor model_config",
        COMPLETIONS_MODULE: "GenerationError",
        MODEL_CONFIG: "max_model_len get_vocab_size()",
        SAMPLING_PARAMS: "max_tokens n prompt_logprobs",
        "vllm.exceptions": "VLLMValidationError",
        "vllm.outputs:RequestOutput": "finished num_cached_tokens outputs",
        "vllm.outputs:CompletionOutput": "token_ids",
    },
)
HTTP.delegate(
    ROUTERS_MODULE, "register_vllm_serve_api_routers", f"{__package__}.request:add_the_middleware"
)
HTTP.delegate(ASYNC_LLM, "generate", f"{__package__}.generate:generate")
HTTP.delegate(INPUTS, "process_inputs", f"{__package__}.generate:limit_entries")
HTTP.around(ASYNC_LLM, "shutdown")(tell_those_that_wait)

ROUTES = Feature(
    "the admission of whole requests",
    "a scored stream that fails or is refused gets HTTP 200, and then an error event, and a scored "
    "prompt with images does not wait for the budget",
    {
        MODEL_CONFIG: "is_multimodal_model",
        f"{COMPLETION_PROTOCOL}:CompletionRequest": "echo logprobs prompt_logprobs stream",
        f"{CHAT_PROTOCOL}:ChatCompletionRequest": """echo max_completion_tokens n prompt_logprobs
            stream top_logprobs""",
        compat.TOKEN_REQUEST: "sampling_params stream",
    },
    needs=(HTTP,),
)
ROUTES.delegate(COMPLETIONS, "create_completion", f"{__package__}.routes:serve_completion")
ROUTES.delegate(CHAT, "create_chat_completion", f"{__package__}.routes:serve_chat")
ROUTES.delegate(compat.TOKEN_ROUTE, "serve_tokens", f"{__package__}.routes:serve_tokens")

GAUGES = Feature(
    "the engines' gauges",
    "/metrics and `verify --url` report that the plugin is not active",
    {
        ASYNC_LLM: "engine_core",
        "vllm.v1.engine.core_client:MPClient": "core_engines",
        "vllm.v1.engine.core_client:AsyncMPClient": "_call_utility_async(method, *, engine)",
    },
    needs=(CORE, HTTP),
)
GAUGES.delegate(ASYNC_LLM, "__init__", f"{__package__}.metrics:refresh_at_each_scrape")


@GAUGES.assign(ENGINE, STATUS_METHOD)
def add_the_status(core_class: type) -> Any:
    """Answers the API server's question for the gauges that only an engine knows."""
    return lambda core: core.scheduler.score_keeper.status(core.model_executor)
