"""Refuses a request in the front end when it is known beforehand that it cannot be served."""

from typing import Any

from ... import settings
from ...scoring.params import ScoringParams
from ..patching.hooks import Call
from ..wire.extra_args import scoring_params_of
from .refusal import NEEDS_A_WHOLE_PROMPT, Refusal


def admit(call: Call, processor: Any) -> Any:
    """Refuses a scored request that cannot be served."""
    request, vocab_size = call(), processor.model_config.get_vocab_size()
    if scoring := scoring_params_of(request.sampling_params, vocab_size):
        if why := _why_invalid(processor, request, vocab_size):
            raise Refusal(why, request=request)
        check_size(scoring, len(request.prompt_token_ids), request.sampling_params.n, request)
    return request


def _why_invalid(processor: Any, request: Any, vocab_size: int) -> str | None:
    if getattr(processor.cache_config, "kv_sharing_fast_prefill", False):
        return "prompt_logprobs needs the rows that --kv-sharing-fast-prefill skips."
    if (prompt := request.prompt_token_ids) is None:
        return "prompt_logprobs needs a prompt of text or token ids, not of embeddings."
    if request.resumable:
        return NEEDS_A_WHOLE_PROMPT
    if min(prompt, default=0) < 0:  # it would come back as a target, and crash the detokenizer
        return f"prompt_logprobs cannot score the negative token id {min(prompt)}."
    # vLLM holds these ids against the tokenizer, which may have more than the model.
    if max(request.sampling_params.allowed_token_ids or [0]) >= vocab_size:
        return f"allowed_token_ids must be less than {vocab_size} for this model."
    return None


def check_size(scoring: ScoringParams, length: int, n: int = 1, request: Any = None) -> None:
    size_mb, limit_mb = n * scoring.megabytes(length), settings.load().max_host_mb
    if size_mb > limit_mb:  # each of the n samples has a copy
        raise Refusal(
            f"prompt_logprobs={scoring.k} for {length} tokens and n={n} needs {size_mb:.1f} MiB "
            f"of host memory, but {settings.MAX_HOST_MB} is {limit_mb}. "
            "Ask for fewer logprobs, send a shorter prompt, or raise that setting.",
            "max_host_mb",
            request,
        )
