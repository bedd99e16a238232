"""A scored stream starts only when each of its prompts has its scores, so errors have a status."""

from collections.abc import AsyncGenerator
from typing import Any

from ..patching import compat
from ..patching.feature import Feature
from ..patching.hooks import Call
from ..patching.seams import ASYNC_LLM, COMPLETIONS, SAMPLING_PARAMS
from .feature import CHAT, HTTP

STREAMS = Feature(
    "the status of scored streams",
    "a scored stream that fails or is refused gets HTTP 200, and then an error event",
    {SAMPLING_PARAMS: "output_kind", "vllm.sampling_params:RequestOutputKind": "DELTA"},
    needs=(HTTP,),
)


@STREAMS.around(ASYNC_LLM, "generate")
def note_the_prompt(call: Call, engine: Any, prompt: Any, sampling_params: Any) -> Any:
    """Lets a streamed prompt that is scored run ahead of its reader."""
    from vllm.sampling_params import RequestOutputKind

    from . import request as http
    from .prefetch import Prefetched

    outputs, within = call(), http.current.get()
    if not (within and within.prompts and sampling_params.output_kind is RequestOutputKind.DELTA):
        return outputs
    within.streams.append(stream := Prefetched(outputs))
    return stream.read()


@STREAMS.around(COMPLETIONS, "create_completion")
@STREAMS.around(CHAT, "create_chat_completion")
@STREAMS.around(compat.TOKEN_ROUTE, "serve_tokens")
async def wait_for_the_scores(
    call: Call, serving: Any, request: Any, raw_request: Any = None
) -> Any:
    """Holds a stream back until each of its prompts has its scores, or one has failed."""
    from . import prefetch
    from . import request as http

    response, within = await call(), http.current.get()
    if within and within.streams and raw_request and isinstance(response, AsyncGenerator):
        await prefetch.fetch(within.streams, compat.keep_alive_seconds(raw_request))
    return response
