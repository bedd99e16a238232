"""Keeps tensor-parallel ranks in step around the all-gather inside `compute_logits`.

A rank that raised before the gather would leave the others waiting in it. So each rank casts one
vote for each projection, and they gather only if all have got that far.
"""

from collections.abc import Callable
from functools import partial
from typing import Any

import torch
from torch import Tensor
from vllm.model_executor.layers.logits_processor import LogitsProcessor

from ..device import Execution
from ..scorer import Projection


def any_rank(group: Any, flag: bool) -> bool:
    """Over the host's process group, which needs no device memory and waits for no kernel."""
    flags = torch.tensor([int(flag)])
    torch.distributed.all_reduce(flags, group=group.cpu_group)
    return bool(flags.item())


def in_step(project: Projection, model: Any, group: Any, execution: Execution) -> Projection:
    # A vLLM that gathers in some other way goes unguarded, but is still served.
    if group.world_size == 1 or not hasattr(LogitsProcessor, "_gather_logits"):
        return project
    processors = [module for module in model.modules() if isinstance(module, LogitsProcessor)]

    def guarded(hidden: Tensor, lora_mask: Tensor | None) -> Tensor:
        has_voted = False

        def vote_and_gather(gather: Callable[[Tensor], Any], logits: Tensor) -> Any:
            nonlocal has_voted
            if not has_voted:
                execution.mark_step()  # a lazy graph raises only when it is run
                has_voted = True
                if any_rank(group, False):
                    raise RuntimeError("the head raised an exception on another rank")
            return gather(logits)

        for processor in processors:
            processor._gather_logits = partial(vote_and_gather, processor._gather_logits)
        try:
            return project(hidden, lora_mask)
        finally:
            for processor in processors:
                del processor._gather_logits
            if not has_voted:  # it raised, or this head has no gather and nobody heeds the vote
                any_rank(group, True)

    return guarded
