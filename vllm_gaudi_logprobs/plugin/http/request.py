"""Tells our hooks which HTTP request, if any, they are running for."""

from collections.abc import Awaitable, Callable
from contextvars import ContextVar
from dataclasses import dataclass, field
from typing import Any

from ... import settings
from .prefetch import Prefetched


@dataclass
class HttpRequest:
    prompts: int = 0  # the scored ones so far
    entries: int = 0  # over all of its prompts so far
    max_entries: int = field(default_factory=settings.max_object_entries)
    is_refused: bool = False
    # One for each scored prompt, if the answer is streamed.
    streams: list[Prefetched] = field(default_factory=list)

    @property
    def is_too_large(self) -> bool:
        return self.entries > self.max_entries


current: ContextVar[HttpRequest | None] = ContextVar("http_request", default=None)
before_scrape: list[Callable[[], Awaitable[None]]] = []


class Middleware:
    def __init__(self, app: Any) -> None:
        self._app = app

    async def __call__(self, scope: dict[str, Any], receive: Any, send: Any) -> None:
        if scope.get("path", "").rstrip("/").endswith("/metrics"):
            for refresh in before_scrape:
                await refresh()
        token = current.set(request := HttpRequest())
        try:
            await self._app(scope, receive, send)
        finally:
            current.reset(token)
            while request.streams:
                await request.streams.pop().close()
