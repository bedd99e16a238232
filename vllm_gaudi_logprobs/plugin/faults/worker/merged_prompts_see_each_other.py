"""The masks for sliding windows and for attention in chunks ignore the borders between prompts.

With merged prefill, a model with such local attention now runs one prompt in each forward.
"""

from typing import Any

from ...patching.hooks import Call
from ...patching.seams import RUNNER, RUNNER_MODULE, Runner
from .. import Fault, has_window, merges_prefills

FAULT = Fault(
    "merged_prompts_see_each_other",
    "with VLLM_MERGED_PREFILL and local attention, prompts attend to each other",
    {
        RUNNER: "model_has_chunked_attention sliding_window",
        f"{RUNNER_MODULE}:BatchContents": "context_lens",
    },
    guards_reuse=lambda model: has_window(model) and merges_prefills(model),
    in_model=lambda model: _merges_local_attention(model.runner),
)


def _merges_local_attention(runner: Runner) -> bool:
    is_local = runner.sliding_window or runner.model_has_chunked_attention
    return bool(runner.use_merged_prefill and is_local)


@FAULT.around(RUNNER, "_can_merge_prefill_contents")
def keep_apart(call: Call, runner: Runner, lhs: Any) -> Any:
    """With merged prefill and local attention, gives each prompt a forward of its own."""
    return False if _merges_local_attention(runner) and lhs.context_lens else call()
