"""Raises `ScoringError` for a prompt that got no scores, so that nobody takes it for a result."""

from collections.abc import AsyncGenerator, Collection
from contextlib import aclosing
from typing import Any

from ...errors import ScoringError
from ..patching.hooks import Call
from ..wire import extra_args

Outputs = AsyncGenerator[Any, None]  # of vLLM's `RequestOutput`

# A pause, a sleep or a shutdown aborts a request. Scores come with a sample's first token.
ENDED_EARLY = "The request ended early (abort). Send it again."
_ENDED_BY_VLLM = "The request gets no prompt logprobs: vLLM ended it with an error. See its log."


def raise_after_the_batch(call: Call, llm: Any) -> Any:
    """Makes `LLM` raise `ScoringError` if a prompt of the batch got no scores."""
    outputs = call()
    failed = [index for index, output in enumerate(outputs) if _is_ours(output) and _cause(output)]
    if failed:
        first = outputs[failed[0]]
        raise ScoringError(
            f"{_cause(first)} That is request {first.request_id!r}, the prompt at index "
            f"{failed[0]}. In all, {len(failed)} of {len(outputs)} prompts failed; this error's "
            "`outputs` has every prompt's output.",
            outputs,
        )
    return outputs


def raise_for_one_request(call: Call, engine: Any, prompt: Any, sampling_params: Any) -> Any:
    """Makes `AsyncLLM.generate` raise `ScoringError` if its prompt gets no scores."""
    is_scored = extra_args.scoring_params_of(sampling_params, engine.model_config.get_vocab_size())
    return _checked(call()) if is_scored else call()


async def _checked(outputs: Outputs) -> Outputs:
    scored_samples: set[int] = set()
    async with aclosing(outputs):
        async for output in outputs:
            if cause := _cause(output, scored_samples):
                raise ScoringError(f"{cause} That is request {output.request_id!r}.", [output])
            scored_samples.update(sample.index for sample in output.outputs if sample.token_ids)
            yield output


def label_of(output: Any) -> str:
    """vLLM passes on the label of only the last of n samples, and that sample may be sound."""
    return str((output.kv_transfer_params or {}).get(extra_args.FAILURE_KEY, "unknown"))


def _is_ours(output: Any) -> bool:
    """An unscored request may end in an error of vLLM's own, and a pooling one has no samples."""
    if not hasattr(output, "prompt_logprobs"):
        return False
    return output.prompt_logprobs is not None or label_of(output) != "unknown"


def _cause(output: Any, scored_samples: Collection[int] = ()) -> str | None:
    """`scored_samples` got their scores in an earlier output of the same request."""
    for sample in output.outputs:
        if sample.finish_reason == "error" and isinstance(sample.stop_reason, str):
            return sample.stop_reason
        has_scores = sample.token_ids or sample.index in scored_samples
        if sample.finish_reason in ("abort", "error") and not has_scores:
            return ENDED_EARLY if sample.finish_reason == "abort" else _ENDED_BY_VLLM
    return None
