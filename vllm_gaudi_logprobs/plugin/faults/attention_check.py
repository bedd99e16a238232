"""The start-up check of attention. No card has run our mends, so each worker tries them on its own.

One layer of each kind prefills a few shapes, and is compared with plain attention on the host. A
fault adds its `Inputs` and its mend. Inputs show their own fault alone, so that a failure refuses
no more than it must.
"""

import math
from collections.abc import Callable
from typing import Any

from ..patching.fault import NOT_AFFECTED, Checked, Fault, LoadedModel
from ..patching.hooks import Call
from ..patching.seams import ATTENTION, MASKS, MODEL_CONFIG, RUNNER, RUNNER_MODULE, Seams
from .attention_inputs import Inputs, Kind, Shape

ALIGNMENT = 128  # of the lengths that a mend gives the kernel
TILE = 2048  # the most queries that a mend gives the kernel with a mask
FAST_KEYS = 16384  # the most keys that the kernel's fast softmax is trusted with

LAYER = "vllm_gaudi.attention.backends.hpu_attn:HPUAttentionImpl"
SEAMS: Seams = {
    LAYER: """fused_scaled_dot_product_attention head_size is_chunked_attention num_heads
        num_kv_heads scale sinks sliding_window
        forward(layer, query, key, value, kv_cache, attn_metadata)""",
    "vllm_gaudi.v1.attention.backends.hpu_attn:HPUAttentionMetadataV1": "make_prefill_metadata",
    ATTENTION: "attn_bias seq_lens_tensor",
    RUNNER_MODULE: "trim_attn_metadata",
    f"{RUNNER_MODULE}:HpuModelAdapter": "metadata_processor",
    MASKS: "process_metadata(attn_metadata, batch_size, seq_len, device, dtype)",
    RUNNER: "attn_block_size max_num_batched_tokens model model_has_chunked_attention",
    MODEL_CONFIG: "max_model_len use_mla",
}
LATENT_SEAMS: Seams = {
    "vllm_gaudi.attention.backends.hpu_attn:HPUMLAImpl": "qk_head_dim",
    "vllm_gaudi.extension.ops": "prompt_attention",
}


def is_quantized(layer: Any) -> bool:
    """FP8 attention has a kernel of another class."""
    return type(layer.fused_scaled_dot_product_attention).__name__ != "ModuleFusedSDPA"


def kind_of(model: LoadedModel, layer: Any) -> Kind:
    is_fp8 = model.is_fused and is_quantized(layer)
    if model.config.use_mla:  # each head has keys of its own, so all heads could take gigabytes
        heads = min(layer.num_heads, 16)
        return Kind(None, None, False, is_fp8, heads, heads, layer.qk_head_dim)
    chunk = model.stated("attention_chunk_size") if layer.is_chunked_attention else None
    sizes = layer.num_heads, layer.num_kv_heads, layer.head_size
    return Kind(layer.sliding_window, chunk, layer.sinks is not None, is_fp8, *sizes)


def shapes_of(model: LoadedModel, kind: Kind) -> list[Shape]:
    """At most nine, cut to what this server can meet. Where keys are many, queries are few."""
    longest, most_tokens = model.config.max_model_len, model.runner.max_num_batched_tokens
    reach = kind.reach if kind.reach < longest else 0
    # Some runners leave the window to the kernel only for whole slices above this threshold.
    sliced = max(model.setting("VLLM_FUSEDSDPA_SLIDE_THLD") or 8192, reach + 2 * TILE)
    wanted = [
        (0, reach + 160),  # an unaligned bucket, as the runner makes when it has none that fits
        (0, 128),
        (reach + 256, 128),
        (reach + 16, TILE + 160),
        (max(reach, most_tokens) + 8192, 128),  # vllm-gaudi's slicing drops masks this far back
        (FAST_KEYS, 160),
        (2 * FAST_KEYS, 128),
    ]
    if model.is_fused:  # unfused attention would hold every logit of these
        wanted += [(0, _round_up(sliced, 1024)), (0, FAST_KEYS + 128)]
    if "fast_softmax_on_long_prompts" in model.unmended:  # it must not fail another fault's check
        longest = min(longest, FAST_KEYS - 2 * ALIGNMENT)
    shapes = []
    for context, tokens in wanted:
        tokens = min(tokens, most_tokens, _round_up(longest, ALIGNMENT))
        context = max(0, min(context, longest - tokens))
        shapes.append(Shape(_round_up(context, model.runner.attn_block_size), tokens))
    return list(dict.fromkeys(shapes))


def passes(
    model: LoadedModel, fault: Fault, layers: list[Any], inputs: Inputs, is_mended: bool = True
) -> bool:
    """Whether these layers are right as they are now, on every rank."""
    from ...hpu import hpu_execution
    from ..core.worker.ranks import tensor_parallel_ranks
    from ..core.worker.startup import is_calibrating
    from .attention_probe import largest_error

    kinds: dict[Kind, list[Any]] = {}
    for layer in layers:
        kinds.setdefault(kind_of(model, layer), []).append(layer)
    execution, verdicts = hpu_execution(may_compile=False), []
    execution.settle()
    for kind, alike in kinds.items():
        results = model.attention_checks.setdefault(str(kind), {})
        results[fault.name] = Checked("failed", math.inf)  # this stands if the check itself raises
        if is_calibrating():  # our inputs would distort its ranges, which must fit the mends
            results[fault.name] = Checked("skipped", math.nan)
            verdicts.append(is_mended)
            continue
        layer = alike[len(alike) // 2]  # the first and the last have extreme FP8 scales
        shapes = filter(inputs.suits, shapes_of(model, kind))
        error = largest_error(model, layer, kind, shapes, inputs, execution)
        verdicts.append(not tensor_parallel_ranks().any(error > 1))
        result = "failed" if not verdicts[-1] else "mended" if is_mended else "right"
        results[fault.name] = Checked(result, error)
    return bool(verdicts) and all(verdicts)


def adopt(
    model: LoadedModel,
    fault: Fault,
    layers: list[Any],
    inputs: Inputs,
    mend: Callable[[Call], Call],
    part: Callable[[Any], Any] = lambda layer: layer.fused_scaled_dot_product_attention,
) -> Any:
    """Mends the forward of that part of each layer, and keeps the mend only if it passes."""
    originals = {part(layer): part(layer).forward for layer in layers}
    for module, forward in originals.items():
        module.forward = mend(forward)

    def take_off() -> None:
        for module, forward in originals.items():
            module.forward = forward

    return keep_or_take_off(model, fault, layers, inputs, take_off)


def keep_or_take_off(
    model: LoadedModel, fault: Fault, layers: list[Any], inputs: Inputs, take_off: Call
) -> Any:
    """Checks a mend that is on. Returns what a fault's `mend` hook returns."""
    is_kept = False
    try:
        is_kept = passes(model, fault, layers, inputs)
    finally:
        if not is_kept:
            take_off()
    return is_kept or (passes(model, fault, layers, inputs, is_mended=False) and NOT_AFFECTED)


def _round_up(length: int, step: int) -> int:
    return length + -length % step
