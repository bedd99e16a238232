"""The runner and its Mamba kernels assume one prompt in a hybrid model's forward.

Only gated delta nets, as in Qwen3-Next, take a batch, and only without prefix caching or merging.
"""

from typing import Any

from ...patching import compat
from ...patching.hooks import Call
from ...patching.seams import RUNNER, RUNNER_MODULE, Runner
from .. import PULLS, Fault

FAULT = Fault(
    "batched_prefill_stops_a_hybrid_model",
    "on a hybrid model, two prompts in one forward may stop the engine",
    {
        RUNNER: "num_gdn num_mamba_like_layers use_merged_prefill use_prefix_caching",
        f"{RUNNER_MODULE}:BatchContents": "context_lens",
    },
    is_needed=lambda: compat.is_before(0, 28),
    releases="v0.24.0 and v0.26.0",
    upstream=f"{PULLS}1725",
)


@FAULT.around(RUNNER, "_can_merge_prefill_contents")
def keep_apart(call: Call, runner: Runner, lhs: Any) -> Any:
    """Gives each prompt of a hybrid model a forward of its own, unless it takes a batch."""
    takes_batch = runner.num_gdn and not (runner.use_prefix_caching or runner.use_merged_prefill)
    needs_one = runner.num_mamba_like_layers and not takes_batch
    return False if needs_one and lhs.context_lens else call()
