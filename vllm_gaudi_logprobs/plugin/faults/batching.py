"""Faults of forwards that hold several prompts, each in its own line or merged into one."""

import math
import os
from collections.abc import Callable
from typing import Any

from ..patching import compat
from ..patching.fault import PULLS, Fault
from ..patching.hooks import Call, shadowed
from ..patching.seams import (
    MODEL_CONFIG,
    RUNNER,
    RUNNER_MODULE,
    Runner,
    Seams,
)

_CONTENTS: Seams = {f"{RUNNER_MODULE}:BatchContents": "context_lens"}


def _keep_prompts_apart(fault: Fault, needs_it: Callable[[Runner], Any]) -> None:
    @fault.around(RUNNER, "_can_merge_prefill_contents")
    def refuse_to_merge(call: Call, runner: Runner, lhs: Any) -> Any:
        """Gives each prompt a forward of its own."""
        return False if lhs.context_lens and needs_it(runner) else call()


def _merges_prefills() -> bool:
    return os.environ.get("VLLM_MERGED_PREFILL", "").lower() in ("1", "true", "t", "yes", "y", "on")


def _batches_prompts(runner: Runner) -> bool:
    return bool(runner.use_merged_prefill or runner.max_prefill_batch_size > 1)


def _has_lora_or_eagle(runner: Runner) -> bool:
    """Eagle's drafter serves MTP and others too. Only n-grams are known to take a batch."""
    drafts = runner.speculative_config
    return bool(runner.lora_config or (drafts and drafts.method != "ngram"))


# The LoRA masks assume exactly one prompt in each line, so merging and padding break them. Eagle's
# drafter assumes one prompt in each forward.
LORA_AND_EAGLE = Fault(
    "batched_prefill_stops_lora_and_eagle",
    "with LoRA or Eagle, two prompts in one forward may stop the engine",
    _CONTENTS
    | {RUNNER: "max_prefill_batch_size", "vllm.config.speculative:SpeculativeConfig": "method"},
    at_risk=lambda model: _has_lora_or_eagle(model.runner) and _batches_prompts(model.runner),
)
_keep_prompts_apart(LORA_AND_EAGLE, _has_lora_or_eagle)


def _is_hybrid_without_batches(runner: Runner) -> bool:
    takes_batch = runner.num_gdn and not (runner.use_prefix_caching or runner.use_merged_prefill)
    return bool(runner.num_mamba_like_layers and not takes_batch)


# The runner and its Mamba kernels assume one prompt in a hybrid model's forward. Only gated delta
# nets, as in Qwen3-Next, take a batch, and only without prefix caching or merging.
HYBRID = Fault(
    "batched_prefill_stops_a_hybrid_model",
    "on a hybrid model, two prompts in one forward may stop the engine",
    _CONTENTS
    | {
        MODEL_CONFIG: "is_hybrid",
        RUNNER: "max_prefill_batch_size num_gdn num_mamba_like_layers use_prefix_caching",
    },
    at_risk=lambda model: model.config.is_hybrid and _batches_prompts(model.runner),
    in_model=lambda model: (
        _is_hybrid_without_batches(model.runner) and _batches_prompts(model.runner)
    ),
    is_needed=lambda: compat.is_before(0, 28),
    releases="v0.24.0 and v0.26.0",
    upstream=f"{PULLS}1725",
)
_keep_prompts_apart(HYBRID, _is_hybrid_without_batches)


def _merges_local_attention(runner: Runner) -> bool:
    return bool(
        runner.use_merged_prefill and (runner.sliding_window or runner.model_has_chunked_attention)
    )


# The masks for sliding windows and for attention in chunks ignore the borders between prompts.
LOCAL_ATTENTION = Fault(
    "merged_prompts_see_each_other",
    "with VLLM_MERGED_PREFILL and local attention, prompts attend to each other",
    _CONTENTS | {RUNNER: "model_has_chunked_attention sliding_window"},
    guards_reuse=lambda config: bool(config.get_sliding_window()) and _merges_prefills(),
    at_risk=lambda model: (
        model.runner.use_merged_prefill
        and bool(model.stated("sliding_window") or model.stated("attention_chunk_size"))
    ),
    in_model=lambda model: _merges_local_attention(model.runner),
)
_keep_prompts_apart(LOCAL_ATTENTION, _merges_local_attention)


# With merged prefill, a chunk that starts inside a KV block attends to the rest of that block. The
# runner's mask opens whole context blocks. This closes the slots past the context's end.
PAST_CONTEXT = Fault(
    "merged_prefill_reads_past_context",
    "with VLLM_MERGED_PREFILL, a prompt of several chunks may get wrong numbers",
    _CONTENTS | {RUNNER: "attn_block_size _make_attn_bias()"},
    guards_reuse=lambda config: _merges_prefills(),
    at_risk=lambda model: model.runner.use_merged_prefill,
)


@PAST_CONTEXT.around(RUNNER, "_form_prefill_batch")
def close_unused_slots(call: Call, runner: Runner, contents: Any) -> Any:
    """Closes the slots of a context block that lie past the context's end."""
    make_bias, lengths = runner._make_attn_bias, list(contents.context_lens)

    def make_tight_bias(*args: Any, **kwargs: Any) -> Any:
        # On the host: [1, 1, tokens, each request's context blocks and then the tokens].
        bias, column = make_bias(*args, **kwargs), 0
        for length in lengths:
            end = column + length + -length % runner.attn_block_size
            bias[..., column + length : end] = -math.inf
            column = end
        return bias

    with shadowed(runner, "_make_attn_bias", make_tight_bias):
        return call()
