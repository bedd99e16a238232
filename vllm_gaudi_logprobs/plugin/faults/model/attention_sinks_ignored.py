"""The fused kernel of Gaudi software 1.24.1 ignores attention sinks.

A sink is one more key, whose logit is the sink and whose value is 0. So this passes such a key. The
heads get a spare dimension, which holds the sink in each query, 1 in that key, and 0 in the others.
"""

from typing import Any

from ...patching.hooks import Call, wrap
from .. import FIELD_REPORTS, Fault, LoadedModel
from .attention import FUSED, KERNEL, UNFUSE, fused_layers, is_unquantized


def _kernels(model: LoadedModel) -> list[Any]:
    layers = fused_layers(model)
    return [x.fused_scaled_dot_product_attention for x in layers if x.sinks is not None]


def _keeps_sinks(model: LoadedModel) -> bool:
    """Every logit is 0 and every value is 1, so a sink of 30 should bring the output to 0."""
    import torch

    from ....hpu import fused_attention, hpu_execution

    def probe() -> bool:
        host = torch.zeros(1, 8, 128, 64), torch.ones(1, 8, 128, 64), torch.full((8,), 30.0)
        zeros, ones, sinks = (x.to(model.config.dtype).to(model.runner.device) for x in host)
        options = (None, 0.0, True, 1.0, "fast", True, None, "right", False, False, (-1, -1))
        return bool((fused_attention(zeros, zeros, ones, *options, sinks).cpu().abs() < 0.5).all())

    execution = hpu_execution(may_compile=False)
    execution.settle()
    return bool(execution.attempt("the probe of attention sinks", probe))


FAULT = Fault(
    "attention_sinks_ignored",
    "all scores are off: the fused attention kernel ignores the sinks",
    FUSED,
    releases="v0.26.0 on Gaudi software 1.24.1, as operators report from cards",
    upstream=f"{FIELD_REPORTS}sink-once.md",
    is_reproduced=False,
    remedy=UNFUSE,
    in_model=lambda model: bool(_kernels(model)) and not _keeps_sinks(model),
)


@FAULT.mend(KERNEL, "forward")
def pass_sinks_as_keys(model: LoadedModel) -> bool:
    """Passes each head's sink as one more key."""
    if not all(map(is_unquantized, _kernels(model))):
        return False  # the sink would not fit the queries' FP8 scale
    for kernel in _kernels(model):
        wrap(kernel, "forward", _with_a_sink_key)
    return True


def _with_a_sink_key(
    call: Call,
    query: Any,
    key: Any,
    value: Any,
    attn_mask: Any,
    dropout_p: float,
    is_causal: bool,
    scale: float,
    softmax_mode: str,
    recompute_mode: bool,
    valid_sequence_lengths: Any,
    padding_side: str,
    window_size: Any = None,
    sinks: Any = None,
) -> Any:
    import torch
    from torch.nn.functional import pad

    if sinks is None:  # a source patch has applied them
        return call()
    size = query.shape[-1]
    spare = 64 - size % 64  # operators ran the kernel on heads that are a multiple of 64 wide
    logits = (sinks.float() / scale).to(query.dtype).view(1, -1, 1, 1)
    query = torch.cat([query, logits.expand(*query.shape[:-1], spare)], -1)
    sink_key = pad(torch.ones_like(key[..., :1, :1]), (size, spare - 1))
    key = torch.cat([sink_key, pad(key, (0, spare))], -2)
    shared = {"key": key, "value": pad(value, (0, spare, 1, 0)), "sinks": None}
    if attn_mask is not None:
        masked = {"attn_mask": pad(attn_mask, (1, 0)), "is_causal": False}
        return call(query=query, valid_sequence_lengths=None, **masked, **shared)[..., :size]
    # A dummy query before the first keeps the causal square, so no mask is needed. The padding is
    # on the right, where no real token sees it.
    query = pad(query, (0, 0, 1, 0))
    return call(query=query, valid_sequence_lengths=None, **shared)[..., 1:, :size]
