"""The tensors of the start-up check: built on the host, run by a real layer, and compared.

A query's output is one pattern of signs if it sees a needle, the opposite pattern if it sees none,
and 0 if a sink takes its weight. So a lost feature costs ten times the tolerance, while rounding
changes little, even in FP8.
"""

import math
from collections.abc import Iterable
from functools import partial
from typing import Any, NamedTuple

import torch
from torch import Tensor

from ...scoring.device import Execution
from ..patching.fault import LoadedModel
from .attention_inputs import Inputs, Kind, Shape

VALUE = 1 / 16  # small enough for the FP8 scale of any layer
LEAD = 16  # a needle's logit above any other key's
TOLERANCE = 0.1  # times the sum of VALUE and the right output


class Prefill(NamedTuple):
    """One chunk of one prompt. Tensors are [1, padded length, heads, size]."""

    query: Tensor
    key: Tensor  # the context's, and then the chunk's
    value: Tensor
    context: int  # this and `tokens` are without padding
    tokens: int
    positions: Tensor  # of the keys, from the chunk's first token; `tokens` for padding
    rows: Tensor  # the queries to compare


@torch.inference_mode()
def largest_error(
    model: LoadedModel,
    layer: Any,
    kind: Kind,
    shapes: Iterable[Shape],
    inputs: Inputs,
    execution: Execution,
) -> float:
    """In tolerances. It stops at the first shape that fails, and is infinite for NaN or a raise."""
    largest = 0.0
    for shape in shapes:
        what = f"the check of attention ({kind}; {shape.tokens} tokens after {shape.context})"
        error = execution.attempt(what, partial(_error, model, layer, kind, shape, inputs))
        if (largest := max(largest, math.inf if error is None else error)) > 1:
            break
    return largest


def _error(model: LoadedModel, layer: Any, kind: Kind, shape: Shape, inputs: Inputs) -> float:
    sinks = layer.sinks.cpu().float() if kind.has_sinks else None
    prefill = build(kind, shape, inputs, layer.scale, sinks, model.config.dtype)
    output = _run(model, layer, shape, prefill).cpu().view(prefill.query.shape)[0]
    is_capped = "attention_soft_cap_ignored" not in model.unmended
    cap = model.stated("attn_logit_softcapping") if is_capped else None
    right = plain_attention(prefill, kind, layer.scale, sinks, cap)
    errors = (output[prefill.rows].float() - right).abs() / (TOLERANCE * (VALUE + right.abs()))
    return float(errors.max()) if output[: prefill.tokens].isfinite().all() else math.inf


