"""HPU graphs, as far as callers can tell: a replay writes over the last replay's output."""

import torch


def _shapes(value):
    if isinstance(value, torch.Tensor):
        return tuple(value.shape)
    if isinstance(value, tuple):
        return tuple(map(_shapes, value))
    return None


def wrap_in_hpu_graph(module, **options):
    forward, outputs = module.forward, {}

    def replay(*args, bypass_hpu_graphs=False, **kwargs):
        output = forward(*args, **kwargs)
        if bypass_hpu_graphs or not isinstance(output, torch.Tensor):
            return output
        kept = outputs.setdefault(_shapes((*args, *kwargs.values())), output)
        return kept.copy_(output)

    module.forward = replay
    return module
