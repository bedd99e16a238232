"""Counts the calls of a model's `load_weights`, for a scheduler that is in the worker's process.

A trainer in that process calls the method directly, so the engine never hears of the new weights.
"""

import inspect
from typing import Any

from ..patching.hooks import Call, wrap

loads = 0
_watched: set[type] = set()


def watch(model: Any) -> bool:
    """Returns whether each later call of the model's own `load_weights` will be counted."""
    # A part of the model may have a `load_weights` of its own, and a trainer may call that.
    for owner in {owner for layer in model.modules() for owner in type(layer).__mro__} - _watched:
        if inspect.isfunction(vars(owner).get("load_weights")):
            _watched.add(owner)
            wrap(owner, "load_weights", _count)
    if "load_weights" in vars(model):  # an operator's patch, which may hold the unwrapped method
        wrap(model, "load_weights", _count)
        return True
    return not _watched.isdisjoint(type(model).__mro__)


def _count(call: Call) -> Any:
    global loads
    loads += 1
    try:
        return call()
    finally:
        loads += 1  # another thread may have scored a prompt on half of the new weights
