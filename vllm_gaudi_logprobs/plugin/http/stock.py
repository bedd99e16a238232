"""Tells whether vLLM's own code alone lies between the engine and our middleware.

A program around the server may add routes, subclass or patch the serving classes, or wrap the
engine. Its code may read a prompt's scores, so it must get them as vLLM gives them.
"""

import functools
import inspect
from collections.abc import Iterator
from typing import Any

from ...log import logger
from .request import Middleware

# Another route of vLLM's may use a serving class too, and read the scores.
_PATHS = ("/v1/completions", "/v1/chat/completions", "/inference/v1/generate", "/invocations")
_OURS = __name__.partition(".")[0]
_PACKAGES = {_OURS, "vllm", "vllm_gaudi", "fastapi", "model_hosting_container_standards"}
_PACKAGES |= {"abc", "builtins", "contextlib", "functools", "typing", "typing_extensions"}


def is_vllms_own_route(serving: Any, raw_request: Any) -> bool:
    """For a hook on a method of `serving`, while that method's caller is on the stack."""
    for module in _modules_on_the_way(serving, raw_request):
        if module.partition(".")[0] not in _PACKAGES:
            _say_once(module)
            return False
    return True


def _modules_on_the_way(serving: Any, raw_request: Any) -> Iterator[str]:
    """The caller stops at the first foreign module, so a step may rely on the steps before it."""
    frame = inspect.currentframe()
    while frame and frame.f_globals.get("__name__", "").partition(".")[0] == _OURS:
        frame = frame.f_back
    yield frame.f_globals.get("__name__", "") if frame else ""
    scope = getattr(raw_request, "scope", {})
    is_known = "route" in scope and scope["path"].endswith(_PATHS)
    yield type(scope["route"]).__module__ if is_known else "an unknown route"
    innermost = [each.cls for each in raw_request.app.user_middleware][-1:]
    yield _OURS if innermost == [Middleware] else "a middleware inside the plugin's"
    classes = type(serving).__mro__[:-1]
    methods = [method for each in classes for method in vars(each).values()]
    methods += [method for name, method in vars(serving).items() if hasattr(type(serving), name)]
    for function in (scope["endpoint"], serving.engine_client.generate, *methods):
        yield from _modules_of(function)


def _modules_of(function: Any) -> Iterator[str]:
    """Those of a function and of all that it wraps. `functools.wraps` forges `__module__`."""
    while callable(function) and not isinstance(function, type):
        yield getattr(function, "__globals__", {}).get("__name__", type(function).__module__)
        is_partial = isinstance(function, functools.partial)
        function = function.func if is_partial else getattr(function, "__wrapped__", None)


@functools.cache
def _say_once(module: str) -> None:
    logger.info(
        "vllm-gaudi-logprobs: a scored request passes through %s, which may read its scores. So "
        "vLLM builds an object for each, which is slower, and the limit on entries is lower.",
        module,
    )
