"""In a completion's `top_logprobs`, a token overwrites a better one that has the same text.

The parts of a character all decode to the same mark, so emoji and Japanese meet this often.
"""

from typing import Any

from ...patching import compat
from ...patching.hooks import Call
from ...patching.seams import COMPLETIONS
from .. import Fault

FAULT = Fault(
    "echo_loses_the_best_score",
    "`top_logprobs` may hold a wrong score where two tokens have the same text",
    {
        "vllm.entrypoints.openai.completion.protocol:CompletionLogProbs": "top_logprobs",
        "vllm.logprobs:Logprob": "logprob",
    },
    is_needed=lambda: compat.is_before(0, 35),
    upstream="vLLM 0.35",
)


@FAULT.around(COMPLETIONS, "_create_completion_logprobs")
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
