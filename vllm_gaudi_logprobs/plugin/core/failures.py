"""Raises `ScoringError` for a prompt that got no scores, so that nobody takes it for a result."""

from collections.abc import AsyncGenerator, Sequence
from contextlib import aclosing
from typing import Any

from ... import ScoringError
from ..wire import extra_args

Outputs = AsyncGenerator[Any, None]


def check_batch(outputs: Sequence[Any]) -> None:
    failed = [index for index, output in enumerate(outputs) if _is_ours(output) and _cause(output)]
    if failed:
        first = outputs[failed[0]]
        raise ScoringError(
            f"{_cause(first)} That is request {first.request_id!r}, the prompt at index "
            f"{failed[0]}. In all, {len(failed)} of {len(outputs)} prompts failed; this error's "
            "`outputs` has every prompt's output.",
            outputs,
        )


async def check_stream(outputs: Outputs) -> Outputs:
    """The outputs are those of one scored request."""
    async with aclosing(outputs):
        async for output in outputs:
            if cause := _cause(output):
                raise ScoringError(f"{cause} That is request {output.request_id!r}.", [output])
            yield output


def label_of(output: Any) -> str:
    """vLLM passes on the label of only the last of n samples, and that sample may be sound."""
    return str((output.kv_transfer_params or {}).get(extra_args.FAILURE_KEY, "unknown"))


def _is_ours(output: Any) -> bool:
    """An unscored request may end in an error of vLLM's own, and a pooling one has no samples."""
    if not hasattr(output, "prompt_logprobs"):
        return False
    return output.prompt_logprobs is not None or label_of(output) != "unknown"


def _cause(output: Any) -> str | None:
    reasons = (sample.stop_reason for sample in output.outputs if sample.finish_reason == "error")
    return next((reason for reason in reasons if isinstance(reason, str)), None)
