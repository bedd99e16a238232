"""Opens the batch of a scored request that one of vLLM's three serving classes gets."""

from collections.abc import AsyncGenerator
from typing import Any, NamedTuple

from ...scoring.params import ScoringParams
from ...scoring.shapes import real_k
from ..patching import compat
from ..patching.hooks import Call
from . import prefetch
from .batch import Batch
from .request import HttpRequest, current_request
from .stock import is_vllms_own_route


class _Size(NamedTuple):
    """What is known before the prompt is rendered."""

    k: int
    n: int
    max_tokens: int | None


def serve_completion(call: Call, serving: Any, request: Any, raw_request: Any = None) -> Any:
    """Admits a scored completion's prompts together, and holds its stream for the scores."""
    is_scored = request.prompt_logprobs is not None or (
        request.echo and request.logprobs is not None
    )
    return _open(call, serving, request, raw_request, None) if is_scored else call()


def serve_chat(call: Call, serving: Any, request: Any, raw_request: Any = None) -> Any:
    """Admits a scored chat before its images are rendered, and holds its stream for the scores."""
    k = request.prompt_logprobs
    if (k := request.top_logprobs if k is None and request.echo else k) is None:
        return call()
    max_tokens = request.max_completion_tokens or dict(request).get("max_tokens")
    return _open(call, serving, request, raw_request, _Size(k, request.n or 1, max_tokens))


def serve_tokens(call: Call, serving: Any, request: Any, raw_request: Any = None) -> Any:
    """Admits scored ids before their images are rendered, and holds a stream for the scores."""
    params = request.sampling_params
    if params.prompt_logprobs is None and compat.native_chosen_ids(params) is None:
        return call()
    size = _Size(params.prompt_logprobs or 0, params.n, params.max_tokens)
    return _open(call, serving, request, raw_request, size)


def _open(call: Call, serving: Any, body: Any, raw_request: Any, size: _Size | None) -> Any:
    """This is no coroutine, so that the serving method's caller is still on the stack."""
    if not (request := current_request()):
        return call()
    batch = Batch(bool(body.stream))
    if request.answer is None and is_vllms_own_route(serving, raw_request):
        # The JSON answer from arrays leaves its class there, if it is on.
        if answer_class := getattr(raw_request.app.state, "gaudi_logprobs_answer_class", None):
            batch = answer_class(serving, body)
        request.answer, batch.streams = batch, [] if batch.is_streamed else None
    return _serve(call, request, batch, serving.engine_client, raw_request, size)


async def _serve(
    call: Call,
    request: HttpRequest,
    batch: Batch,
    engine: Any,
    raw_request: Any,
    size: _Size | None,
) -> Any:
    request.open(batch)
    try:
        if size and engine.model_config.is_multimodal_model:
            await _wait_for_room_for_any_prompt(batch, engine, size)
        response = await call()
    finally:
        if not batch.request_ids:
            batch.release()
    if batch.streams and isinstance(response, AsyncGenerator):
        # An error has a status only before the stream starts. But a list that generates may have
        # more prompts than the engine has seats, and the last would get its scores only late.
        timeout = compat.keep_alive_seconds(raw_request)
        await prefetch.fetch(batch.streams, timeout, needs_all=not batch.generates)
    return response


async def _wait_for_room_for_any_prompt(batch: Batch, engine: Any, size: _Size) -> None:
    """A prompt with images cannot wait once it is rendered and its length is known."""
    model = engine.model_config
    scoring = ScoringParams(max(0, real_k(size.k, model.get_vocab_size())))
    rows = min(max(1, size.n) * model.max_model_len, batch.max_entries // (scoring.k + 1))
    batch.generates = size.max_tokens != 1
    await batch.wait_for_room(engine, rows * batch.row_bytes(scoring))
