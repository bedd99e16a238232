"""What the faults in a model's routed experts share."""

import functools
from typing import Any

from ...patching.hooks import Call, wrap
from ...patching.seams import Seams
from .. import LoadedModel

EXPERTS = "vllm.model_executor.layers.fused_moe.routed_experts:RoutedExperts"
ROUTING: Seams = {
    EXPERTS: """e_score_correction_bias renormalize routed_scaling_factor scoring_func
        use_grouped_topk"""
}


def plainly_routed(model: LoadedModel) -> list[Any]:
    """The experts that vllm-gaudi routes with a softmax of its own."""
    layers = model.of_class("RoutedExperts")
    return [x for x in layers if not (x.use_grouped_topk or x.custom_routing_function)]


def wants_a_plain_softmax(layer: Any) -> bool:
    return layer.scoring_func == "softmax" and layer.e_score_correction_bias is None


def route_as_configured(layers: list[Any]) -> bool:
    """Each of vllm-gaudi's paths, quantized or not, honours a custom routing function."""
    if any(layer.scoring_func not in ("softmax", "sigmoid") for layer in layers):
        return False
    for layer in layers:
        layer.custom_routing_function = functools.partial(_route, layer)
    return True


def _route(layer: Any, gating_output: Any, topk: int, **unused: Any) -> tuple[Any, Any]:
    """The weights and the ids of each token's experts, both [tokens, top k]."""
    logits, bias = gating_output.float(), layer.e_score_correction_bias
    scores = logits.softmax(-1) if layer.scoring_func == "softmax" else logits.sigmoid()
    ids = (scores if bias is None else scores + bias).topk(topk).indices
    weights = scores.gather(-1, ids)  # the bias only chooses
    if layer.renormalize:
        weights = weights / weights.sum(-1, keepdim=True)
    # Of vLLM's own routers without groups, only the one with a bias applies this factor.
    return weights if bias is None else weights * layer.routed_scaling_factor, ids


def flatten_inputs(blocks: list[Any]) -> None:
    """vLLM's blocks expect [tokens, hidden], and the runner passes [batch, tokens, hidden]."""
    for block in blocks:
        wrap(block, "forward", _on_flat_input)


def _on_flat_input(call: Call, hidden: Any) -> Any:
    return call(hidden=hidden.flatten(0, -2)).view(hidden.shape)
