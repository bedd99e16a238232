"""Faults in the tables of rotary position embeddings."""

import math
from typing import Any

from ..patching.fault import PULLS, Fault, LoadedModel
from ..patching.seams import MODEL_CONFIG, Seams
from .configs import BACK_END, on_the_back_end, stated_rope

_FOLDER = "vllm.model_executor.layers.rotary_embedding"
_ROPE = f"{_FOLDER}.base:RotaryEmbeddingBase"
_TABLES: Seams = {_ROPE: "cos_sin_cache _compute_cos_sin_cache()"}
_ACCURATE_POSITIONS = 131072


def _rebuild_on_the_host(ropes: list[Any]) -> None:
    import torch

    from ...hpu import hpu_execution

    for rope in ropes:
        with torch.device("cpu"):
            accurate = rope._compute_cos_sin_cache().to(rope.cos_sin_cache.dtype)
        rope.cos_sin_cache.copy_(accurate)
    hpu_execution(may_compile=False).settle()  # before warm-up, in which nothing is computed


def _stated_yarn_scale(model: LoadedModel) -> Any:
    """The scale of cos and sin, if the config overrides YaRN's own. The back end obeys that."""
    rope = stated_rope(model, "yarn")
    if not rope or on_the_back_end(model):
        return None
    if rope.get("attention_factor") or not (rope.get("mscale") and rope.get("mscale_all_dim")):
        return rope.get("attention_factor")
    growth = 0.1 * math.log(max(rope["factor"], 1))
    return (1 + growth * rope["mscale"]) / (1 + growth * rope["mscale_all_dim"])


def _misscaled(model: LoadedModel) -> list[Any]:
    scale = _stated_yarn_scale(model)
    ropes = model.of_class("YaRNScalingRotaryEmbedding") if scale else []
    return [rope for rope in ropes if not math.isclose(rope.mscale, scale, rel_tol=1e-3)]


# Outside DeepSeek's models, vLLM ignores `mscale`, `mscale_all_dim` and `attention_factor`.
YARN_SCALE = Fault(
    "yarn_scale_ignored",
    "all scores are off: YaRN does not scale attention as the config says",
    _TABLES | BACK_END,
    at_risk=lambda model: bool(_stated_yarn_scale(model)),
    in_model=lambda model: bool(_misscaled(model)),
)


@YARN_SCALE.mend(f"{_FOLDER}.yarn_scaling_rope:YaRNScalingRotaryEmbedding", "mscale")
def scale_as_stated(model: LoadedModel) -> bool:
    """Builds YaRN's table again, with the scale that transformers would use."""
    ropes = _misscaled(model)
    for rope in ropes:
        rope.mscale = _stated_yarn_scale(model)
    _rebuild_on_the_host(ropes)
    return True


def _rotates_far_positions(model: LoadedModel) -> bool:
    is_stated = model.stated("rope_parameters") or model.stated("rope_theta")
    has_rope = is_stated and model.stated("position_embedding_type") != "nope"
    is_far = model.config.max_model_len > _ACCURATE_POSITIONS
    return bool(is_far and (has_rope or model.having("cos_sin_cache")))


# The card's cos and sin are inaccurate for large angles, and vLLM builds the RoPE table there. The
# mend stays on in a release that builds the table on the host, where it changes no value.
FAR_POSITIONS = Fault(
    "far_positions",
    f"scores past about position {_ACCURATE_POSITIONS} are off: the RoPE table is inaccurate there",
    _TABLES | {MODEL_CONFIG: "max_model_len"},
    releases="v0.26.0, as operators report from cards",
    upstream=f"{PULLS}1816",
    is_reproduced=False,
    remedy="Score shorter prompts, or accept the fault on vllm-gaudi v0.30.0, which mends it.",
    at_risk=_rotates_far_positions,
    reaches=lambda request, found: request.num_prompt_tokens > _ACCURATE_POSITIONS,
)


@FAR_POSITIONS.mend(_ROPE, "cos_sin_cache")
def rebuild_long_tables(model: LoadedModel) -> bool:
    """Builds each long RoPE table again, on the host."""
    ropes = [
        it for it in model.having("cos_sin_cache") if len(it.cos_sin_cache) > _ACCURATE_POSITIONS
    ]
    _rebuild_on_the_host(ropes)
    return bool(ropes)  # LongRoPE and the Transformers back end have no such table
