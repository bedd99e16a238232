"""Checks that vllm-gaudi and vLLM still have the seams that the plugin hooks into.

It reads their source and imports neither, so it is safe beside a server that holds the card.
"""

import ast
import functools
import importlib.util
import inspect
from collections.abc import Iterator
from pathlib import Path

from .. import settings
from . import parts
from .seams import ONLY_BESIDE, OWNERS

REMEDY = (
    "Upgrade vllm-gaudi-logprobs, or use a vllm-gaudi release that it lists, or set "
    f"{settings.SCORER}=stock to accept the stock runner."
)

_FUNCTIONS = (ast.FunctionDef, ast.AsyncFunctionDef)


def survey() -> dict[parts.Part, list[str]]:
    """The parts that cannot be used, each with its reasons."""
    trees: dict[str, ast.Module] = {}
    off: dict[parts.Part, list[str]] = {}
    for part in (parts.CORE, *parts.OPTIONAL):
        reasons = [line for seam in part.seams for line in check(seam, trees)]
        reasons += [f"it needs {other.name}" for other in part.needs if other in off]
        if reasons:
            off[part] = list(dict.fromkeys(reasons))
    _attributes_of_self.cache_clear()  # it would keep the trees alive
    return off


def describe(part: parts.Part, reasons: list[str]) -> str:
    return f"{part.name} is off ({'; '.join(reasons)}), so {part.without}"


def members(seam: type) -> dict[str, inspect.Signature | None]:
    """What a protocol declares: its attributes, and its methods with their signatures."""
    methods = {
        name: inspect.signature(value)
        for name, value in vars(seam).items()
        if inspect.isfunction(value) and not name.startswith("__")
    }
    return dict.fromkeys(inspect.get_annotations(seam)) | methods


def source_of(module: str) -> Path:
    package, *names = module.split(".")
    spec = importlib.util.find_spec(package)  # for a top-level name, this imports nothing
    path = (Path(spec.origin).parent if spec and spec.origin else Path(package)).joinpath(*names)
    return path / "__init__.py" if path.is_dir() else path.with_suffix(".py")


def check(seam: type, trees: dict[str, ast.Module]) -> Iterator[str]:
    """One line for each member that is not as declared. `trees` keeps the parsed modules."""
    module, owner = OWNERS[seam]
    if seam.__name__ in ONLY_BESIDE and not source_of(ONLY_BESIDE[seam.__name__]).exists():
        return
    try:
        if module not in trees:
            trees[module] = ast.parse(source_of(module).read_bytes())
    except (OSError, SyntaxError, ValueError) as error:
        yield f"{module} cannot be read ({error})"
        return
    scope = _definitions(trees[module]).get(owner) if owner else trees[module]
    if not isinstance(scope, ast.Module | ast.ClassDef):
        yield f"{module}.{owner} is gone"
        return

    defined, (assigned, used) = _definitions(scope), _attributes_of_self(scope)
    for name, signature in members(seam).items():
        full_name, found = f"{owner or module}.{name}", defined.get(name)
        if signature is None:
            if found is None and name not in assigned:
                yield f"{full_name} is gone"
        elif not isinstance(found, _FUNCTIONS):
            yield f"{full_name} is gone"
        elif not _takes(found.args, signature, is_method=bool(owner)):
            yield f"{full_name} no longer takes ({', '.join(list(signature.parameters)[1:])})"
        elif name.startswith("_") and name not in used:
            yield f"{full_name} is no longer called"  # so our hook on it would never run


def _definitions(scope: ast.Module | ast.ClassDef | ast.If) -> dict[str, ast.AST]:
    found: dict[str, ast.AST] = {}
    for node in scope.body:
        if isinstance(node, ast.If):
            found |= _definitions(node)
        elif isinstance(node, (*_FUNCTIONS, ast.ClassDef)):
            found[node.name] = node
        elif isinstance(node, ast.ImportFrom):
            found |= {alias.asname or alias.name: node for alias in node.names}
        elif isinstance(node, ast.Assign | ast.AnnAssign):
            targets = node.targets if isinstance(node, ast.Assign) else [node.target]
            found |= {target.id: node for target in targets if isinstance(target, ast.Name)}
    return found


@functools.cache
def _attributes_of_self(scope: ast.AST) -> tuple[set[str], set[str]]:
    """Those that a class assigns, and all that it uses."""
    uses = [
        node
        for node in (ast.walk(scope) if isinstance(scope, ast.ClassDef) else ())
        if isinstance(node, ast.Attribute) and getattr(node.value, "id", None) == "self"
    ]
    return {use.attr for use in uses if isinstance(use.ctx, ast.Store)}, {use.attr for use in uses}


def _takes(found: ast.arguments, signature: inspect.Signature, is_method: bool) -> bool:
    declared = list(signature.parameters.values())[1:]
    leading = [p.name for p in declared if p.kind is not p.KEYWORD_ONLY]
    names = [argument.arg for argument in (*found.args[is_method:], *found.kwonlyargs)]
    return names[: len(leading)] == leading and all(p.name in names for p in declared)
