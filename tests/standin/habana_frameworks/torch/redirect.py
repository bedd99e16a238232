"""Sends `hpu` tensors to the CPU, and forgives vllm-gaudi's -1 padding as the device does."""

import sys

import torch
from torch.nn import functional
from torch.overrides import TorchFunctionMode

from .faults import is_lazy

compile_only = False  # as in warm-up, when the device computes nothing


def _on_cpu(value):
    if isinstance(value, str) and value.startswith("hpu"):
        return "cpu"
    if isinstance(value, torch.device) and value.type == "hpu":
        return torch.device("cpu")
    return value


def _called_by_the_plugin():
    if torch.compiler.is_compiling():
        return False
    frame = sys._getframe(1)
    while frame.f_code.co_name == "__torch_function__":
        frame = frame.f_back
    return frame.f_globals.get("__name__", "").startswith("vllm_gaudi_logprobs")


class HpuIsCpu(TorchFunctionMode):
    def __torch_function__(self, func, types, args=(), kwargs=None):
        args = [_on_cpu(value) for value in args]
        kwargs = {name: _on_cpu(value) for name, value in (kwargs or {}).items()}
        kwargs.pop("pin_memory", None)
        name = getattr(func, "__name__", "")
        if name == "index_copy_" and args[0].dtype == args[3].dtype == torch.float8_e4m3fn:
            func = _copy_fp8
        if name in _FORGIVEN and not _called_by_the_plugin():
            return _FORGIVEN[name](func, *args, **kwargs)
        if name == "cpu" and compile_only and _called_by_the_plugin():
            raise AssertionError("the plugin read a result in compile-only mode")
        if name in ("linear", "matmul") and args[0].dtype == torch.bfloat16 and not kwargs:
            # Sums in fp32 and rounds once, like the device; many CPUs are slow in bf16.
            return func(*(x if x is None else x.float() for x in args)).bfloat16()
        if name == "matmul" and kwargs.get("out") is not None:  # Qwen2 asks for fp32 from bf16
            args = [x.to(kwargs["out"].dtype) for x in args]
        result = func(*args, **kwargs)
        return _with_corrupt_ids(name, args, result) if name in ("cat", "to", "int") else result


class Generator(torch.Generator):
    def __new__(cls, device="cpu"):
        return super().__new__(cls, _on_cpu(device))


def _with_corrupt_ids(name, args, result):
    """As operators report of lazy mode: int64 columns, concatenated and then cast, are corrupt."""
    if not is_lazy():
        return result
    if name == "cat":
        result._is_concatenated = result.dtype == torch.int64 and result.dim() == 2
    elif getattr(args[0], "_is_concatenated", False) and result.dtype == torch.int32:
        result[:, 1:] //= 2
    return result


def _copy_fp8(tensor, dim, index, source):
    """torch has no `index_copy_` of FP8 for a CPU."""
    tensor.view(torch.uint8).index_copy_(dim, index, source.view(torch.uint8))
    return tensor


def _embedding(func, ids, weight, *args, **kwargs):
    return func(ids % weight.shape[0], weight, *args, **kwargs)


def _one_hot(func, ids, num_classes=-1):
    return functional.one_hot(ids.clamp(min=0), num_classes) * (ids >= 0).unsqueeze(-1)


def _indexed(func, tensor, dim, index, *args, **kwargs):
    """-1 means the last entry, which vllm-gaudi keeps for padding."""
    return func(tensor, dim, index.long() % tensor.shape[dim], *args, **kwargs)


def _stored(func, tensor, dim, index, source):
    """Unfused attention makes NaN of a batch's empty line. In the padding slot of the KV cache,
    that would spoil every later decode. A card's default is the fused kernel."""
    if dim == 0 and source.is_floating_point() and source.dim() > 1:
        is_padding = (index < 0).view(-1, *[1] * (source.dim() - 1))
        source = torch.where(is_padding, torch.zeros_like(source), source)
    return _indexed(func, tensor, dim, index, source)


_FORGIVEN = {
    "embedding": _embedding,
    "one_hot": _one_hot,
    "index_select": _indexed,
    "index_copy_": _stored,
    "index_reduce_": _indexed,
}
