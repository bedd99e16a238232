"""Faults in a model's routed experts."""

import functools
from collections.abc import Iterable, Iterator
from typing import Any

from ..patching.fault import FIELD_REPORTS, PULLS, Fault, LoadedModel
from ..patching.feature import OWN_PREFIX
from ..patching.hooks import Call, wrap_each
from ..patching.seams import Seams

EXPERTS = "vllm.model_executor.layers.fused_moe.routed_experts:RoutedExperts"
ROUTING: Seams = {
    EXPERTS: """e_score_correction_bias renormalize routed_scaling_factor scoring_func
        use_grouped_topk"""
}


def _plainly_routed(model: LoadedModel) -> list[Any]:
    """The experts that vllm-gaudi routes with a softmax of its own."""
    layers = model.of_class("RoutedExperts")
    return [x for x in layers if not (x.use_grouped_topk or x.custom_routing_function)]


def _wants_a_plain_softmax(layer: Any) -> bool:
    return layer.scoring_func == "softmax" and layer.e_score_correction_bias is None


def _route_as_configured(layers: list[Any]) -> bool:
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


def _has_experts(model: LoadedModel) -> bool:
    counts = ("num_experts", "num_local_experts", "n_routed_experts", "moe_num_experts")
    is_off = model.stated("moe_layers") == [] or model.stated("enable_moe_block") is False
    return any(map(model.stated, counts)) and not is_off


def _misrouted(model: LoadedModel) -> list[Any]:
    return [layer for layer in _plainly_routed(model) if not _wants_a_plain_softmax(layer)]


# vllm-gaudi routes experts without groups by a plain softmax, whatever the model says.
MISROUTED = Fault(
    "expert_routing",
    "all scores are off: the router's sigmoid and bias are ignored",
    ROUTING,
    upstream=f"{PULLS}1922",
    at_risk=_has_experts,
    in_model=lambda model: bool(_misrouted(model)),
)


@MISROUTED.mend(EXPERTS, "custom_routing_function")
def route_with_the_bias(model: LoadedModel) -> bool:
    """Routes with the model's own scoring function and bias."""
    return _route_as_configured(_misrouted(model))


def _rescaled(model: LoadedModel) -> list[Any]:
    return [x for x in _plainly_routed(model) if _wants_a_plain_softmax(x) and not x.renormalize]


# vllm-gaudi scales the chosen experts' weights to sum to 1, whatever the model says.
RENORMALISED = Fault(
    "experts_renormalised",
    "all scores are off: the experts' weights are scaled to sum to 1",
    ROUTING,
    upstream=f"{PULLS}1922",
    at_risk=_has_experts,
    in_model=lambda model: bool(_rescaled(model)),
)


@RENORMALISED.mend(EXPERTS, "custom_routing_function")
def route_without_scaling(model: LoadedModel) -> bool:
    """Leaves the chosen experts' weights as the softmax gives them."""
    return _route_as_configured(_rescaled(model))


_CERTAIN = 30  # a logit whose sigmoid is exactly 1 in fp32


def _weighing_inputs(model: LoadedModel) -> list[Any]:
    return [x for x in model.of_class("RoutedExperts") if x.apply_router_weight_on_input]


# Llama 4 weighs an expert's input, and vllm-gaudi weighs its output. This weighs the input, and
# passes on router logits that give the same expert a weight of 1. So a release that has mended the
# fault does not weigh twice.
WEIGHT_ON_OUTPUT = Fault(
    "expert_weight_on_output",
    "all scores are off: an expert's output is weighted in place of its input",
    {EXPERTS: "apply_router_weight_on_input top_k forward_monolithic(x, router_logits)"},
    upstream=f"{FIELD_REPORTS}moe-router-weight-on-input.md",
    at_risk=lambda model: model.model_type.startswith("llama4") and _has_experts(model),
    in_model=lambda model: bool(_weighing_inputs(model)),
)


@WEIGHT_ON_OUTPUT.mend(EXPERTS, "forward_monolithic")
def weigh_inputs(model: LoadedModel) -> bool:
    """Weighs the input of each token's one expert, as Llama 4 does."""
    layers = _weighing_inputs(model)
    if not model.of_class("Llama4MoE") or any(layer.top_k != 1 for layer in layers):
        return False
    return wrap_each(layers, "forward_monolithic", _on_weighted_input)


def _on_weighted_input(call: Call, x: Any, router_logits: Any) -> Any:
    best = router_logits.max(-1, keepdim=True).values
    weight = best.float().sigmoid().to(x.dtype).view(*x.shape[:-1], 1)
    return call(x=x * weight, router_logits=(router_logits == best).to(best.dtype) * _CERTAIN)


_BIAS = "e_score_correction_bias"
_LAGUNA = "vllm.model_executor.models.laguna:LagunaModel"
_LOADED = f"{OWN_PREFIX}loaded_biases"  # the names of those that the hook has copied

# Laguna's checkpoints keep the router's bias among the experts' weights, where vLLM skips it.
ROUTER_BIAS = Fault(
    "router_bias_not_loaded",
    "all scores are off: the router's bias stays 0",
    {EXPERTS: _BIAS},
    at_risk=lambda model: model.model_type == "laguna",
)


@ROUTER_BIAS.around(_LAGUNA, "load_weights")
def load_the_bias(call: Call, model: Any, weights: Iterable[tuple[str, Any]]) -> Any:
    """Copies the router's bias as the model's weights pass."""

    def passing() -> Iterator[tuple[str, Any]]:
        for name, weight in weights:
            if name.endswith(f".{_BIAS}"):  # vLLM keeps it deeper in that module
                for own, bias in model.named_parameters():
                    if own.startswith(name.removesuffix(_BIAS)) and own.endswith(_BIAS):
                        bias.data.copy_(weight.to(bias.dtype))
                        vars(model).setdefault(_LOADED, set()).add(own)
            yield name, weight

    return call(weights=passing())


@ROUTER_BIAS.mend(_LAGUNA, _LOADED)
def confirm_the_bias(model: LoadedModel) -> bool:
    """Confirms that each router has its bias, from the hook or from vLLM's own loader."""
    (laguna,) = model.of_class("LagunaModel")
    biases = {name: it for name, it in laguna.named_parameters() if name.endswith(_BIAS)}
    loaded = vars(laguna).get(_LOADED, ())
    return bool(biases) and all(name in loaded or it.cpu().any() for name, it in biases.items())
