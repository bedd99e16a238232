"""Builds the bridge's module tree, and points `hpu` and `hccl` at the CPU and gloo."""

import contextlib
import functools
import gc
import sys
import types

import torch
import torch._dynamo
import torch.distributed

from . import dispatch, faults, graphs, kernels, quantized, redirect  # noqa: F401


def _module(name, **members):
    module = types.ModuleType(f"{__name__}.{name}")
    module.__dict__.update(members, __path__=[])
    sys.modules[module.__name__] = module
    parent, _, child = module.__name__.rpartition(".")
    setattr(sys.modules[parent], child, module)
    return module


def _nothing(*args, **kwargs):
    return None


class _Stream:
    """Also serves as an event: a CPU has nothing to wait for."""

    __init__ = wait_stream = wait = _nothing
    synchronize = record = staticmethod(faults.join)


@contextlib.contextmanager
def _env_setting(name, value):
    """Only PT_COMPILE_ONLY_MODE is ever set this way."""
    redirect.compile_only = value
    try:
        yield
    finally:
        redirect.compile_only = False


def _mem_get_info():
    gc.freeze()  # vllm-gaudi collects all garbage around each such call, which is slow otherwise
    return 2**28, 2**28


def _is_available():
    """Intel Neural Compressor must find a card. torch must not, or it would look for its device."""
    return sys._getframe(1).f_globals["__name__"].startswith("neural_compressor")


def _hpu_backend(graph, inputs, **options):
    return graph.forward


def _over_gloo(function):
    @functools.wraps(function)
    def call(*args, **kwargs):
        if kwargs.get("backend") == "hccl":
            kwargs["backend"] = "gloo"
        return function(*args, **kwargs)

    return call


def _refusing_empty(gather):
    @functools.wraps(gather)
    def call(output, tensor, *args, **kwargs):
        if not tensor.numel():  # as operators report of the device's collectives
            raise RuntimeError("an all-gather's tensor_data is empty")
        return gather(output, tensor, *args, **kwargs)

    return call


_module(
    "core",
    mark_step=faults.mark_step,
    hpu_inference_set_env=_nothing,
    hpu_initialize=_nothing,
    hpu_set_env=_nothing,
)
_module("utils")
_module("utils.internal", is_lazy=faults.is_lazy)
_module(
    "utils.experimental",
    synDeviceType=types.SimpleNamespace(synDeviceGaudi2=2, synDeviceGaudi3=3),
    _get_device_type=lambda: 2,
    _set_is_dynamic_quantization=_nothing,
    _data_ptr=lambda tensor: tensor.data_ptr(),
)
_module("internal")
_module(
    "internal.bridge_config",
    env_setting=_env_setting,
    get_pt_compile_only_mode=lambda: redirect.compile_only,
)
_module("hpex")
_module("hpex.normalization", FusedRMSNorm=kernels.FusedRMSNorm)
_module(
    "hpex.kernels",
    FusedSDPA=kernels.FusedSDPA,
    fp8_fused_sdpa=quantized.fp8_fused_sdpa,
    RotaryPosEmbeddingMode=kernels.RotaryPosEmbeddingMode,
    apply_rotary_pos_emb=kernels.apply_rotary_pos_emb,
)
torch.hpu = _module(
    "hpu",
    Stream=_Stream,
    Event=_Stream,
    current_stream=_Stream,
    stream=lambda stream: contextlib.nullcontext(),
    synchronize=faults.join,
    is_available=_is_available,
    current_device=lambda: "hpu",
    mem_get_info=_mem_get_info,
    wrap_in_hpu_graph=graphs.wrap_in_hpu_graph,
    random=types.SimpleNamespace(manual_seed_all=_nothing),
)

torch._dynamo.register_backend(_hpu_backend, name="hpu_backend")
torch.distributed.init_process_group = _over_gloo(torch.distributed.init_process_group)
torch.distributed.new_group = _over_gloo(torch.distributed.new_group)
torch.distributed.Backend.register_backend("hccl", _nothing, devices=["hpu"])
torch.distributed.all_gather_into_tensor = _refusing_empty(torch.distributed.all_gather_into_tensor)
torch.Generator = redirect.Generator
# Compiled as a frame of its own, this method would run one op's graph for another op.
torch._dynamo.eval_frame.skip_code(redirect.HpuIsCpu.__torch_function__.__code__)
redirect.HpuIsCpu().__enter__()
