"""Takes vLLM's answer on its way out, and sends it with the scores filled in."""

import itertools
from contextlib import closing, suppress

from starlette.types import ASGIApp, Message, Receive, Scope, Send

from ... import settings
from ..http import request as http
from ..http.pacing import PacedResponse, Parts, Stalled, in_turns, send_in_time
from ..patching import compat
from .answer import JsonAnswer, current

_ROUTES = ("/v1/completions", "/v1/chat/completions", "/inference/v1/generate")
_LEAST_BYTES, _MOST_BYTES = 2**16, 2**18  # of one write


class Middleware:
    def __init__(self, app: ASGIApp) -> None:
        self._app = app

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        current.set(None)  # uvicorn may start a request in the context of the one before it
        within = http.current.get()
        if not (within and scope.get("path", "").endswith(_ROUTES)):
            return await self._app(scope, receive, send)
        within.max_entries = settings.load().max_entries
        answer = JsonAnswer(within)
        held: list[Message] = []

        async def take(message: Message) -> None:
            if answer.prompts and not answer.is_streamed:
                held.append(message)
            elif answer.prompts and answer.has_marks(message.get("body", b"")):
                with closing(_joined(answer.fill(message["body"]))) as parts:
                    async for part in in_turns(parts):
                        await send_in_time(send, {**message, "body": part})
            elif answer.holds_scores:
                await send_in_time(send, message)
            else:
                await send(message)

        token = current.set(answer)
        try:
            with suppress(Stalled):
                await self._app(scope, receive, take)
            if held:
                await _send_whole(answer, held, scope, receive, send)
        finally:
            current.reset(token)
            answer.close()


async def _send_whole(
    answer: JsonAnswer, held: list[Message], scope: Scope, receive: Receive, send: Send
) -> None:
    start, body = held[0], b"".join(message.get("body", b"") for message in held)
    held.clear()
    # vLLM answers `null` to a client that has hung up.
    if start["status"] == 200 and body != b"null" and answer.lacks_marks(body):
        raise compat.generation_error(
            "This vLLM has changed the form of its answer. Upgrade vllm-gaudi-logprobs."
        )
    headers = [pair for pair in start["headers"] if pair[0] != b"content-length"]
    with closing(_joined(answer.fill(body))) as parts:
        first = next(parts)
        if len(first) < _LEAST_BYTES:  # that is all
            await send({**start, "headers": [(b"content-length", b"%d" % len(first)), *headers]})
            return await send({"type": "http.response.body", "body": first})
        response = PacedResponse(part for part in itertools.chain([first], parts))
        response.status_code, response.raw_headers = start["status"], headers
        await response(scope, receive, send)


def _joined(parts: Parts) -> Parts:
    """Joins small parts, since each write has a cost, and cuts large ones, as it has a deadline."""
    held = b""
    with closing(parts):
        for part in parts:
            held += part
            if len(held) >= _LEAST_BYTES:
                yield from (held[at : at + _MOST_BYTES] for at in range(0, len(held), _MOST_BYTES))
                held = b""
    yield held
