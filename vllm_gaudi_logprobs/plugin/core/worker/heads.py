"""A vLLM model's head as the scorer takes it: whole, or one tensor-parallel shard of it."""

import copy
from contextlib import ExitStack, suppress
from dataclasses import dataclass
from typing import Any

from torch import Tensor
from vllm.model_executor.layers.logits_processor import LogitsProcessor

from ....scoring.device import Execution, Group
from ....scoring.scorer import Head
from ....scoring.warmup import Probe
from ....settings import ROW_STEP
from ...patching.hooks import shadowed
from .gather import in_step


@dataclass(frozen=True)
class HeadCall:
    """How a model's `compute_logits` calls vLLM's logits processor."""

    processor: Any
    lm_head: Any
    bias: Tensor | None
    is_all_it_does: bool


def trace(model: Any) -> HeadCall | None:
    """Run `compute_logits` on placeholders, with the processor stubbed out.

    Any arithmetic on a placeholder raises. So if one goes in and the other comes out, the model
    does nothing of its own to the hidden states or the logits, whatever their values.
    """
    hidden, logits, calls = object(), object(), []

    def stub(processor: Any) -> Any:
        def forward(lm_head: Any, hidden_states: Any, embedding_bias: Any = None) -> Any:
            calls.append((processor, lm_head, embedding_bias))
            return logits if hidden_states is hidden else None

        return forward

    processors = [module for module in model.modules() if type(module) is LogitsProcessor]
    processors = [processor for processor in processors if "forward" not in vars(processor)]
    result = None
    with suppress(Exception), ExitStack() as stack:
        for processor in processors:
            stack.enter_context(shadowed(processor, "forward", stub(processor)))
        result = model.compute_logits(hidden)
    return HeadCall(*calls[0], result is logits) if len(calls) == 1 else None


def whole_head(
    model: Any, probe: Probe | None, vocab_size: int, ranks: Group, execution: Execution
) -> Head:
    """The model's own `compute_logits`, which gathers the logits on every rank."""

    def compute_logits(hidden: Tensor, lora_mask: Tensor | None) -> Any:
        if lora_mask is None:
            return model.compute_logits(hidden)
        from vllm_gaudi.extension.ops import LoraMask

        previous = LoraMask.getLoraMask()
        LoraMask.setLoraMask(lora_mask)
        try:
            return model.compute_logits(hidden)
        finally:
            LoraMask.setLoraMask(previous)

    project = in_step(compute_logits, model, ranks, execution)
    if probe:  # some models have fewer logits than their configuration has tokens
        inputs = probe.inputs(ROW_STEP)
        shape = execution.attempt("compute_logits on a probe tile", lambda: project(*inputs).shape)
        if not ranks.any(shape is None) and shape:
            vocab_size = shape[-1]
    return Head(project, vocab_size, ranks)


def shard_head(call: HeadCall | None, vocab_size: int, ranks: Group) -> Head | None:
    """This rank's part of the head, if that provably gives what `compute_logits` gives."""
    if call is None or not call.is_all_it_does or call.processor.logits_as_input:
        return None
    lm_head, size = call.lm_head, getattr(call.lm_head, "num_embeddings_per_partition", 0)
    if not (
        getattr(lm_head, "tp_size", 1) == ranks.size > 1
        # Added embeddings sit at the end of each shard, so ids would not map to columns.
        and getattr(lm_head, "num_added_embeddings", None) == 0
        and size * (ranks.size - 1) < vocab_size <= size * ranks.size
    ):
        return None

    # vLLM's own code applies the bias, the soft cap and the scale; only the gather is left out.
    processor = copy.copy(call.processor)
    processor._gather_logits = lambda logits, *args, **kwargs: logits

    def project(hidden: Tensor, lora_mask: Tensor | None) -> Any:
        return processor.forward(lm_head, hidden, call.bias)[:, : len(head.own)]

    head = Head(project, vocab_size, ranks, size)
    return head
