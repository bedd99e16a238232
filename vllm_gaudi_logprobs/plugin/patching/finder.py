"""Runs callbacks once somebody else has imported their modules.

vLLM promises no order among plugins, and vllm-gaudi's must patch vLLM before its worker is
imported. Waiting also keeps the runner out of the API server.
"""

import importlib.util
import sys
from collections.abc import Callable, Collection
from importlib.machinery import ModuleSpec
from types import ModuleType
from typing import Any

Callback = Callable[[ModuleType], object]


def after_import(names: Collection[str], callback: Callback) -> None:
    sys.meta_path.insert(0, _Finder(names, callback))
    for name in [name for name in names if name in sys.modules]:
        callback(sys.modules[name])


class _Finder:
    def __init__(self, names: Collection[str], callback: Callback) -> None:
        self._names, self._callback = set(names), callback

    def find_spec(self, name: str, path: Any = None, target: Any = None) -> ModuleSpec | None:
        if name not in self._names:
            return None
        self._names.remove(name)  # so that the other finders answer
        try:
            spec = importlib.util.find_spec(name)
        finally:
            self._names.add(name)
        if spec is not None:
            spec.loader = _Loader(spec.loader, self._callback)  # type: ignore[assignment]
        return spec


class _Loader:
    def __init__(self, loader: Any, callback: Callback) -> None:
        self._loader, self._callback = loader, callback

    def __getattr__(self, name: str) -> Any:
        return getattr(self._loader, name)

    def exec_module(self, module: ModuleType) -> None:
        self._loader.exec_module(module)
        self._callback(module)
