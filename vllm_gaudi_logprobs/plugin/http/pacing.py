"""Writes a long answer bit by bit, as fast as its client reads, while other requests are served."""

import asyncio
import functools
import time
from collections.abc import AsyncIterator, Generator, Iterator
from contextlib import closing, suppress
from typing import TypeVar

import anyio
from starlette.responses import StreamingResponse
from starlette.types import Message, Send

from ...log import report

STALL_SECONDS = 60
_SLICE_SECONDS = 0.005

T = TypeVar("T")
Parts = Generator[bytes, None, None]


class Stalled(Exception):
    """The client has stopped reading, so its answer stays unfinished."""


async def paced(steps: Iterator[T]) -> AsyncIterator[T]:
    """Lets the event loop run after each few milliseconds of work.

    Only one answer is resumed in each round of the loop, however many are being written.
    """
    worked, resumed = 0.0, time.perf_counter()
    for step in steps:
        worked += time.perf_counter() - resumed
        yield step
        if worked > _SLICE_SECONDS:
            worked = 0.0
            async with _queue(asyncio.get_running_loop()):
                await asyncio.sleep(0)
        resumed = time.perf_counter()


@functools.lru_cache(1)
def _queue(loop: asyncio.AbstractEventLoop) -> asyncio.Lock:
    return asyncio.Lock()


async def send_in_time(send: Send, message: Message) -> None:
    with anyio.move_on_after(STALL_SECONDS):
        return await send(message)
    why = f"a client read nothing of its scores for {STALL_SECONDS} s, so they are dropped."
    report("a client stopped reading", why)
    raise Stalled(f"The answer is cut off: {why}")


class PacedResponse(StreamingResponse):
    """JSON. It ends early if the client hangs up or stalls."""

    def __init__(self, parts: Parts, length: int | None = None) -> None:
        headers = {} if length is None else {"content-length": str(length)}
        super().__init__(paced(parts), headers=headers, media_type="application/json")
        self._parts = parts

    async def stream_response(self, send: Send) -> None:
        # Closing frees the arrays now, and not at some later garbage collection.
        with closing(self._parts), suppress(Stalled):
            await super().stream_response(send)
