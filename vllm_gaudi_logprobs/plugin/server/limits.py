"""Bounds the Python objects that one HTTP request can make the API server build.

A route makes the generators of all its prompts before it starts any, and before it starts a
stream. So a refusal here is an HTTP 400, with nothing computed.
"""

from collections.abc import Callable
from typing import Any

from ... import settings
from ..asks import wants_arrays
from .admission import Refused
from .http import Outputs, Scored, around_scoring


def patch(module: Any) -> None:
    around_scoring(module.AsyncLLM, _limit)


def _limit(prompt: Scored, outputs: Callable[[], Outputs]) -> Outputs:
    if prompt.params.prompt_logprobs is not None and not wants_arrays(prompt.params):
        prompt.within.entries += prompt.rows * (prompt.ask.k + 1) * prompt.params.n
        if prompt.within.entries > (limit := settings.load().max_entries):
            raise Refused(
                f"The request asks for at least {prompt.within.entries} prompt logprob entries "
                f"(positions x (k + 1) x n, over all prompts), but {settings.MAX_ENTRIES} is "
                f"{limit}. Ask for less, or use POST /v1/prompt_logprobs, which returns arrays.",
                "max_entries",
            )
    return outputs()
