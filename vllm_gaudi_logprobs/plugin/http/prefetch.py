"""Runs a stream's prompts up to their first output, before the stream's status is sent."""

import asyncio
from collections.abc import Sequence
from contextlib import aclosing
from typing import Any

from ..core.failures import Outputs


class Prefetched:
    """One prompt's outputs."""

    def __init__(self, outputs: Outputs) -> None:
        self._outputs = outputs
        self._first: asyncio.Future[Any] | None = None
        self._reader: asyncio.Future[Any] | None = None  # the task that waits for a later output

    def start(self) -> asyncio.Future[Any]:
        self._first = asyncio.ensure_future(anext(self._outputs))
        return self._first

    async def read(self) -> Outputs:
        async with aclosing(self._outputs):
            output = await (self._first or self._next())
            self._first = None  # or it would keep the scores until the stream ends
            while output is not None:
                yield output
                output = await self._next()

    async def _next(self) -> Any:
        self._reader = asyncio.current_task()
        try:
            return await anext(self._outputs, None)
        finally:
            self._reader = None

    async def close(self) -> None:
        """Aborts the prompt. vLLM leaves a stream that is cut off to the garbage collector."""
        async with aclosing(self._outputs):
            tasks = [task for task in (self._first, self._reader) if task and task.cancel()]
            await asyncio.gather(*tasks, return_exceptions=True)


async def fetch(prompts: Sequence[Prefetched], timeout: float | None, needs_all: bool) -> None:
    """Waits for the first output of all prompts, or of any. Raises the first error until then."""
    firsts = [prompt.start() for prompt in prompts]
    end = asyncio.FIRST_EXCEPTION if needs_all else asyncio.FIRST_COMPLETED
    await asyncio.wait(firsts, timeout=timeout, return_when=end)
    for first in filter(asyncio.Future.done, firsts):
        first.result()
