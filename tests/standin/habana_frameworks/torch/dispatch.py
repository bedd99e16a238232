"""Gives the CPU the kernels that vLLM registers for the HPU, such as its `moe_forward`."""

import torch

_impl = torch.library.Library.impl


def _impl_on_cpu(library, name, kernel, dispatch_key="", **options):
    return _impl(library, name, kernel, "CPU" if dispatch_key == "HPU" else dispatch_key, **options)


torch.library.Library.impl = _impl_on_cpu
