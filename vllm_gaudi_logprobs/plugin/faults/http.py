"""Faults in vLLM's HTTP routes."""

import functools
from typing import Any

from ..http.feature import CHAT, CHAT_PROTOCOL, COMPLETION_PROTOCOL
from ..patching import compat
from ..patching.drift import source_of
from ..patching.fault import Fault
from ..patching.hooks import Call
from ..patching.seams import BATCH_MODULE, COMPLETIONS

# In a completion's `top_logprobs`, a token overwrites a better one that has the same text. The
# parts of a character all decode to U+FFFD, so emoji and Japanese meet this often.
ECHO = Fault(
    "echo_loses_the_best_score",
    "`top_logprobs` may hold a wrong score where two tokens have the same text",
    {
        f"{COMPLETION_PROTOCOL}:CompletionLogProbs": "top_logprobs",
        "vllm.logprobs:Logprob": "logprob",
    },
    is_needed=lambda: compat.is_before(0, 35),
    upstream="vLLM 0.35",
)


@ECHO.around(COMPLETIONS, "_create_completion_logprobs")
def keep_the_best(
    call: Call,
    serving: Any,
    token_ids: Any,
    top_logprobs: Any,
    num_output_top_logprobs: int,
    *,
    logprob_token_ids: Any = None,
) -> Any:
    """Gives each text in `top_logprobs` the best score among its tokens."""
    result = call()
    most = (
        None if logprob_token_ids or num_output_top_logprobs == -1 else num_output_top_logprobs + 1
    )
    for token_id, by_id, by_text in zip(token_ids, top_logprobs, result.top_logprobs, strict=False):
        if by_text and len(by_text) < min(len(by_id), most or len(by_id)):
            # The last of each text wins, so vLLM's own code gives the best if it comes last.
            listed = dict(list(by_id.items())[:most]) | {token_id: by_id[token_id]}
            rising = dict(sorted(listed.items(), key=lambda item: item[1].logprob))
            (best,) = call(
                token_ids=[token_id], top_logprobs=[rising], num_output_top_logprobs=len(rising)
            ).top_logprobs
            by_text.update({text: best[text] for text in by_text})
    return result


# Two options leave vLLM's routes without the logprobs that they assert to be there. Beam search
# scores no prompt, and the runner ignores `logprob_token_ids`. A request that asks for prompt
# logprobs beside either gets an HTTP 400 that names the option.
BARE_500 = Fault(
    "options_give_a_bare_500",
    "beam search or `logprob_token_ids` beside prompt logprobs gives a bare HTTP 500",
    {
        f"{COMPLETION_PROTOCOL}:CompletionRequest": """echo logprobs
            prompt_logprobs use_beam_search""",
        f"{CHAT_PROTOCOL}:ChatCompletionRequest": "echo prompt_logprobs",
    },
)


@BARE_500.around(COMPLETIONS, "render_completion_request")
def check_completion(call: Call, serving: Any, request: Any) -> Any:
    """Refuses beam search or `logprob_token_ids` beside a completion's prompt scores."""
    echoes_scores = request.echo and request.logprobs is not None
    if echoes_scores and request.use_beam_search:
        _refuse("use_beam_search scores no prompt, so it cannot go with echo and logprobs.")
    if echoes_scores or request.prompt_logprobs is not None:
        _check_ids(request)
    return call()


@BARE_500.around(CHAT, "render_chat_request")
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


# /generative_scoring asks for its labels with `logprob_token_ids`. The runner gives the best tokens
# instead, which is enough only if every label is among them. vLLM then blames the labels.
_SCORING_MODULE = "vllm.entrypoints.generate.generative_scoring.serving"
LABELS = Fault(
    "labels_blamed_on_the_vocabulary",
    "/generative_scoring says that valid labels are outside the model's vocabulary",
    is_needed=source_of(_SCORING_MODULE).exists,
)


@LABELS.around(f"{_SCORING_MODULE}:ServingGenerativeScoring", "create_generative_scoring")
async def name_the_true_cause(call: Call, serving: Any) -> Any:
    """Says that the runner ignores `logprob_token_ids`, if labels are missing for that reason."""
    response = await call()
    if "not found in logprobs" in str(dict(response).get("error")) and _runner_ignores_ids():
        _refuse(
            "/generative_scoring needs logprob_token_ids, which vllm-gaudi's runner ignores. To "
            "score chosen ids, use prompt_logprob_token_ids on POST /v1/prompt_logprobs."
        )
    return response


# /v1/chat/completions/batch has no field for prompt scores, but passes `prompt_logprobs` on to the
# engine, and takes `echo` as a request for them too.
_BATCH_MODULE = "vllm.entrypoints.openai.chat_completion.batch_serving"
BATCH_OF_CHATS = Fault(
    "batch_of_chats_drops_the_scores",
    "/v1/chat/completions/batch computes prompt logprobs, and answers without them",
    {f"{CHAT_PROTOCOL}:ChatCompletionRequest": "echo prompt_logprobs"},
    is_needed=lambda: (
        source_of(_BATCH_MODULE).exists()
        and b".prompt_logprobs" not in source_of(_BATCH_MODULE).read_bytes()
    ),
)


@BATCH_OF_CHATS.around(f"{CHAT_PROTOCOL}:BatchChatCompletionRequest", "to_chat_completion_request")
def score_no_chat(call: Call, request: Any) -> Any:
    """Refuses `prompt_logprobs` in a batch of chats, and computes none for its `echo`."""
    chat = call()
    if chat.prompt_logprobs is not None:
        _refuse(
            "prompt_logprobs: /v1/chat/completions/batch cannot return them. Send each "
            "conversation to /v1/chat/completions."
        )
    # The route takes the echo of the text from the batch's own `echo`.
    return chat.model_copy(update={"echo": False}) if chat.echo else chat


@functools.cache
def _runner_ignores_ids() -> bool:
    """A runner cannot serve an option that it never reads. Its results use the same name."""
    files = source_of(BATCH_MODULE).parent.glob("*.py")
    return not any(b"params.logprob_token_ids" in path.read_bytes() for path in files)


def _refuse(message: str) -> None:
    from ..core.refusal import Refusal
    from ..http.metrics import counted

    raise counted(Refusal(message))
