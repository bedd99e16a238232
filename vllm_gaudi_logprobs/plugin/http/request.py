"""The HTTP request that a hook is running for, from its first byte to its answer's last."""

import json
from contextvars import ContextVar
from typing import Any

from starlette.datastructures import Headers
from starlette.types import ASGIApp, Message, Receive, Scope, Send

from ..patching.hooks import Call
from . import metrics, pacing
from .batch import Batch

# The batches that the running task has opened, after those of the tasks that started it.
_opened: ContextVar[tuple[Batch, ...]] = ContextVar("opened_batches", default=())


class HttpRequest:
    def __init__(self, send: Send) -> None:
        self.answer: Batch | None = None  # the prompts that vLLM's own route answers with
        self.is_over = False
        self._send = send
        self._batches: set[Batch] = set()  # those that are not released
        self._is_event_stream = False

    def open(self, batch: Batch) -> None:
        """The next prompts of the running task go into this batch."""
        # A batch must not wait for a reservation that ends only after the batch's own caller goes
        # on. That is one of this task or of a task that started it, or one of a stream, whose
        # reader runs in another task.
        held = [it for it in _opened.get() if it in self._batches]
        batch.may_wait = not (held or any(it.is_held_until_read for it in self._batches))
        batch.on_release = self._batches.discard
        self._batches.add(batch)
        _opened.set((*held, batch))

    def batch_in_hand(self) -> Batch:
        batch = next(reversed(_opened.get()), None)
        if batch is None or batch.is_started or batch not in self._batches:
            self.open(batch := Batch())
        return batch

    async def serve(self, app: ASGIApp, scope: Scope, receive: Receive) -> None:
        try:
            try:
                await app(scope, receive, self._forward)
                if self.answer:
                    await self.answer.finish(scope, receive, self._send_in_time)
            finally:
                await self._close()
        except pacing.Stalled as stalled:
            # The server closes a connection whose answer is unfinished, but a middleware function
            # outside this one finishes it. The blank line ends an event that was cut.
            if self._is_event_stream:
                error = {"message": str(stalled), "type": "RequestTimeoutError", "code": 408}
                event = f"\n\ndata: {json.dumps({'error': error})}\n\n".encode()
                await self._send({"type": "http.response.body", "body": event, "more_body": True})

    async def _forward(self, message: Message) -> None:
        if self.answer:
            await self.answer.forward(message, self._send_in_time)
        else:
            await self._send_in_time(message)

    async def _send_in_time(self, message: Message) -> None:
        """There is a deadline only while the request holds a reservation."""
        if message["type"] == "http.response.body" and not message.get("more_body"):
            self.is_over = True
        await (pacing.send_in_time(self._send, message) if self._batches else self._send(message))
        if message["type"] == "http.response.start":
            content_type = Headers(raw=list(message.get("headers", ()))).get("content-type", "")
            self._is_event_stream = content_type.startswith("text/event-stream")

    async def _close(self) -> None:
        self.is_over = True
        for batch in list(self._batches):
            batch.release()
        answer, self.answer = self.answer, None
        while answer and answer.streams:
            await answer.streams.pop().close()


_current: ContextVar[HttpRequest] = ContextVar("http_request")


def current_request() -> HttpRequest | None:
    """A context outlives its request in a task that a route starts, and in a pipelined request."""
    request = _current.get(None)
    return None if request is None or request.is_over else request


class Middleware:
    def __init__(self, app: ASGIApp) -> None:
        self._app = app

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        if scope["type"] != "http":  # the app's lifespan, or a WebSocket
            return await self._app(scope, receive, send)
        if scope["path"].rstrip("/").endswith("/metrics"):
            await metrics.before_scrape()
        token = _current.set(request := HttpRequest(send))
        try:
            await request.serve(self._app, scope, receive)
        finally:
            _current.reset(token)


def add_the_middleware(call: Call, app: Any) -> Any:
    """Tells our other hooks which HTTP request they are running for, and sends its answer."""
    app.add_middleware(Middleware)  # the first to be added is the first to see an answer
    return call()
