"""What the plugin adds to vLLM's HTTP server: limits, errors with a cause, and metrics."""

from typing import Any

from ..patching.feature import OWN_PREFIX, Feature
from ..patching.hooks import Call
from ..patching.seams import ASYNC_LLM, COMPLETIONS_MODULE, ENGINE, ROUTERS_MODULE

STATUS_METHOD = f"{OWN_PREFIX}status"
CHAT = "vllm.entrypoints.openai.chat_completion.serving:OpenAIServingChat"

HTTP = Feature(
    "the tracking of HTTP requests",
    "the limit on entries and the metrics are off, and a failed request gets a bare HTTP 500",
    {
        COMPLETIONS_MODULE: "GenerationError",
        "vllm.outputs:RequestOutput": "num_cached_tokens",
        "vllm.outputs:CompletionOutput": "token_ids",
    },
)


@HTTP.around(ROUTERS_MODULE, "register_vllm_serve_api_routers")
def add_the_middleware(call: Call, app: Any) -> Any:
    """Tells our other hooks which HTTP request they are running for."""
    from .request import Middleware

    app.add_middleware(Middleware)
    return call()


@HTTP.around(ASYNC_LLM, "generate")
def watch(call: Call, engine: Any, prompt: Any, sampling_params: Any) -> Any:
    """Counts the scored prompts of an HTTP request, and gives a failure its status."""
    from .generate import generate

    return generate(call, engine, prompt, sampling_params)


GAUGES = Feature(
    "the engines' gauges",
    "/metrics and `verify --url` report that the plugin is not active",
    {
        "vllm.v1.engine.core_client:MPClient": "core_engines",
        "vllm.v1.engine.core_client:AsyncMPClient": "_call_utility_async(method, *, engine)",
    },
    needs=(HTTP,),
)


@GAUGES.around(ASYNC_LLM, "__init__")
def refresh_at_each_scrape(call: Call, engine: Any) -> None:
    """Asks the engines for their gauges whenever /metrics is read."""
    from . import metrics
    from . import request as http

    call()
    http.before_scrape[:] = [metrics.Gauges(engine).refresh]


@GAUGES.assign(ENGINE, STATUS_METHOD)
def add_the_status(core_class: type) -> Any:
    """Answers the API server's question for the gauges that only an engine knows."""
    return lambda core: core.scheduler.score_keeper.status(core.model_executor)
