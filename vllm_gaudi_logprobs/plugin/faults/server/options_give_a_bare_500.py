"""Two options leave vLLM's routes without the logprobs that they assert to be there.

Beam search scores no prompt, and the runner ignores `logprob_token_ids`. A request that asks for
prompt logprobs beside either gets an HTTP 400 that names the option.
"""

import functools
from typing import Any

from ...http.feature import CHAT
from ...patching.drift import source_of
from ...patching.hooks import Call
from ...patching.seams import BATCH_MODULE, COMPLETIONS
from .. import Fault

FAULT = Fault(
    "options_give_a_bare_500",
    "beam search or `logprob_token_ids` beside prompt logprobs gives a bare HTTP 500",
    {
        "vllm.entrypoints.openai.completion.protocol:CompletionRequest": """echo logprobs
            prompt_logprobs use_beam_search""",
        "vllm.entrypoints.openai.chat_completion.protocol:ChatCompletionRequest": """echo
            prompt_logprobs""",
    },
)


@FAULT.around(COMPLETIONS, "render_completion_request")
def check_completion(call: Call, serving: Any, request: Any) -> Any:
    """Refuses beam search or `logprob_token_ids` beside a completion's prompt scores."""
    echoes_scores = request.echo and request.logprobs is not None
    if echoes_scores and request.use_beam_search:
        _refuse("use_beam_search scores no prompt, so it cannot go with echo and logprobs.")
    if echoes_scores or request.prompt_logprobs is not None:
        _check_ids(request)
    return call()


@FAULT.around(CHAT, "render_chat_request")
def check_chat(call: Call, serving: Any, request: Any) -> Any:
    """Refuses `logprob_token_ids` beside a chat's prompt scores."""
    if request.echo or request.prompt_logprobs is not None:
        _check_ids(request)
    return call()


def _check_ids(request: Any) -> None:
    if dict(request).get("logprob_token_ids") and _runner_ignores_ids():
        _refuse(
            "logprob_token_ids is not supported by vllm-gaudi's runner. For a prompt, use "
            "prompt_logprob_token_ids on POST /v1/prompt_logprobs."
        )


@functools.cache
def _runner_ignores_ids() -> bool:
    """A runner cannot serve an option that it never reads. Its results use the same name."""
    files = source_of(BATCH_MODULE).parent.glob("*.py")
    return not any(b"params.logprob_token_ids" in path.read_bytes() for path in files)


def _refuse(message: str) -> None:
    from ...core.refusal import Refusal
    from ...http.metrics import counting_refusals

    with counting_refusals():
        raise Refusal(message)
