"""Finds a model's routed experts."""

from typing import Any

from .. import LoadedModel

EXPERTS = "vllm.model_executor.layers.fused_moe.routed_experts:RoutedExperts"


def experts(model: LoadedModel) -> list[Any]:
    from vllm.model_executor.layers.fused_moe.routed_experts import RoutedExperts

    return [layer for layer in model.layers if isinstance(layer, RoutedExperts)]


def plainly_routed(model: LoadedModel) -> list[Any]:
    """The experts that vllm-gaudi routes with a softmax of its own."""
    return [x for x in experts(model) if not (x.use_grouped_topk or x.custom_routing_function)]
