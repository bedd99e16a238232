"""Turns a failed result into HTTP 500, or a stream's error event, with its cause.

vLLM's routes say only "Internal server error", and some of them overlook an output with no token.
"""

import importlib
from contextlib import aclosing
from typing import Any

from ...scoring.failure import Failure
from ..seams import COMPLETIONS, ErrorTypes
from .http import Outputs, around_scoring


def patch(module: Any) -> None:
    # The inner generator is made at once, so that a refusal comes before a stream starts.
    around_scoring(module.AsyncLLM, lambda prompt, outputs: _raise_failures(outputs()))


def failure_of(output: Any) -> Failure | None:
    failed = (sample for sample in output.outputs if sample.finish_reason == "error")
    return next(filter(None, (Failure.of(sample.stop_reason) for sample in failed)), None)


async def _raise_failures(outputs: Outputs) -> Outputs:
    async with aclosing(outputs):
        async for output in outputs:
            if failure := failure_of(output):
                # The class moves between releases, but this module always imports it.
                types: ErrorTypes = importlib.import_module(COMPLETIONS)
                raise types.GenerationError(failure.message)
            yield output
