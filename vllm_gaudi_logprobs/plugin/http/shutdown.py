"""Tells the requests that wait for the budget when their engine begins to shut down.

vLLM finishes only the requests that have reached the engine, and may never answer a later one.
It shuts an engine down from another thread, and also while Python exits, when no import works.
"""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any
from weakref import WeakSet

from ..patching.hooks import Call

# An engine is known by its input processor, which a client that stands for the engine has too.
_stopping: WeakSet[Any] = WeakSet()
_listeners: dict[Callable[[], object], Any] = {}  # each with its engine


def tell_those_that_wait(call: Call, engine: Any) -> Any:
    """Has the requests that wait for the budget answered at once when the engine shuts down."""
    if hasattr(engine, "input_processor"):  # an engine that failed to start may have none
        _stopping.add(engine.input_processor)
        for listener, its_engine in _listeners.copy().items():
            if has_begun(its_engine):
                listener()
    return call()


def has_begun(engine: Any) -> bool:
    return engine.input_processor in _stopping


@contextmanager
def listening(engine: Any, listener: Callable[[], object]) -> Iterator[None]:
    """The listener may be called from any thread, and is called now if the shutdown has begun."""
    _listeners[listener] = engine
    try:
        if has_begun(engine):
            listener()
        yield
    finally:
        del _listeners[listener]
