"""Device errors that come late, as the bridge's source has them.

A failed op raises nothing, and leaves an output that can look sound. In eager mode its error is
raised once, at a later op or wait. In lazy mode `mark_step` only queues the graph, and its error is
raised by the next launch or join.
"""

import os

import torch

_unlaunched, _stored = [], []


def is_lazy():
    return os.environ.get("PT_HPU_LAZY_MODE") == "1"


def fail(output):
    """What an op that failed returns: memory that something else has written."""
    error = RuntimeError("the device failed (out of device memory)")
    (_unlaunched if is_lazy() else _stored).append(error)
    if isinstance(output, torch.Tensor) and output.dim():
        return output.roll(1, 0)
    return output


def surface():
    if _stored:
        error = _stored[0]
        _stored.clear()
        raise error


def mark_step(sync=False):
    if is_lazy():
        surface()
        _stored.extend(_unlaunched)
        _unlaunched.clear()
        if sync:
            surface()


def join(*args):
    mark_step()
    surface()
