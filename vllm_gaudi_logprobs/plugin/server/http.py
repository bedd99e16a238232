"""Tells hooks on `AsyncLLM.generate` which HTTP request, if any, a scored prompt belongs to.

Every route goes through that method. A program that calls it directly gets vLLM's own behaviour.
"""

from collections.abc import AsyncGenerator, Awaitable, Callable
from contextvars import ContextVar
from dataclasses import dataclass
from functools import partial
from typing import Any

from ...scoring.ask import Ask
from ..asks import ask_of
from ..hooks import Original, around
from ..seams import Engine, Routers

Outputs = AsyncGenerator[Any, None]


@dataclass
class HttpRequest:
    entries: int = 0  # over all of its prompts so far


@dataclass(frozen=True)
class Scored:
    """One prompt that asks for scores."""

    within: HttpRequest
    ask: Ask
    rows: int
    params: Any


before_scrape: list[Callable[[], Awaitable[None]]] = []
_current: ContextVar[HttpRequest | None] = ContextVar("http_request", default=None)


def patch(module: Routers) -> None:
    @around(module, "register_vllm_serve_api_routers")
    def register(register: Original, app: Any, *args: Any, **kwargs: Any) -> Any:
        app.add_middleware(_Middleware)
        return register(app, *args, **kwargs)


def around_scoring(
    engine_class: type, hook: Callable[[Scored, Callable[[], Outputs]], Outputs]
) -> None:
    """The hook gets the prompt, and a function that makes the generator of its outputs."""

    @around(engine_class, "generate")
    def generate(
        generate: Original, engine: Engine, prompt: Any, sampling_params: Any, *args: Any, **kw: Any
    ) -> Outputs:
        outputs = partial(generate, engine, prompt, sampling_params, *args, **kw)
        within = _current.get()
        if within and (ask := ask_of(sampling_params, engine.model_config.get_vocab_size())):
            rows = len(ask.positions(_length(prompt)))
            return hook(Scored(within, ask, rows, sampling_params), outputs)
        return outputs()  # type: ignore[no-any-return]


def _length(prompt: Any) -> int:
    """vLLM's routes have tokenized it by now."""
    fields = prompt.get("decoder_prompt", prompt) if isinstance(prompt, dict) else {}
    return len(fields.get("prompt_token_ids", ()))


class _Middleware:
    def __init__(self, app: Any) -> None:
        self._app = app

    async def __call__(self, scope: dict[str, Any], receive: Any, send: Any) -> None:
        if scope.get("path", "").rstrip("/").endswith("/metrics"):
            for refresh in before_scrape:
                await refresh()
        token = _current.set(HttpRequest())
        try:
            await self._app(scope, receive, send)
        finally:
            _current.reset(token)
