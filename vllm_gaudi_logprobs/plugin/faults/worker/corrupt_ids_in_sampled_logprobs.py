"""In lazy mode, int64 ids that are concatenated and then cast read back corrupt.

The sampler does that for each token's logprobs, which every `echo` request asks for. This casts
first, which gives the same result where upstream has mended the fault.
"""

import inspect
from typing import Any

from ...patching.hooks import Call
from ...patching.seams import RUNNER, RUNNER_MODULE, Runner
from .. import PULLS, Fault

FAULT = Fault(
    "corrupt_ids_in_sampled_logprobs",
    "in lazy mode, a sampled token's logprobs may have corrupt ids, which can stop the API server",
    {
        RUNNER: "sampler",
        f"{RUNNER_MODULE}:Sampler": "gather_logprobs",
    },
    releases="v0.26.0 and v0.30.0, as operators report from cards",
    is_reproduced=False,
    upstream=f"{PULLS}1823",
)


@FAULT.around(RUNNER, "__init__")
def cast_first(call: Call, runner: Runner) -> None:
    """In lazy mode, gives the sampler a `gather_logprobs` that casts before it concatenates."""
    from ....hpu import is_lazy

    call()
    # A release that passes more arguments means something else by the function.
    if len(inspect.signature(runner.sampler.gather_logprobs).parameters) == 3 and is_lazy():
        runner.sampler.gather_logprobs = _gather


def _gather(logprobs: Any, num_logprobs: int, token_ids: Any) -> Any:
    """`logprobs` is [rows, vocabulary]. Column 0 of the result is each row's sampled token."""
    import torch
    from vllm.v1.outputs import LogprobsTensors

    ids = token_ids[:, None]
    scores = logprobs.gather(-1, ids)
    ranks, ids = (logprobs >= scores).sum(-1), ids.int()
    if num_logprobs:
        # On Gaudi `topk` sorts the whole row, which the best token alone does not need.
        top = logprobs.topk(num_logprobs) if num_logprobs > 1 else logprobs.max(-1, keepdim=True)
        ids, scores = torch.cat((ids, top[1].int()), 1), torch.cat((scores, top[0]), 1)
    return LogprobsTensors(ids, scores, ranks)
