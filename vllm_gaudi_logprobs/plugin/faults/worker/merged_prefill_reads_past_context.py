"""With merged prefill, a chunk that starts inside a KV block attends to the rest of that block.

The runner's mask opens whole context blocks. This closes the slots past the context's end.
"""

import math
from typing import Any

from ...patching.hooks import Call, shadowed
from ...patching.seams import RUNNER, RUNNER_MODULE, Runner
from .. import Fault, merges_prefills

FAULT = Fault(
    "merged_prefill_reads_past_context",
    "with VLLM_MERGED_PREFILL, a prompt of several chunks may get wrong numbers",
    {
        RUNNER: "attn_block_size _make_attn_bias()",
        f"{RUNNER_MODULE}:BatchContents": "context_lens",
    },
    guards_reuse=merges_prefills,
    in_model=lambda model: model.runner.use_merged_prefill,
)


@FAULT.around(RUNNER, "_form_prefill_batch")
def form(call: Call, runner: Runner, contents: Any) -> Any:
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
