"""Keeps tensor-parallel ranks in step around the all-gather inside `compute_logits`.

A rank that raised before the gather would leave the others waiting in it. So each rank casts one
vote for each projection, and they gather only if all have got that far.
"""

from contextlib import ExitStack
from functools import partial
from typing import Any

from torch import Tensor
from vllm.model_executor.layers.logits_processor import LogitsProcessor

from ....scoring.device import Execution, Group
from ....scoring.scorer import Projection
from ...patching.hooks import Call, shadowed


def in_step(project: Projection, model: Any, ranks: Group, execution: Execution) -> Projection:
    # A vLLM that gathers in some other way goes unguarded, but is still served.
    if ranks.size == 1 or not hasattr(LogitsProcessor, "_gather_logits"):
        return project
    processors = [module for module in model.modules() if isinstance(module, LogitsProcessor)]

    def guarded(hidden: Tensor, lora_mask: Tensor | None) -> Tensor:
        has_voted = False

        def vote_and_gather(gather: Call, *args: Any, **kwargs: Any) -> Any:
            nonlocal has_voted
            if not has_voted:
                execution.settle()  # the projection may have failed without raising yet
                has_voted = True
                if ranks.any(False):
                    raise RuntimeError("the head raised an exception on another rank")
            return gather(*args, **kwargs)

        try:
            with ExitStack() as stack:
                for processor in processors:
                    hook = partial(vote_and_gather, processor._gather_logits)
                    stack.enter_context(shadowed(processor, "_gather_logits", hook))
                return project(hidden, lora_mask)
        finally:
            # The other ranks wait for our vote, so cast it even if the projection raised. A head
            # without a gather also ends here; then no rank reads the result.
            if not has_voted:
                ranks.any(True)

    return guarded