def build(
    kind: Kind, shape: Shape, inputs: Inputs, scale: float, sinks: Tensor | None, dtype: torch.dtype
) -> Prefill:
    random = partial(torch.rand, generator=torch.Generator().manual_seed(0))
    context, tokens = (max(0, length - 3) for length in shape)  # the rest is padding
    positions = torch.cat([torch.arange(shape.context) - context, torch.arange(shape.tokens)])
    positions[context : shape.context] = tokens
    needles = torch.tensor([*inputs.needles(kind, shape), tokens]).clamp(min=-context)
    is_needle = torch.isin(positions.clamp(max=tokens), needles)  # padding too
    pattern = (VALUE * _signs(random, kind)).to(dtype)
    value = torch.where(is_needle[:, None, None], pattern, -pattern)

    # A KV head has three directions, each in a third of its dimensions. Every key has the first.
    # About 16 keys in view have the second, as FP8 would round even weights to 0. Needles have all.
    third = torch.arange(kind.size) % 3
    directions = random(kind.kv_heads, kind.size).add(0.5) * _signs(random, kind)
    directions *= math.sqrt(3 * LEAD / (scale * kind.size))  # so that queries are about as large
    is_marked = positions % max(1, min(kind.reach or sum(shape), sum(shape)) // 16) == 0
    counts = torch.where(is_needle, 3, 1 + is_marked)
    key = (third < counts[:, None, None]) * directions.to(dtype)

    # A query gives each direction a logit. Some ignore the needles, so that a wrong order shows.
    low, high = inputs.logits
    base = low + (high - low) * random(shape.tokens, kind.heads) + (0 if sinks is None else sinks)
    leads = LEAD * ((torch.arange(shape.tokens)[:, None] + torch.arange(kind.heads)) % 3 > 0)
    logits = torch.stack([base, torch.full_like(base, LEAD / 2), leads.float()])
    units = torch.stack([directions * (third == index) for index in range(3)])
    units = units / (scale * units.square().sum(-1, keepdim=True))
    units = units.repeat_interleave(kind.heads // kind.kv_heads, 1)
    query = torch.einsum("dth,dhs->ths", logits, units).to(dtype)

    # The queries on both sides of where a needle comes into view, and of where it leaves.
    edges = needles[:, None] + torch.tensor([-1, 0, kind.reach - 1, kind.reach])
    rows = torch.cat([edges.flatten(), torch.linspace(0, tokens - 1, 24).long()])
    rows = rows.clamp(0, tokens - 1).unique()
    return Prefill(query[None], key[None], value[None], context, tokens, positions, rows)


def _signs(random: Any, kind: Kind) -> Tensor:
    return torch.where(random(kind.kv_heads, kind.size) < 0.5, -1.0, 1.0)


def plain_attention(
    prefill: Prefill, kind: Kind, scale: float, sinks: Tensor | None, cap: float | None
) -> Tensor:
    """[rows, heads, size], in fp32."""
    queries, keys = prefill.context + prefill.rows[:, None], prefill.context + prefill.positions
    is_seen = keys <= queries
    if kind.window:
        is_seen &= keys > queries - kind.window
    if kind.chunk:
        is_seen &= keys // kind.chunk == queries // kind.chunk
    sinks = torch.full((kind.heads,), -math.inf) if sinks is None else sinks
    outputs = []
    for kv_head, heads in enumerate(torch.arange(kind.heads).chunk(kind.kv_heads)):
        query = prefill.query[0, prefill.rows, heads[:, None]].float()  # [heads, rows, size]
        logits = query @ prefill.key[0, :, kv_head].float().t() * scale
        logits = (cap * (logits / cap).tanh() if cap else logits).where(is_seen, -math.inf)
        sink = sinks[heads, None, None].expand(-1, len(prefill.rows), 1)
        weights = torch.cat([logits, sink], -1).softmax(-1)[..., :-1]
        outputs.append(weights @ prefill.value[0, :, kv_head].float())
    return torch.cat(outputs).transpose(0, 1)


def _run(model: LoadedModel, layer: Any, shape: Shape, prefill: Prefill) -> Any:
    """The runner's masks and the layer's forward. With no KV cache, it takes all keys as given."""
    from vllm_gaudi.v1.attention.backends.hpu_attn import HPUAttentionMetadataV1
    from vllm_gaudi.v1.worker.hpu_model_runner import trim_attn_metadata

    runner, device = model.runner, model.runner.device

    def upload(values: list[int]) -> Tensor:
        return torch.tensor(values, dtype=torch.int32).to(device)

    blocks = [0] * (shape.context // runner.attn_block_size)
    metadata = HPUAttentionMetadataV1.make_prefill_metadata(
        attn_bias=None,
        block_list=upload(blocks) if blocks else None,
        context_lens_tensor=upload([prefill.context]),
        seq_lens_tensor=upload([prefill.tokens]),
        slot_mapping=None,
        block_size=runner.attn_block_size,
    )
    batch = 1, shape.tokens, device, model.config.dtype, runner.model_has_chunked_attention
    with torch.compiler.set_stance("force_eager"):  # Dynamo's cache is for the runner's buckets
        masks = runner.model.metadata_processor
        metadata = masks.process_metadata(trim_attn_metadata(metadata), *batch)
    query, key, value = (tensor.to(device) for tensor in prefill[:3])
    if not model.config.use_mla:
        return layer.forward(None, *(x.flatten(2) for x in (query, key, value)), None, metadata)
    from vllm_gaudi.extension.ops import prompt_attention

    # A latent layer projects its own keys, so this is the call with which its prefill ends.
    return prompt_attention(
        "fsdpa_impl",
        query=query,
        key=key,
        value=value,
        scale=layer.scale,
        is_causal=True,
        attn_bias=metadata.attn_bias,
        valid_seq_lengths=metadata.seq_lens_tensor,
        fsdpa_op=layer.fused_scaled_dot_product_attention,
    )
