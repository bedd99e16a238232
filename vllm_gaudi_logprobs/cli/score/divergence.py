"""How far a model's distribution is from a saved one, at each token."""

from dataclasses import replace

import numpy as np

from .outcomes import Array, Scores

_LEAST_REST = 1e-5  # one minus a sum of fp32 probabilities is noise below this
LARGEST_TIE = 4  # more tokens than this at the top are no prediction


def compared(scores: Scores, chosen: Array, saved: Scores, head_size: int | None) -> Scores:
    """`chosen` has this model's logprobs for the saved top ids, with NaN for unknown ones."""
    saved_ids, saved_logprobs = saved.top_token_ids, saved.top_logprobs
    if head_size:
        # Sizes of one family pad their heads differently. An id that only the saved model has is
        # such padding, and joins the bucket of all other tokens.
        saved_logprobs = np.where(saved_ids < head_size, saved_logprobs, -np.inf)
    ceiling = scores.top_logprobs[:, -1:]
    # In bf16 two tokens often tie for the top, and either may be listed first. A tie is known to be
    # small only if a worse token is listed after it.
    best = scores.top_logprobs[:, 0]
    is_small = scores.top_logprobs[:, : LARGEST_TIE + 1][:, -1] < best
    agrees = (scores.top_token_ids[:, 0] == saved_ids[:, 0]) | (is_small & (chosen[:, 0] >= best))
    return replace(scores, kl=lower_bound(saved_logprobs, chosen, ceiling), top1_agrees=agrees)


def lower_bound(saved: Array, chosen: Array, ceiling: Array) -> Array:
    """KL(saved || this model) over the saved ids and one bucket for all other tokens.

    No term of the sum is negative, so a term that is unknown can be replaced by its least value.
    An id whose logprob is unknown was outside this model's top k, so it is at most `ceiling`.
    """
    unknown = np.isnan(chosen)
    log_p = saved.astype(np.float64)
    log_q = np.where(unknown, np.minimum(log_p, ceiling), chosen)
    rests = (np.log(np.maximum(1 - np.exp(x).sum(-1), _LEAST_REST)) for x in (log_p, log_q))
    rest = np.where(unknown.any(-1), 0, _terms(*rests))
    return np.asarray(_terms(log_p, log_q).sum(-1) + rest, np.float32)


def _terms(log_p: Array, log_q: Array) -> Array:
    """p log(p / q) - p + q. Over a whole distribution, the last two cancel."""
    p, q = np.exp(log_p), np.exp(log_q)
    log_ratio = np.subtract(log_p, log_q, out=np.zeros_like(p), where=p > 0)
    return np.asarray(np.maximum(p * log_ratio - p + q, 0))
