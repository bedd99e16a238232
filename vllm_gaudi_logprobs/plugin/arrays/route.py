"""`POST /v1/prompt_logprobs`: one prompt's scores as arrays, with no Python object for each."""

import asyncio
import uuid
from contextlib import aclosing
from dataclasses import dataclass
from http import HTTPStatus
from typing import Any

from fastapi import Depends, FastAPI, Request
from fastapi.responses import JSONResponse, Response
from starlette.requests import ClientDisconnect
from vllm.entrypoints.openai.completion.protocol import CompletionRequest
from vllm.entrypoints.openai.completion.serving import GenerationError
from vllm.entrypoints.serve.utils import api_utils
from vllm.exceptions import VLLMValidationError
from vllm.sampling_params import RequestOutputKind, SamplingParams

from ...log import logger
from ...scoring.failure import Failure
from ...scoring.params import ScoringParams
from ..core.admission import check_size
from ..core.refusal import MODEL_IS_GONE, Refusal
from ..http.batch import Batch
from ..http.metrics import counted
from ..http.pacing import PacedResponse
from ..http.request import current_request
from ..patching import compat, plan
from ..wire import array_route, extra_args, results
from . import bodies, schema
from .answer import ArrayAnswer, PromptLogprobsResponse
from .feature import ARRAYS

PATH = "/v1/prompt_logprobs"  # vLLM's API key guards everything under /v1


class ArrayRoute:
    """The endpoint plugin. vLLM loads it only if `VLLM_PLUGINS` names it."""

    name = array_route.ENTRY_POINT
    required_tasks = ("generate",)

    def attach_router(self, app: FastAPI) -> None:
        if not plan.is_on(ARRAYS):
            logger.warning("vllm-gaudi-logprobs: %s is absent, as the plugin is off.", PATH)
            return

        async def prompt_logprobs(raw_request: Request) -> Response:
            """Scores one prompt, and returns base64 .npy arrays."""
            return await _serve(raw_request)

        # The route reads the body itself, as FastAPI would parse all of it, at any size.
        content = {"application/json": {"schema": schema.JSON_SCHEMA}}
        app.post(
            PATH,
            dependencies=[Depends(api_utils.validate_json_request)],
            response_model=PromptLogprobsResponse,
            openapi_extra={"requestBody": {"required": True, "content": content}},
        )(prompt_logprobs)

    async def init_state(self, engine_client: Any, state: Any, args: Any) -> None:
        """The route uses the state of /v1/completions."""


@dataclass(frozen=True)
class _Checked:
    """What is kept of a request while it waits for the budget. Its body is not kept."""

    prompt: Any  # as vLLM's renderer made it
    scoring: ScoringParams
    model: str | None
    priority: int
    model_config: Any  # of the model that it was tokenized and checked for


class _OnePrompt(Batch):
    def __init__(self) -> None:
        super().__init__()
        self._is_held_until_sent = True

    def row_bytes(self, scoring: ScoringParams) -> int:
        return scoring.row_bytes


async def _serve(raw_request: Request) -> Response:
    request = await _check(raw_request)
    if isinstance(request, Response):
        return request
    try:
        return await _score(request, raw_request) or Response()  # None if the client has left
    except GenerationError as error:
        if error.status_code != HTTPStatus.SERVICE_UNAVAILABLE:
            raise
        return bodies.error(error.status_code, str(error))


async def _check(raw_request: Request) -> _Checked | Response:
    """Returns the request, or an error to answer with. A bad field raises `Refusal`."""
    state = raw_request.app.state
    config, limits = state.engine_client.model_config, _limits(state.engine_client)
    try:
        body = await bodies.read(raw_request, limits.body_bytes)
    except ClientDisconnect:
        return Response()
    if isinstance(body, Response):
        counted(Refusal("the body is too large, or has stalled"))
        return body
    try:
        request = await asyncio.to_thread(schema.parse, body)
        prompt = await asyncio.to_thread(schema.prompt_of, request, limits)
        rendered = await _render(state.openai_serving_completion, request, prompt)
        if not isinstance(rendered, list):  # vLLM's own answer, as for an unknown model
            return JSONResponse(rendered.model_dump(), rendered.error.code)
        length = len(rendered[0]["prompt_token_ids"])
        scoring = await asyncio.to_thread(schema.to_scoring_params, request, length, limits)
        check_size(scoring, length)  # now, or it would hold up the queue only to be refused
    except Refusal as refusal:
        raise counted(refusal) from None
    return _Checked(rendered[0], scoring, request.model, request.priority, config)


@api_utils.with_cancellation  # type: ignore[untyped-decorator]
@api_utils.load_aware_call  # type: ignore[untyped-decorator]
async def _score(request: _Checked, raw_request: Request) -> Response:
    """It is cancelled if the connection drops, which ends the wait or aborts the request."""
    state, scoring = raw_request.app.state, request.scoring
    prompt, http_request = request.prompt["prompt_token_ids"], current_request()
    if http_request is None:
        raise compat.generation_error(f"{PATH} needs an app that vLLM's build_app has made.")
    http_request.open(batch := _OnePrompt())
    await batch.wait_for_room(state.engine_client, scoring.nbytes(len(prompt)))
    models = state.openai_serving_models
    adapter = models.lora_requests.get(request.model)
    if request.model and not (adapter or models.is_base_model(request.model)):
        raise counted(Refusal(MODEL_IS_GONE))
    params = SamplingParams(
        max_tokens=1,
        temperature=0,
        detokenize=False,
        output_kind=RequestOutputKind.FINAL_ONLY,
        extra_args={extra_args.KEY: extra_args.pack(scoring)},
    )
    outputs = state.engine_client.generate(
        request.prompt,
        params,
        f"score-{uuid.uuid4().hex}",
        lora_request=adapter,
        priority=request.priority,
    )
    async with aclosing(outputs):
        (output,) = [output async for output in outputs]
    # Only now, since a request that reaches the engine in mid-swap is served by the new model.
    if state.engine_client.model_config is not request.model_config:
        raise counted(Refusal(MODEL_IS_GONE))
    # Taken out, since vLLM may refer to the output for a while yet.
    if not (packed := (output.kv_transfer_params or {}).pop(extra_args.KEY, None)):
        raise compat.generation_error(Failure.NO_RESULT.message)
    answer = ArrayAnswer(prompt, output.num_cached_tokens or 0, scoring, results.unpack(packed))
    return PacedResponse(answer.write(batch), answer.length)


def _limits(engine: Any) -> schema.Limits:
    config, tokenizer = engine.model_config, engine.renderer.tokenizer
    longest_token = 0 if tokenizer is None else tokenizer.max_chars_per_token
    sizes = (config.get_vocab_size(), config.max_model_len, config.max_logprobs)
    return schema.Limits(*sizes, longest_token)


async def _render(
    completions: Any, request: schema.PromptLogprobsRequest, prompt: str | list[int]
) -> Any:
    """Checks the model and tokenizes, exactly as /v1/completions does."""
    fields = {
        name: getattr(request, name) for name in ("model", "cache_salt", "add_special_tokens")
    }
    try:
        like = CompletionRequest(**fields, prompt=prompt, max_tokens=1)
        return await completions.render_completion_request(like)
    except (ValueError, VLLMValidationError) as error:
        raise Refusal(f"prompt: {error}") from None
