"""The ways to put our code around a method of upstream."""

import ast
import functools
import inspect
import pkgutil
from collections.abc import Callable, Collection, Iterator
from contextlib import contextmanager
from typing import Any

from . import drift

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
    keywords, count = {each.name for each in wanted}, len(names)

    # Some of these run for every request in every step, so the usual case does the least work.
    def call(args: tuple[Any, ...], kwargs: dict[str, Any], /, **changes: Any) -> Any:
        if not changes:
            return original(*args, **kwargs)
        leading = [changes.pop(key, arg) for key, arg in zip(names, args, strict=False)]
        return original(*leading, *args[count:], **{**kwargs, **changes})

    @functools.wraps(original)
    def hooked(*args: Any, **kwargs: Any) -> Any:
        bound = functools.partial(call, args, kwargs)
        if keywords.isdisjoint(kwargs):
            return hook(bound, *state, *args[:count])
        named = {key: kwargs[key] for key in keywords & kwargs.keys()}
        return hook(bound, *state, *args[:count], **named)

    setattr(owner, name, hooked)


def wrap_each(owners: Collection[object], name: str, hook: Call) -> bool:
    """Returns whether there was any to wrap, as a mend that reaches no layer has mended nothing."""
    for owner in owners:
        wrap(owner, name, hook)
    return bool(owners)


def imported_late(name: str) -> Call:
    """A hook for `module:function`, whose module is imported only when the hook first runs.

    Its docstring and parameters are read from the source. `module:Class.method` names a method of
    the hook's state, which takes `call` after `self`.
    """
    module, _, path = name.partition(":")
    definition = drift.function_in(module, path)
    resolve = functools.cache(lambda: pkgutil.resolve_name(name))

    def hook(call: Call, first: Any, *args: Any, **kwargs: Any) -> Any:
        leading = (first, call) if "." in path else (call, first)
        return resolve()(*leading, *args, **kwargs)

    kind = inspect.Parameter.POSITIONAL_OR_KEYWORD
    signature = inspect.Signature([inspect.Parameter(it.arg, kind) for it in definition.args.args])
    hook.__doc__, vars(hook)["__signature__"] = ast.get_docstring(definition), signature
    return hook


@contextmanager
def shadowed(instance: object, name: str, method: Call) -> Iterator[None]:
    """Hides a method for a while. An operator's own patch of this instance is put back."""
    patch = vars(instance).get(name)
    setattr(instance, name, method)
    try:
        yield
    finally:
        if patch is None:
            delattr(instance, name)
        else:
            setattr(instance, name, patch)
