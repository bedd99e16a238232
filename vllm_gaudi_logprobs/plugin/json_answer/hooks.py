"""The hooks that keep a prompt's scores from vLLM's output processor and from its echo."""

from typing import Any

from ..http.request import current_request
from ..patching import compat
from ..patching.hooks import Call
from .answer import JsonAnswer
from .scores import Diversion


def offer_the_class(call: Call, app: Any) -> Any:
    """Has the app's JSON routes answered from arrays, where they are vLLM's own."""
    app.state.gaudi_logprobs_answer_class = JsonAnswer
    return call()


def divert_the_scores(call: Call, outputs: Any, request: Any) -> Any:
    """Names the answer that a request's scores belong to."""
    result = call()
    if (answer := _answer()) and (scores := answer.scores.get(request.external_req_id)):
        processor = outputs.request_states[request.request_id].logprobs_processor
        processor.prompt_logprobs = scores.divert(len(processor.prompt_logprobs))
    return result


def keep_the_arrays(call: Call, processor: Any, prompt_logprobs_tensors: Any) -> Any:
    """Keeps a diverted prompt's scores as arrays."""
    if not isinstance(diversion := processor.prompt_logprobs, Diversion):
        return call()
    return diversion.scores.keep(prompt_logprobs_tensors, processor.tokenizer)


def replace_the_echo(
    call: Call,
    serving: Any,
    token_ids: Any,
    top_logprobs: Any,
    num_output_top_logprobs: int,
    *,
    logprob_token_ids: Any = None,
) -> Any:
    """Gives a placeholder for the `logprobs` of an echoed prompt."""
    if not ((answer := _answer()) and (scores := answer.echoed_in(top_logprobs))):
        return call()
    k = num_output_top_logprobs
    lists_all = logprob_token_ids or (k == -1 and compat.lists_all_for_minus_one())
    return answer.replace_echo(scores, call, token_ids, top_logprobs, None if lists_all else k + 1)


def _answer() -> JsonAnswer | None:
    request = current_request()
    return request.answer if request and isinstance(request.answer, JsonAnswer) else None
