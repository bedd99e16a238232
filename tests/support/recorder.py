"""Records the device ops that the plugin issues, and notes each breach of the device rules.

On a CPU every tensor is in one place. So a tensor counts as on the host if the plugin made it
without naming a device, got it from `.cpu()`, or computed it from such tensors alone.
"""

import sys
from contextlib import ExitStack
from unittest import mock

import torch
from torch.overrides import TorchFunctionMode
from torch.utils._pytree import tree_leaves, tree_map

_METADATA = {"__get__", "__len__", "dim", "size", "numel", "stride", "is_contiguous"}
_WAITS_FOR_THE_DEVICE = {"item", "tolist", "numpy", "__bool__", "__int__", "__float__", "nonzero"}
_NEEDS_FP32 = {"exp", "exp_", "sum", "log_softmax"}
_OURS = "vllm_gaudi_logprobs"
_HOOKS = (f"{_OURS}.plugin.faults", f"{_OURS}.plugin.patching")
_UPSTREAM = ("vllm.", "vllm_gaudi.", "habana_frameworks.", "neural_compressor.")


def _issuer(not_ours):
    """The plugin's module that issues an op, if one does.

    The scorer answers for the ops of `compute_logits` too, but not for those of the base runner.
    A fault's hook answers only for its own.
    """
    frame, is_direct = sys._getframe(2), True
    while frame:
        module = frame.f_globals.get("__name__", "")
        if module.startswith((_OURS, *not_ours)):
            is_theirs = module.startswith(not_ours) or (module.startswith(_HOOKS) and not is_direct)
            return None if is_theirs else module
        frame, is_direct = frame.f_back, is_direct and not module.startswith(_UPSTREAM)
    return None


def _on_host(tensor):
    return getattr(tensor, "_on_host", False)


def _names_device(name, args, kwargs):
    is_move = name == "to" and len(args) > 1 and not isinstance(args[1], torch.dtype)
    return is_move or "device" in kwargs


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
        self._graph = set()  # for each op since the last graph ended, whether a hook wrote a cache
        self._patches = ExitStack()

    def __enter__(self):
        if bridge := sys.modules.get("habana_frameworks.torch"):
            self._watch(bridge.core, "mark_step", lambda *args: self._graph.clear())
            if kernels := sys.modules.get("habana_frameworks.torch.hpex.kernels"):
                self._watch(kernels.FusedSDPA, "apply", self._see_the_kernels_inputs)
        return super().__enter__()

    def __exit__(self, *error):
        self._patches.close()
        return super().__exit__(*error)

    def _watch(self, owner, name, note):
        def watched(*args, **kwargs):
            note(*args)
            return original(*args, **kwargs)

        original = getattr(owner, name)
        self._patches.enter_context(mock.patch.object(owner, name, watched))

    def _see_the_kernels_inputs(self, query, key, value, mask, *options):
        for tensor in (query, key, value, mask):
            if getattr(tensor, "_is_ours", False):
                if tensor.untyped_storage().nbytes() > tensor.nbytes or not tensor.is_contiguous():
                    self.breaches.append("the fused kernel: a view, or not contiguous")
                if tensor is not mask and tensor.shape[-2] % 128:
                    self.breaches.append("the fused kernel: a length that is no multiple of 128")

    def _see_the_graph(self, name, issuer):
        is_hook = bool(issuer and issuer.startswith(_HOOKS))
        if name == "index_copy_" or not is_hook:
            self._graph.add(is_hook)
        if len(self._graph) > 1:
            self.breaches.append("index_copy_: a write to a cache shares its graph")
            self._graph.clear()

    def __torch_function__(self, func, types, args=(), kwargs=None):
        kwargs = kwargs or {}
        result = func(*args, **kwargs)
        name = getattr(func, "__name__", "")
        if name in _METADATA:
            return result
        self._see_the_graph(name, issuer := _issuer(self.NOT_OURS))
        if not issuer:
            if name == "zeros" and kwargs.get("device") == "cpu":
                result._on_host = True
            # On a CPU, upstream's upload would return the host's own tensor.
            is_upload = name == "to" and _on_host(result) and _names_device(name, args, kwargs)
            return result.detach() if is_upload else result
        tensors = [x for x in tree_leaves((args, kwargs)) if isinstance(x, torch.Tensor)]
        on_device = [x for x in tensors if not _on_host(x)]
        names_device = _names_device(name, args, kwargs)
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
        for tensor in tree_leaves(result):
            if isinstance(tensor, torch.Tensor):
                tensor._is_ours = True
                if name == "cpu" or not (on_device or names_device):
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
