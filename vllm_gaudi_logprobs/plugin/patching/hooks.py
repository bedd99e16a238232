"""Two ways to put our code around a method of upstream."""

import functools
import inspect
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any

Call = Callable[..., Any]


def wrap(owner: object, name: str, hook: Call, *state: Any) -> None:
    """Replaces a method with the hook.

    The hook gets `call`, any `state`, and as many of the leading arguments as it names. `call()`
    runs the original with all its arguments, so upstream may add more; `call(name=value)` changes
    one.
    """
    original = getattr(owner, name)
    wanted = list(inspect.signature(hook).parameters.values())[1 + len(state) :]
    names = [each.name for each in wanted if each.kind is not each.KEYWORD_ONLY]
    keywords = [each.name for each in wanted]

    @functools.wraps(original)
    def hooked(*args: Any, **kwargs: Any) -> Any:
        def call(**changes: Any) -> Any:
            leading = [changes.pop(key, arg) for key, arg in zip(names, args, strict=False)]
            return original(*leading, *args[len(names) :], **{**kwargs, **changes})

        named = {key: kwargs[key] for key in keywords if key in kwargs}
        return hook(call, *state, *args[: len(names)], **named)

    setattr(owner, name, hooked)


@contextmanager
def shadowed(instance: object, name: str, method: Call) -> Iterator[None]:
    """Hides a method of the instance's class for a while."""
    setattr(instance, name, method)
    try:
        yield
    finally:
        delattr(instance, name)
