"""vLLM's own JSON routes, with the prompt's scores written straight from their arrays."""

from typing import Any

from ..http.feature import CHAT, HTTP
from ..patching import compat
from ..patching.feature import Feature
from ..patching.hooks import Call
from ..patching.seams import ASYNC_LLM, COMPLETIONS, MODEL_CONFIG, ROUTERS_MODULE, SAMPLING_PARAMS

_OUTPUTS = "vllm.v1.engine.output_processor"
_LOGPROBS = "vllm.v1.engine.logprobs:LogprobsProcessor"
_COMPLETION = "vllm.entrypoints.openai.completion.protocol"

JSON_ANSWER = Feature(
    "the JSON answer from arrays",
    "vLLM builds an object for each score, which is slow and stalls other requests, and the "
    "default limit on entries is 4194304",
    {
        ASYNC_LLM: "generate(prompt, sampling_params, request_id)",
        MODEL_CONFIG: "is_multimodal_model max_model_len",
        SAMPLING_PARAMS: "max_tokens",
        "vllm.v1.engine:EngineCoreRequest": "external_req_id",
        f"{_OUTPUTS}:OutputProcessor": "request_states",
        f"{_OUTPUTS}:RequestState": "logprobs_processor",
        _LOGPROBS: "prompt_logprobs tokenizer _correct_decoded_token(token_id, context_token_ids)",
        "vllm.logprobs:Logprob": "logprob rank decoded_token",
        "vllm.tokenizers.detokenizer_utils": "convert_ids_list_to_tokens(tokenizer, token_ids)",
        "vllm.tokenizers.protocol:TokenizerLike": """max_token_id convert_ids_to_tokens(ids)
            decode(ids)""",
        f"{_COMPLETION}:CompletionRequest": "echo logprobs return_tokens_as_token_ids stream",
        f"{_COMPLETION}:CompletionLogProbs": "text_offset token_logprobs tokens top_logprobs",
        "vllm.entrypoints.openai.chat_completion.protocol:ChatCompletionRequest": """echo n
            max_completion_tokens prompt_logprobs stream top_logprobs""",
    },
    needs=(HTTP,),
)


def _answer() -> Any:
    """The `JsonAnswer` of the HTTP request in hand, if it is on one of the three routes."""
    from .answer import current

    return current.get()


@JSON_ANSWER.around(ROUTERS_MODULE, "register_vllm_serve_api_routers")
def add_the_middleware(call: Call, app: Any) -> Any:
    """Writes the scores where vLLM's answer has their marks."""
    from .middleware import Middleware

    app.add_middleware(Middleware)  # the first to be added is the first to see an answer
    return call()


@JSON_ANSWER.around(COMPLETIONS, "create_completion")
def note_the_echo(call: Call, serving: Any, request: Any) -> Any:
    """Notes whether a completion is streamed, and whether its `logprobs` will list the prompt."""
    if answer := _answer():
        answer.is_streamed, as_ids = request.stream, request.return_tokens_as_token_ids
        if request.echo and request.logprobs is not None:
            answer.echo_as_ids = serving.return_tokens_as_token_ids if as_ids is None else as_ids
    return call()


@JSON_ANSWER.around(CHAT, "create_chat_completion")
async def reserve_for_a_chat(call: Call, serving: Any, request: Any) -> Any:
    """Has a scored chat that may have images wait for its share before it is rendered."""
    k = request.prompt_logprobs
    k = request.top_logprobs if k is None and request.echo else k
    if k is not None and (answer := _answer()):
        answer.is_streamed = request.stream
        max_tokens = request.max_completion_tokens or dict(request).get("max_tokens")
        await answer.reserve(serving.engine_client, k, request.n or 1, max_tokens)
    return await call()


@JSON_ANSWER.around(compat.TOKEN_ROUTE, "serve_tokens")
async def reserve_for_tokens(call: Call, serving: Any, request: Any) -> Any:
    """Has a scored prompt that may have images wait for its share before it is rendered."""
    params = request.sampling_params
    if (k := params.prompt_logprobs) is not None and (answer := _answer()):
        answer.is_streamed = request.stream
        await answer.reserve(serving.engine_client, k, params.n, params.max_tokens)
    return await call()


@JSON_ANSWER.around(ASYNC_LLM, "generate")
def stand_in(call: Call, engine: Any, prompt: Any, sampling_params: Any, request_id: str) -> Any:
    """Has a scored prompt wait for its share, and gives the route a mark for its scores."""
    answer = sampling_params.prompt_logprobs is not None and _answer()
    return answer.add(call(), engine, prompt, sampling_params, request_id) if answer else call()


@JSON_ANSWER.around(f"{_OUTPUTS}:OutputProcessor", "add_request")
def claim_the_scores(call: Call, outputs: Any, request: Any) -> None:
    """Names the answer that a request's scores belong to."""
    call()
    if (answer := _answer()) and (scores := answer.prompts.get(request.external_req_id)):
        processor = outputs.request_states[request.request_id].logprobs_processor
        processor.prompt_logprobs = scores.claim(len(processor.prompt_logprobs))


@JSON_ANSWER.around(_LOGPROBS, "_update_prompt_logprobs")
def keep_the_arrays(call: Call, processor: Any, prompt_logprobs_tensors: Any) -> None:
    """Keeps a claimed prompt's scores as arrays."""
    from .scores import Claim

    if isinstance(claim := processor.prompt_logprobs, Claim):
        claim.scores.keep(prompt_logprobs_tensors, processor.tokenizer)
    else:
        call()


@JSON_ANSWER.around(COMPLETIONS, "_create_completion_logprobs")
def mark_the_echo(
    call: Call,
    serving: Any,
    token_ids: Any,
    top_logprobs: Any,
    num_output_top_logprobs: int,
    *,
    logprob_token_ids: Any = None,
) -> Any:
    """Gives a mark for the `logprobs` of an echoed prompt."""
    if not ((answer := _answer()) and (scores := answer.echoed_in(top_logprobs))):
        return call()
    k = num_output_top_logprobs
    lists_all = logprob_token_ids or (k == -1 and compat.lists_all_for_minus_one())
    return answer.mark_echo(scores, call, token_ids, top_logprobs, None if lists_all else k + 1)
