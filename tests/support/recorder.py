"""Records the device ops that the plugin issues, and notes each breach of the device rules.

On a CPU every tensor is in one place. So a tensor counts as on the host if the plugin made it
without naming a device, got it from `.cpu()`, or computed it from such tensors alone.
"""

import sys

import torch
from torch.overrides import TorchFunctionMode
from torch.utils._pytree import tree_leaves, tree_map

_METADATA = {"__get__", "__len__", "dim", "size", "numel", "stride", "is_contiguous"}
_WAITS_FOR_THE_DEVICE = {"item", "tolist", "numpy", "__bool__", "__int__", "__float__", "nonzero"}
_NEEDS_FP32 = {"exp", "exp_", "sum", "log_softmax"}
_OURS = ("vllm_gaudi_logprobs",)


def _issued_by_the_plugin(not_ours):
    """True also inside `compute_logits`, but not inside the base runner that the plugin calls."""
    frame = sys._getframe(2)
    while frame:
        module = frame.f_globals.get("__name__", "")
        if module.startswith(_OURS + not_ours):
            return not module.startswith(not_ours)
        frame = frame.f_back
    return False


def _on_host(tensor):
    return getattr(tensor, "_on_host", False)


def _describe(value):
    if isinstance(value, torch.Tensor):
        return f"{value.dtype}{list(value.shape)}"
    return value


class Recorder(TorchFunctionMode):
    # Collectives count as upstream's code. The scheduler and vLLM's front end have no device.
    NOT_OURS = (
        "vllm_gaudi.v1.worker",
        "vllm.distributed",
        "vllm.v1.engine.logprobs",
        "tests.support.groups",
        "tests.runner.probes",
        "vllm_gaudi_logprobs.plugin.core.delivery",
    )

    def __init__(self):
        super().__init__()
        self.ops = []  # name and arguments: each distinct one is a recipe on the device
        self.transfers = []
        self.head_rows = []  # of each matmul with the head's weight
        self.breaches = []

    def __torch_function__(self, func, types, args=(), kwargs=None):
        kwargs = kwargs or {}
        result = func(*args, **kwargs)
        name = getattr(func, "__name__", "")
        if name in _METADATA or not _issued_by_the_plugin(self.NOT_OURS):
            return result
        tensors = [x for x in tree_leaves((args, kwargs)) if isinstance(x, torch.Tensor)]
        on_device = [x for x in tensors if not _on_host(x)]
        names_device = "device" in kwargs or (name == "to" and not isinstance(args[1], torch.dtype))
        self.breaches += [
            f"{name}: {rule}"
            for rule, broken in _rules(name, args, kwargs, tensors, on_device, names_device)
            if broken
        ]
        if name == "cpu" or (name == "to" and names_device):
            self.transfers.append("download" if name == "cpu" else "upload")
            result = result.clone()
        elif name == "copy_" and _on_host(args[1]):
            self.transfers.append("upload into a buffer")
        elif on_device or names_device:
            self.ops.append(f"{name}{tree_map(_describe, (args, kwargs))}")
            if name == "linear":
                self.head_rows.append(len(args[0]))
        if name == "cpu" or not (on_device or names_device):
            for tensor in tree_leaves(result):
                if isinstance(tensor, torch.Tensor):
                    tensor._on_host = True
        return result


def _rules(name, args, kwargs, tensors, on_device, names_device):
    yield "non-blocking copy", kwargs.get("non_blocking")
    yield "pinned memory", name == "pin_memory" or kwargs.get("pin_memory")
    if not on_device:
        return
    if name == "copy_" and _on_host(args[1]):  # an upload into a buffer
        yield "partial or casting upload", _describe(args[0]) != _describe(args[1])
        return
    yield "host and device tensors mixed", len(on_device) < len(tensors)
    yield "leaves the device other than by .cpu()", name in _WAITS_FOR_THE_DEVICE
    yield "copy other than .cpu()", name == "copy_" or (name == "to" and names_device)
    yield "int64 concatenation", name in ("cat", "stack") and tensors[0].dtype == torch.int64
    yield "no native kernel", name == "logsumexp"
    yield "not in fp32", name in _NEEDS_FP32 and tensors[0].dtype in (torch.bfloat16, torch.half)
    yield "a sort where none is needed", name == "topk" and args[1] < 2
    if name in ("index_select", "gather"):
        yield "negative or empty index", args[2].numel() == 0 or bool(args[2].min() < 0)
