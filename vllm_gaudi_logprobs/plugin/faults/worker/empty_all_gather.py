"""Under sync scheduling, a chunk in mid-prompt has no row of logits.

With tensor parallelism the ranks then all-gather an empty tensor, which the device refuses. This
projects one row, as for any last chunk, and drops it.
"""

from typing import Any

from ...patching.hooks import Call
from ...patching.seams import RUNNER, Runner
from .. import Fault

FAULT = Fault(
    "empty_all_gather",
    "with tensor parallelism and sync scheduling, a long prompt stops the engine",
    {"vllm.config.parallel:ParallelConfig": "tensor_parallel_size"},
    releases="v0.26.0 and v0.30.0, as operators report from cards",
    is_reproduced=False,
)


@FAULT.around(RUNNER, "_execute_model_generic")
def project_one_row(
    call: Call,
    runner: Runner,
    token_ids: Any,
    position_ids: Any,
    attn_metadata: Any,
    logits_indices: Any,
) -> Any:
    """Projects one row where the ranks would gather none."""
    if runner.parallel_config.tensor_parallel_size == 1 or logits_indices.numel():
        return call()
    output, auxiliary, rows, logits, *more = call(logits_indices=logits_indices.new_zeros(1))
    return output, auxiliary, rows[:0], logits[:0], *more
