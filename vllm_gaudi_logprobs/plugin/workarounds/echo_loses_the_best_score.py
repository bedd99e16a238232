"""In a completion's `top_logprobs`, a token overwrites a better one that has the same text.

The parts of a character all decode to the same mark, so emoji and Japanese meet this often.
"""

from typing import Any

from ..hooks import Original, around


def patch(module: Any) -> None:
    around(module.OpenAIServingCompletion, "_create_completion_logprobs")(_keep_the_best)


def _keep_the_best(
    create: Original,
    serving: Any,
    token_ids: Any,
    top_logprobs: Any,
    num_output_top_logprobs: int,
    *args: Any,
    **kwargs: Any,
) -> Any:
    result = create(serving, token_ids, top_logprobs, num_output_top_logprobs, *args, **kwargs)
    most = None if kwargs.get("logprob_token_ids") else num_output_top_logprobs + 1
    for token_id, by_id, by_text in zip(token_ids, top_logprobs, result.top_logprobs, strict=False):
        if by_text and len(by_text) < min(len(by_id), most or len(by_id)):
            # The last of each text wins, so vLLM's own code gives the best if it comes last.
            listed = dict(list(by_id.items())[:most]) | {token_id: by_id[token_id]}
            rising = dict(sorted(listed.items(), key=lambda item: item[1].logprob))
            (best,) = create(
                serving, [token_id], [rising], len(rising), *args, **kwargs
            ).top_logprobs
            by_text.update({text: best[text] for text in by_text})
    return result
