"""Whatever the plugin uses of upstream is declared, so that the seam check sees it move."""

import ast
import asyncio
import builtins
import collections
import contextlib
import contextvars
import importlib
import inspect
import io
import logging
import pathlib
import pkgutil
import struct
from pathlib import Path

import fastapi
import numpy as np
import prometheus_client
import pydantic
import pytest
import torch

import vllm_gaudi_logprobs
from vllm_gaudi_logprobs.plugin import install
from vllm_gaudi_logprobs.plugin.core.feature import CORE
from vllm_gaudi_logprobs.plugin.patching import drift
from vllm_gaudi_logprobs.plugin.patching.fault import Fault

ROOT = Path(vllm_gaudi_logprobs.__file__).parent
# `compat` and `weights` look before they use. The others run before the check, or use no upstream.
EXEMPT = {"compat.py", "weights.py", "drift.py", "hooks.py", "install.py", "finder.py", "npy.py"}
FILES = [path for path in sorted((ROOT / "plugin").rglob("*.py")) if path.name not in EXEMPT]
LIBRARIES = [*vars(builtins).values(), collections.OrderedDict, collections.deque, pathlib.Path]
LIBRARIES += [asyncio.Future, contextvars.ContextVar, logging.Logger, struct.Struct, io.BytesIO]
LIBRARIES += [torch.Generator]
LIBRARIES += [torch.Tensor, torch.nn.Module, torch.dtype, np.ndarray, prometheus_client.Gauge]
LIBRARIES += [pydantic.BaseModel, pydantic.ValidationError, fastapi.FastAPI, fastapi.Request]
LIBRARIES += [pydantic.fields.FieldInfo, contextlib.ExitStack, pkgutil.ModuleInfo]
LIBRARIES += [inspect.Parameter, asyncio.Event, np.dtype, fastapi.Response()]


def our_names():
    """Attributes that our own classes have, as fields, methods or assignments to `self`."""
    paths = [*FILES, ROOT / "__init__.py", ROOT / "settings.py", *(ROOT / "scoring").glob("*.py")]
    scopes = [pair for path in paths for pair in drift.scopes(path.read_bytes()).items()]
    return {
        name for owner, it in scopes if owner and not isinstance(it, str) for name in it.defined
    }


KNOWN = our_names() | {name for library in LIBRARIES for name in dir(library)}
KNOWN |= {*ast.If._fields, *ast.Name._fields, *ast.Attribute._fields}
KNOWN |= {"call_soon_threadsafe", "f_back", "f_globals", "func"}  # of asyncio, frames and partial
KNOWN |= {"cls", "user_middleware"}  # of Starlette
# These are ours, on upstream's objects.
KNOWN |= {"gaudi_logprobs_narrows"}
KNOWN |= {"score_keeper", "scoring_pipeline", "_rehearse", "_shared_lines", "model_status"}
# No class defines these. If they move, only scoring requests get an error, or the gather no vote.
KNOWN |= {"engine_client", "openai_serving_completion", "openai_serving_models"}
KNOWN |= {"compute_logits", "_gather_logits"}
KNOWN |= {"_is_blocked_waiting_status"}  # declared, and used, only where vLLM is older than 0.33
KNOWN |= {"bind", "digest"}  # of a signature, and of a hash


def declared_by(features):
    pairs = [pair for it in features for table in it.all_seams() for pair in table.items()]
    owners = {place.partition(":")[2] for place, _ in pairs}
    return owners | {name for _, declared in pairs for name in drift.members(declared)}


def names_in(node):
    return {each.id for each in ast.walk(node) if isinstance(each, ast.Name)}


def code_of(fault):
    """The statements that declare a fault or its hooks, and the definitions that those use."""
    for path in (ROOT / "plugin/faults").glob("[a-z]*.py"):
        module = importlib.import_module(f"vllm_gaudi_logprobs.plugin.faults.{path.stem}")
        if variables := {name for name, it in vars(module).items() if it is fault}:
            tree = ast.parse(path.read_text())
            break
    definitions = dict(drift._definitions(tree))
    found = [node for node in tree.body if variables & names_in(node)]
    for node in found:
        used = {name for name in names_in(node) if not isinstance(vars(module).get(name), Fault)}
        found += {definitions[name] for name in used & definitions.keys()} - set(found)
    imports = [node for node in tree.body if isinstance(node, ast.Import | ast.ImportFrom)]
    return ast.Module([*imports, *found], [])


def used_in(tree):
    """Names imported from a host, hooked by name, or read from anything but one of our imports."""
    modules = set()
    for node in ast.walk(tree):
        if isinstance(node, ast.Import | ast.ImportFrom):
            names = {(alias.asname or alias.name).split(".")[0] for alias in node.names}
            if (getattr(node, "module", None) or "").split(".")[0] in ("vllm", "vllm_gaudi"):
                yield from ((name, True) for name in names - {"envs", "api_utils"})
            else:
                modules |= names
    for node in ast.walk(tree):
        if isinstance(node, ast.Attribute):
            root = node
            while isinstance(root, ast.Attribute):
                root = root.value
            if getattr(root, "id", None) not in modules:
                yield node.attr, False
        elif isinstance(node, ast.Call) and getattr(node.func, "id", "") in ("wrap", "wrap_each"):
            yield from ((arg.value, True) for arg in node.args if isinstance(arg, ast.Constant))


def undeclared(tree, features):
    used = {name for name, is_sure in used_in(tree) if is_sure or name not in KNOWN}
    return used - declared_by(features)


@pytest.mark.parametrize("path", FILES, ids=lambda path: str(path.relative_to(ROOT / "plugin")))
def test_every_name_of_upstream_is_declared(path):
    assert (
        undeclared(ast.parse(path.read_text()), [*install.FEATURES, *install.IF_DRIFTED]) == set()
    )


@pytest.mark.parametrize("name", install.FAULTS)
def test_a_fault_counts_on_its_own_seams_and_the_cores_alone(name):
    tree = code_of(fault := install.FAULTS[name])
    assert undeclared(tree, [CORE, fault]) == set()
    assert not {"getattr", "hasattr"} & names_in(tree), "a fallback hides a renamed attribute"
