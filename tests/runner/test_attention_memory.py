"""Peak memory of one layer's prefill with its masks, beside stock's, by shapes alone.

The tensors are on the meta device, and the kernel is taken to need only its output. The bucket is
the largest of a 128K context. `pytest -s` prints the table.
"""

import copy
import inspect
import weakref
from functools import partial
from types import SimpleNamespace
from unittest import mock

import torch
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves

from tests.runner import probes
from tests.runner.environment import SLICING
from tests.runner.harness import Engine
from vllm_gaudi_logprobs.plugin.faults import attention_probe, kernel_calls
from vllm_gaudi_logprobs.plugin.faults.attention_inputs import Shape

GIB = 2**30
LAST, FIRST = Shape(131072 - 8192, 8192), Shape(0, 8192)
TILES, SINK_KEYS = kernel_calls.in_tiles, kernel_calls.with_sink_keys
MISTRAL = {"heads": (32, 8, 128), "window": 4096, "is_interleaved": False}
GEMMA = {"heads": (32, 16, 128), "window": 1024}
GPT_OSS = {"heads": (64, 8, 64), "has_sinks": True}
# A layer, the bucket, the hooks on its kernel, and the most GiB that they may add to stock's peak.
CASES = {
    "window_on_every_layer": (MISTRAL, LAST, [kernel_calls.window_as_mask], 3),
    "window_size_ignored": (MISTRAL, FIRST, [kernel_calls.window_as_mask], 0.25),
    "window_too_wide_across_chunks": (GEMMA, LAST, [], 0),
    "slicing_drops_the_window": (
        GEMMA | {"is_sliced": True},
        LAST,
        [partial(kernel_calls.unsliced, 1024)],
        1,
    ),
    "attention_sinks_ignored": (GPT_OSS, LAST, [SINK_KEYS, TILES], 1.25),
    "fast_softmax_on_long_prompts": (
        {"heads": (32, 8, 128)},
        LAST,
        [kernel_calls.accurate_if_long],
        0,
    ),
}


class Meter(TorchDispatchMode):
    def __init__(self):
        super().__init__()
        self.live, self.peak = weakref.WeakKeyDictionary(), 0

    def __torch_dispatch__(self, func, types, args=(), kwargs=None):
        result = func(*args, **kwargs or {})
        for tensor in tree_leaves((args, result)):
            if isinstance(tensor, torch.Tensor) and tensor.is_meta:
                self.live[tensor.untyped_storage()] = tensor.untyped_storage().nbytes()
        self.peak = max(self.peak, sum(self.live.values()))
        return result


def _masks(runner, window, is_interleaved, is_stock):
    masks = copy.copy(runner.model.metadata_processor)
    masks.sliding_window, masks.use_window_sdpa = window, False
    masks.interleaved_sliding_window = bool(window and is_interleaved)
    for name in ("process_metadata", "_set_attn_bias_for_sliding_window") * is_stock:
        setattr(masks, name, partial(inspect.unwrap(getattr(type(masks), name)), masks))
    return masks


def _layer(heads, window, has_sinks, is_sliced, hooks):
    from vllm_gaudi.attention.backends.hpu_attn import HPUAttentionImpl

    sinks = torch.empty(heads[0], device="meta") if has_sinks else None
    layer = HPUAttentionImpl(heads[0], heads[2], 1.0, heads[1], None, window, "auto", sinks=sinks)
    kernel = layer.fused_scaled_dot_product_attention
    vars(kernel._sliced_module).update(enable_slicing=is_sliced, chunk_size=4096)
    for hook in hooks:
        kernel.forward = kernel_calls.hooked(kernel.forward, hook)
    return layer


def _peak(llm, name, is_stock):
    """In GiB, and the largest mask that the kernel gets."""
    from habana_frameworks.torch import fused_sdpa

    options, shape, hooks, _ = CASES[name]
    (heads, kv_heads, size), window = options["heads"], options.get("window")
    flags = options.get("has_sinks"), options.get("is_sliced")
    layer = _layer(options["heads"], window, *flags, [] if is_stock else hooks)
    runner, seen = probes.runner_of(llm), [0]
    masks = _masks(runner, window, options.get("is_interleaved", True), is_stock)
    host = SimpleNamespace(device="meta", attn_block_size=128, model_has_chunked_attention=False)
    host.model = SimpleNamespace(metadata_processor=masks)

    def attend(query, key, value, mask, *options):
        seen.append(0 if mask is None else mask.nbytes)
        return torch.empty_like(query), *(query.new_empty(*query.shape[:-1], 1) for _ in "ml")

    def apply(query, key, value, mask, *options):
        return attend(query, key, value, mask)[0]

    new = partial(torch.empty, dtype=torch.bfloat16, device="meta")
    with (
        mock.patch.object(fused_sdpa, "_attend", attend),
        mock.patch.object(fused_sdpa.FusedSDPA, "apply", apply),
        torch.inference_mode(),
        Meter() as meter,
    ):
        tensors = (
            new(1, shape.tokens, heads, size),
            *(new(1, sum(shape), kv_heads, size) for _ in "kv"),
        )
        prefill = attention_probe.Prefill(*tensors, *shape, None, None)
        attention_probe._run(
            SimpleNamespace(runner=host, config=runner.model_config), layer, shape, prefill
        )
    return meter.peak / GIB, max(seen) / GIB


def test_peak_memory_beside_stocks(llama):
    with Engine(llama, SLICING, max_num_batched_tokens=512) as engine:
        rows = {name: [engine.run(_peak, name, it) for it in (True, False)] for name in CASES}
    print("\n| GiB | Stock's peak | Ours | Stock's largest mask for the kernel | Ours |")
    for name, (stock, ours) in rows.items():
        print(f"| `{name}` | {stock[0]:.2f} | {ours[0]:.2f} | {stock[1]:.2f} | {ours[1]:.2f} |")
    for name, (stock, ours) in rows.items():
        assert 0 < ours[0] <= stock[0] + CASES[name][3], name
        assert ours[1] < 2 or ours[1] == stock[1], f"{name}: a mask of 2 GiB gives NaN"
