"""Reads a request's body within limits of size and time, or answers with HTTP 413 or 408."""

import asyncio
import time
from collections.abc import AsyncIterator
from contextlib import suppress
from typing import Any

from fastapi import Request
from fastapi.responses import JSONResponse
from starlette.requests import ClientDisconnect
from starlette.types import Receive, Scope, Send

_DISCARD_SECONDS = 10
UPLOAD_SECONDS = 30
_SLOWEST_UPLOAD = 2**20  # bytes a second; a body gets that much more time for what it has sent


def error(status: int, message: str, headers: dict[str, str] | None = None) -> JSONResponse:
    return JSONResponse(_error_body(status, message), status, headers)


def _error_body(status: int, message: str) -> dict[str, Any]:
    kind = "BadRequestError" if status < 500 else "ServiceUnavailableError"
    return {"error": {"message": message, "type": kind, "param": None, "code": status}}


class TooLarge(JSONResponse):
    def __init__(self, limit: int, unread: AsyncIterator[bytes]) -> None:
        message = (
            f"the body: it has more than {limit} bytes, which no valid request needs with this "
            "server's --max-model-len and --max-logprobs. A request has one prompt."
        )
        super().__init__(_error_body(413, message), 413)
        self._unread = unread

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        await send({"type": "http.response.start", "status": 413, "headers": self.raw_headers})
        await send({"type": "http.response.body", "body": self.body, "more_body": True})
        # Most clients read only once they have sent everything. If the connection closed before
        # that, they would report a broken pipe in place of this answer.
        with suppress(asyncio.TimeoutError, ClientDisconnect):
            await asyncio.wait_for(self._discard_the_rest(), _DISCARD_SECONDS)
        await send({"type": "http.response.body"})

    async def _discard_the_rest(self) -> None:
        async for _ in self._unread:
            pass


async def read(request: Request, limit: int) -> bytearray | JSONResponse:
    body, chunks, waited = bytearray(), request.stream(), 0.0
    if int(request.headers.get("content-length", 0)) > limit:
        return TooLarge(limit, chunks)
    while len(body) <= limit:  # a chunked body states no length
        left = UPLOAD_SECONDS + len(body) / _SLOWEST_UPLOAD - waited
        reading = asyncio.ensure_future(anext(chunks, None))
        try:
            waited += await _wait_for(reading, min(left, UPLOAD_SECONDS))
        finally:
            has_stalled = reading.cancel()
        if has_stalled:
            message = f"the body: it stalled after {len(body)} bytes. Send it again."
            return error(408, message, {"Connection": "close"})
        if (chunk := reading.result()) is None:
            return body
        body += chunk
    return TooLarge(limit, chunks)


async def _wait_for(reading: asyncio.Future[Any], seconds: float) -> float:
    """Returns the time waited. While the event loop is held up, the client's clock stands still."""
    waited, tick = 0.0, UPLOAD_SECONDS / 30
    while waited < seconds and not reading.done():
        start = time.monotonic()
        await asyncio.wait([reading], timeout=tick)
        waited += min(time.monotonic() - start, tick)
    return waited
