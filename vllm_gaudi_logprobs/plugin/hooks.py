"""Ways to put our code around the host's."""

import functools
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any, TypeVar

Hook = TypeVar("Hook", bound=Callable[..., Any])
Original = Callable[..., Any]


def around(owner: object, name: str) -> Callable[[Hook], Hook]:
    """Replaces a method with the hook, which gets the original as its first argument."""

    def install(hook: Hook) -> Hook:
        original = getattr(owner, name)

        @functools.wraps(original)
        def hooked(*args: Any, **kwargs: Any) -> Any:
            return hook(original, *args, **kwargs)

        setattr(owner, name, hooked)
        return hook

    return install


def after_init(owner: type) -> Callable[[Hook], Hook]:
    """Calls the hook with each new instance of the class."""

    def install(hook: Hook) -> Hook:
        @around(owner, "__init__")
        def start(init: Original, instance: Any, *args: Any, **kwargs: Any) -> None:
            init(instance, *args, **kwargs)
            hook(instance)

        return hook

    return install


@contextmanager
def shadowed(instance: object, name: str, method: Original) -> Iterator[None]:
    """Hides a method of the instance's class for a while."""
    setattr(instance, name, method)
    try:
        yield
    finally:
        delattr(instance, name)
