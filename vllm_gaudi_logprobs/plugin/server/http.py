"""Tells our hooks which HTTP request, if any, they are running for."""

from collections.abc import Awaitable, Callable
from contextvars import ContextVar
from dataclasses import dataclass
from typing import Any


@dataclass
class HttpRequest:
    prompts: int = 0  # the scored ones so far
    entries: int = 0  # over all of its prompts so far


current: ContextVar[HttpRequest | None] = ContextVar("http_request", default=None)
before_scrape: list[Callable[[], Awaitable[None]]] = []


class Middleware:
    def __init__(self, app: Any) -> None:
        self._app = app

    async def __call__(self, scope: dict[str, Any], receive: Any, send: Any) -> None:
        if scope.get("path", "").rstrip("/").endswith("/metrics"):
            for refresh in before_scrape:
                await refresh()
        token = current.set(HttpRequest())
        try:
            await self._app(scope, receive, send)
        finally:
            current.reset(token)
