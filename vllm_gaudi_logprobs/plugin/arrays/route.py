"""`POST /v1/prompt_logprobs`: one prompt's scores as arrays, with no Python object for each."""

import asyncio
import uuid
from contextlib import aclosing
from dataclasses import dataclass
from typing import Any

from fastapi import Depends, FastAPI, Request
from fastapi.responses import JSONResponse, Response
from starlette.requests import ClientDisconnect
from starlette.types import Receive, Scope, Send
from vllm.entrypoints.openai.completion.protocol import CompletionRequest
from vllm.entrypoints.serve.utils import api_utils
from vllm.exceptions import VLLMValidationError
from vllm.sampling_params import RequestOutputKind, SamplingParams

from ...log import logger
from ...scoring.failure import Failure
from ...scoring.params import ScoringParams
from ..core.admission import check_size
from ..core.refusal import MODEL_IS_GONE, Refusal
from ..http.budget import budget
from ..http.metrics import count_refusal, counting_refusals
from ..http.pacing import PacedResponse
from ..patching import compat, plan
from ..wire import extra_args, results
from . import answer, bodies, schema
from . import feature as arrays

PATH = "/v1/prompt_logprobs"  # vLLM's API key guards everything under /v1


class ArrayRoute:
    """The endpoint plugin. vLLM loads it only if `VLLM_PLUGINS` names it."""

    name = arrays.ENTRY_POINT
    required_tasks = ("generate",)

    def attach_router(self, app: FastAPI) -> None:
        if not plan.is_on(arrays.ARRAYS):
            logger.warning("vllm-gaudi-logprobs: %s is absent, as the plugin is off.", PATH)
            return

        async def prompt_logprobs() -> Response:
            """Scores one prompt, and returns base64 .npy arrays."""
            return _Exchange()

        # The exchange reads the body itself, as FastAPI would parse all of it, at any size.
        content = {"application/json": {"schema": schema.JSON_SCHEMA}}
        app.post(
            PATH,
            dependencies=[Depends(api_utils.validate_json_request)],
            response_model=answer.PromptLogprobsResponse,
            openapi_extra={"requestBody": {"required": True, "content": content}},
        )(prompt_logprobs)

    async def init_state(self, engine_client: Any, state: Any, args: Any) -> None:
        """The route uses the state of /v1/completions."""


@dataclass(frozen=True)
class _Checked:
    """What is kept of a request while it waits for its share. Its body is not kept."""

    prompt: Any  # as vLLM's renderer made it
    scoring: ScoringParams
    model: str | None
    priority: int
    model_config: Any  # of the model that it was tokenized and checked for


class _Exchange(Response):
    """A whole request, from its body to its answer's last byte.

    A handler returns before its answer is sent, so it could not hold a share of the budget for long
    enough. A response can, and one `with` block gives the share back however the request ends.
    """

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        raw_request = Request(scope, receive)
        request = await _check(raw_request)
        if isinstance(request, Response):
            return await request(scope, receive, send)
        nbytes = request.scoring.nbytes(len(request.prompt["prompt_token_ids"]))
        with budget().share(nbytes) as share:
            response = await _score(request, raw_request, share.admitted)
            await (response or Response())(scope, receive, send)  # None if the client has left


async def _check(raw_request: Request) -> _Checked | Response:
    """Returns the request, or an error to answer with. A bad field raises `Refusal`."""
    state = raw_request.app.state
    config, limits = state.engine_client.model_config, _limits(state.engine_client)
    try:
        body = await bodies.read(raw_request, limits.body_bytes)
    except ClientDisconnect:
        return Response()
    if isinstance(body, Response):
        count_refusal(Refusal("the body is too large, or has stalled"))
        return body
    with counting_refusals():
        request = await asyncio.to_thread(schema.parse, body)
        prompt = await asyncio.to_thread(schema.prompt_of, request, limits)
        rendered = await _render(state.openai_serving_completion, request, prompt)
        if not isinstance(rendered, list):  # vLLM's own answer, as for an unknown model
            return JSONResponse(rendered.model_dump(), rendered.error.code)
        length = len(rendered[0]["prompt_token_ids"])
        scoring = await asyncio.to_thread(schema.to_scoring_params, request, length, limits)
        check_size(scoring, length)  # now, or it would hold up the queue only to be refused
    return _Checked(rendered[0], scoring, request.model, request.priority, config)


@api_utils.with_cancellation  # type: ignore[untyped-decorator]
@api_utils.load_aware_call  # type: ignore[untyped-decorator]
async def _score(request: _Checked, raw_request: Request, admitted: asyncio.Event) -> Response:
    """It is cancelled if the connection drops, which ends the wait or aborts the request."""
    await admitted.wait()
    state, scoring = raw_request.app.state, request.scoring
    models = state.openai_serving_models
    adapter = models.lora_requests.get(request.model)
    if request.model and not (adapter or models.is_base_model(request.model)):
        _refuse_as_its_model_is_gone()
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
        _refuse_as_its_model_is_gone()
    # Taken out, since vLLM may refer to the output for a while yet.
    if packed := (output.kv_transfer_params or {}).pop(extra_args.KEY, None):
        prompt, cached = request.prompt["prompt_token_ids"], output.num_cached_tokens or 0
        return PacedResponse(answer.encode(prompt, cached, scoring, results.unpack(packed)))
    if (reason := output.outputs[0].finish_reason) in ("length", "stop"):
        raise compat.generation_error(Failure.NO_RESULT.message)
    # A pause, a sleep or a shutdown has aborted it. Clients retry this status.
    return bodies.error(503, f"The request ended early ({reason}). Send it again.")


def _refuse_as_its_model_is_gone() -> None:
    with counting_refusals():
        raise Refusal(MODEL_IS_GONE)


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
