"""Plans which of a reference's weights stay in memory, and refuses what cannot fit."""

import ctypes
import re
import shutil
from collections.abc import Callable, Iterator
from contextlib import suppress
from pathlib import Path
from typing import Any

import psutil  # type: ignore[import-untyped]
import torch
from torch.overrides import TorchFunctionMode

from .errors import CannotRun, note

GIB = 2**30
_CGROUPS, _MEMBERSHIP = Path("/sys/fs/cgroup"), Path("/proc/self/cgroup")
# By the controller's name, which version 2 leaves empty: its limit, its use, and its file cache.
_CGROUP_FIELDS = {
    "": ("memory.max", "memory.current", ""),
    "memory": ("memory.limit_in_bytes", "memory.usage_in_bytes", "total_"),
}


def plan(
    skeleton: Any, gib: float | None, working: int, folder: str, copies_all: Callable[[], bool]
) -> dict[str, Any]:
    """The options for `from_pretrained`; none if all weights stay in memory.

    `skeleton` is the fp32 model without its weights, and a forward takes `working` bytes more.
    transformers reads a weight from the checkpoint itself, unless it has to convert it. Then it
    writes a copy to `folder`. That is so for experts, which it joins, or if `copies_all`.
    """
    free, total = available_memory(), _size(skeleton.parameters())
    budget = int(gib * GIB) if gib else min(free // 2, free - working)
    parts = dict(_parts(skeleton, "", layer_kinds := skeleton._no_split_modules or ()))
    # Only layers go to disk. Some models read their embeddings where accelerate does not see it.
    layers = [name for name, part in parts.items() if type(part).__name__ in layer_kinds]
    if total <= budget or not layers:
        _check_memory(total, working, free)
        return {}
    # accelerate reads one module's weights at a time. Converting them takes twice as much again.
    modules = [module for name in layers for module in parts[name].modules()]
    largest = max(_size(module.parameters(recurse=False)) for module in modules)
    working += 2 * largest
    budget = budget if gib else min(budget, free - working)
    held, on_disk, places = total + largest, [], dict.fromkeys(parts, "cpu")
    while held > budget and layers:
        places[name := layers.pop()] = "disk"
        on_disk += parts[name].parameters()
        held -= _size(parts[name].parameters())
    if gib and held > budget:
        raise CannotRun(f"this model needs a --reference-memory above {_gib(held)}")
    _check_memory(held, working, free)
    copied = _size(on_disk if copies_all() else (w for w in on_disk if w.dim() == 3))
    if copied > (room := 0 if _is_in_memory(folder) else shutil.disk_usage(folder).free):
        raise CannotRun(
            f"the reference needs {_gib(copied)} of disk, and {Path(folder).parent} has "
            f"{_gib(room)}; set TMPDIR to a folder on a larger disk"
        )
    note(f"{_gib(_size(on_disk))} of its {_gib(total)} of fp32 weights will be read from disk")
    return {"device_map": places, "offload_folder": folder}


class OnlyLoadedWeights(TorchFunctionMode):
    """accelerate loads a weight only for its own module's forward. If a model reads the weight
    elsewhere, torch multiplies by a tensor that has no data, and returns noise."""

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if len({arg.is_meta for arg in args if isinstance(arg, torch.Tensor)}) > 1:
            raise CannotRun("this model cannot run from disk; raise --reference-memory to hold it")
        return func(*args, **(kwargs or {}))


def release_free_memory() -> None:
    """glibc keeps what each layer frees, so that memory would grow with the model's depth."""
    if trim := getattr(ctypes.CDLL(None), "malloc_trim", None):
        trim(0)


def available_memory() -> int:
    """In bytes, within the limit of each control group that this process is in."""
    found = [psutil.virtual_memory().available]
    for line in _MEMBERSHIP.read_text().splitlines() if _MEMBERSHIP.exists() else ():
        _, controller, group = line.split(":", 2)
        if controller not in _CGROUP_FIELDS:
            continue
        limit, use, prefix = _CGROUP_FIELDS[controller]
        for level in (Path(group), *Path(group).parents):
            folder = _CGROUPS / controller / level.relative_to("/")
            with suppress(OSError, ValueError):  # a container hides this level, or it says "max"
                room = int((folder / limit).read_text()) - int((folder / use).read_text())
                stat = (folder / "memory.stat").read_text()
                cache = re.findall(rf"^{prefix}(?:in)?active_file (\d+)", stat, re.M)
                found.append(room + sum(map(int, cache)))  # the kernel gives up its file cache
    return max(int(min(found)), 0)


def _parts(module: Any, name: str, layer_kinds: Any) -> Iterator[tuple[str, Any]]:
    """Whole layers, and each module or tensor outside them: what a device map has to name."""
    if type(module).__name__ in layer_kinds or not list(module.children()):
        yield name, module
        return
    yield from module.named_parameters(name, recurse=False)
    yield from module.named_buffers(name, recurse=False)
    for child_name, child in module.named_children():
        yield from _parts(child, f"{name}.{child_name}".lstrip("."), layer_kinds)


def _check_memory(weights: int, working: int, free: int) -> None:
    if weights + working > free:
        raise CannotRun(
            f"the reference needs {_gib(weights)} of memory for weights and {_gib(working)} to "
            f"work in, but {_gib(free)} is available; try a lower --reference-memory, or a "
            "shorter --text-file"
        )


def _is_in_memory(folder: str) -> bool:
    """/tmp often is, and weights written there would take the memory that is to be spared."""
    kinds = {Path(mount.mountpoint): mount.fstype for mount in psutil.disk_partitions(all=True)}
    return next((kinds[p] for p in Path(folder).resolve().parents if p in kinds), "") == "tmpfs"


def _size(weights: Any) -> int:
    return sum(weight.nbytes for weight in weights)


def _gib(size: int) -> str:
    return f"{size / GIB:,.0f} GiB" if size >= 100 * GIB else f"{size / GIB:.3g} GiB"
