"""Checks that vllm-gaudi and vLLM still have the seams that the plugin hooks into.

It reads their source and imports neither, so it is safe beside a server that holds the card.
"""

import ast
import functools
import importlib.util
import itertools
import re
from collections.abc import Iterator
from pathlib import Path
from typing import Any, NamedTuple, cast

from .seams import Seams

UNREADABLE = (OSError, SyntaxError, ValueError)


class _Scope(NamedTuple):
    defined: dict[str, list[str] | None]  # each name, with its parameters if it is a function
    used: set[str]  # as attributes of `self`


def source_of(module: str) -> Path:
    package, *names = module.split(".")
    spec = importlib.util.find_spec(package)  # for a top-level name, this imports nothing
    path = (Path(spec.origin).parent if spec and spec.origin else Path(package)).joinpath(*names)
    return path / "__init__.py" if path.is_dir() else path.with_suffix(".py")


def members(declared: str) -> dict[str, list[str] | None]:
    """Each name of a seam, with its parameters if it is declared as a method."""
    found = re.findall(r"(\w+)(\([^)]*\))?", declared)
    return {name: re.findall(r"[\w*]+", listed) if listed else None for name, listed in found}


def check(seams: Seams) -> Iterator[str]:
    """One line for each member that is not as declared."""
    for place, declared in seams.items():
        module, _, owner = place.partition(":")
        try:
            scope = scopes(source_of(module).read_bytes()).get(owner)
        except UNREADABLE as error:
            yield f"{module} cannot be read ({error})"
            continue
        if scope is None:
            yield f"{module}.{owner} is gone"
        elif isinstance(scope, str):
            home = importlib.util.resolve_name(scope, _package_of(module))
            yield from check({f"{home}:{owner}": declared})
        else:
            yield from (f"{owner or module}.{change}" for change in _changes(scope, declared))


def defines(place: str, name: str) -> bool:
    return not any(check({place: name}))


def function_in(module: str, path: str) -> ast.FunctionDef:
    """The definition of one of our own functions or methods."""
    node: Any = _own_tree(module)
    for name in path.split("."):
        node = dict(_definitions(node))[name]
    return cast(ast.FunctionDef, node)


@functools.cache
def _own_tree(module: str) -> ast.Module:
    return ast.parse(source_of(module).read_bytes())


def _package_of(module: str) -> str:
    return module if source_of(module).name == "__init__.py" else module.rpartition(".")[0]


def _changes(scope: _Scope, declared: str) -> Iterator[str]:
    for name, wanted in members(declared).items():
        if name not in scope.defined:
            yield f"{name} is gone"
        elif wanted is not None:
            # Parameters after a `*` are passed by name, so they may stand anywhere.
            found, leading = scope.defined[name], list(itertools.takewhile("*".__ne__, wanted))
            if found is None or found[: len(leading)] != leading or set(wanted) - {*found, "*"}:
                yield f"{name} no longer takes ({', '.join(wanted)})"
            elif re.match("_[a-z]", name) and name not in scope.used:
                yield f"{name} is no longer called"  # so our hook on it would never run


@functools.cache
def scopes(source: bytes) -> dict[str, _Scope | str]:
    """A module's own scope under "", and each class's. An imported name gives its module."""
    tree = ast.parse(source)
    found: dict[str, _Scope | str] = {"": _scope(tree)}
    for name, node in _definitions(tree):
        if isinstance(node, ast.ClassDef):
            found[name] = _scope(node)
        elif isinstance(node, ast.ImportFrom):
            found[name] = "." * node.level + (node.module or "")
    return found


def _scope(owner: ast.Module | ast.ClassDef) -> _Scope:
    is_class = isinstance(owner, ast.ClassDef)
    scope = _Scope({}, set())
    for node in ast.walk(owner) if is_class else ():
        if isinstance(node, ast.Attribute) and getattr(node.value, "id", None) == "self":
            scope.used.add(node.attr)
            if isinstance(node.ctx, ast.Store):
                scope.defined[node.attr] = None
    for name, node in _definitions(owner):
        scope.defined[name] = None
        if isinstance(node, ast.FunctionDef | ast.AsyncFunctionDef):
            has_self = is_class and "staticmethod" not in map(ast.unparse, node.decorator_list)
            scope.defined[name] = [
                a.arg for a in (*node.args.args[has_self:], *node.args.kwonlyargs)
            ]
    return scope


def _definitions(owner: ast.Module | ast.ClassDef | ast.If) -> Iterator[tuple[str, ast.AST]]:
    for node in owner.body:
        if isinstance(node, ast.If):
            yield from _definitions(node)
        elif isinstance(node, ast.FunctionDef | ast.AsyncFunctionDef | ast.ClassDef):
            yield node.name, node
        elif isinstance(node, ast.ImportFrom):
            yield from ((alias.asname or alias.name, node) for alias in node.names)
        elif isinstance(node, ast.Assign | ast.AnnAssign):
            targets = node.targets if isinstance(node, ast.Assign) else [node.target]
            yield from ((target.id, node) for target in targets if isinstance(target, ast.Name))
