"""Models that take a path of their own through the runner, for tests that need more than the sweep.

A new architecture needs no row here: see tests/runner/architectures.py.
"""

import math
import re
from collections.abc import Callable
from dataclasses import dataclass, field

import pytest
import transformers

from tests.runner.environment import VLLM
from tests.runner.harness import Engine
from tests.runner.tiny import Tiny
from tests.support.checks import BF16
from vllm_gaudi_logprobs.plugin.install import FAULTS

# Those in a model's own forward: they have a mend, or no patch at all.
MODEL_FAULTS = {
    name: it
    for name, it in FAULTS.items()
    if name == "large_blocks_lose_the_context"
    or not it.patches
    or any(patch.kind == "mend" and patch.hook.__name__ != "confirm" for patch in it.patches)
}


@dataclass
class Family:
    model_type: str
    settings: dict  # of its config, beside the tiny shape that all share
    without: dict  # settings or parameters, each with a value that takes one feature away
    tower: dict | None = None  # the rest of a multimodal config; only text is scored
    processor: Callable | None = None  # for a family that cannot start with its tower off
    env: dict = field(default_factory=dict)  # a setting that the row is about
    reuses: bool | None = True  # None if a test of its own counts what it reuses
    mends: str = ""  # the faults that the plugin must find and mend, in the order of its list
    refusal: tuple = (None, 0)  # a fault that remains, and the longest prompt that it reaches
    fp8: str | None = None  # the form of its weights, if they are quantized

    def build(self, path):
        if self.model_type in ("gpt_oss", "gemma4") and VLLM < (0, 25):
            pytest.skip("v0.24.0 cannot start with this model")
        model = Tiny(self.model_type, self.settings, self.tower)
        return model.save_in_fp8(path, self.fp8) if self.fp8 else model.save(path, self.processor)

    def serve(self, model, env=None, **options):
        """With the fused attention that cards use."""
        env = {"VLLM_PROMPT_USE_FUSEDSDPA": "1", **self.env, **(env or {})}
        if self.processor:
            options |= {"limit_mm_per_prompt": {"image": 1, "video": 0}}
        elif self.tower:
            options |= {"language_model_only": True}
        return Engine(model, env, **{"enable_prefix_caching": True} | options)

    @property
    def tolerance(self):
        """In nats. For FP8, the reference has the rounded weights, but rounds no activations."""
        return 1.0 if self.fp8 else BF16

    @property
    def decodes_rightly(self):
        """Within bf16's tolerance. A decode rounds a sliding window to whole KV blocks."""
        return self.settings.get("sliding_window") in (None, 2048) and not self.fp8


def _logged(pattern, engine):
    assert "the search for known faults raised" not in engine.log
    return list(dict.fromkeys(re.findall(f"vllm-gaudi-logprobs: {pattern}", engine.log)))


def mended(engine):
    """The faults in the model's own forward that an engine's or a server's log says are mended."""
    return [x for x in _logged(r"mended in this model: (\w+)", engine) if x in MODEL_FAULTS]


def refusing(engine):
    return _logged(r"the scored requests that this reaches are refused: (\w+)", engine)


def accepted(engine):
    return _logged(r"known fault (\w+):", engine)


def assert_refused(output, fault):
    (end,) = output.outputs
    assert end.finish_reason == "error" and not end.token_ids
    assert "(known_fault)" in end.stop_reason and f" {fault}: " in end.stop_reason


def _add_qwens_marks(tokenizer):
    names = ("vision_start", "vision_end", "video_pad", "image_pad")
    tokenizer.add_tokens([f"<|{name}|>" for name in names], special_tokens=True)


def qwen3_processor(tokenizer):
    _add_qwens_marks(tokenizer)
    images = transformers.Qwen2VLImageProcessor(min_pixels=64**2, max_pixels=448**2, patch_size=16)
    return transformers.Qwen3VLProcessor(images, tokenizer, transformers.Qwen3VLVideoProcessor())


def qwen_processor(tokenizer):
    _add_qwens_marks(tokenizer)
    images = transformers.Qwen2VLImageProcessor(min_pixels=112**2, max_pixels=336**2)
    return transformers.Qwen2_5_VLProcessor(images, tokenizer, transformers.Qwen2VLVideoProcessor())


def rope(kind, **values):
    return {"rope_parameters": {"rope_type": kind, "rope_theta": 10000.0, **values}}


PLAIN = rope("default")
SHORT = {"original_max_position_embeddings": 256}
YARN = rope("yarn", factor=8.0, beta_fast=32.0, beta_slow=1.0, truncate=True, **SHORT)
LLAMA3 = rope("llama3", factor=8.0, low_freq_factor=1.0, high_freq_factor=4.0, **SHORT)
LONGROPE = rope("longrope", short_factor=[1.0] * 8, long_factor=[4.0] * 8, **SHORT) | SHORT
NARROW = {"head_dim": 16}  # for families that derive it from the hidden size

WINDOW, NO_WINDOW = {"sliding_window": 128}, {"sliding_window": 2048}
MIXED = WINDOW | {"layer_types": ["sliding_attention", "full_attention"]}
GEMMA = MIXED | {"query_pre_attn_scalar": 32}
GEMMA4 = MIXED | {"global_head_dim": 64, "hidden_size_per_layer_input": 0}
SHARED_KV = {
    "num_hidden_layers": 4,
    "num_kv_shared_layers": 2,
    "layer_types": MIXED["layer_types"] * 2,
    "hidden_size_per_layer_input": 16,
    "vocab_size_per_layer_input": 1000,
}

TOP_2, TOP_1 = {"num_experts_per_tok": 2, "moe_intermediate_size": 64}, {"num_experts_per_tok": 1}
EXPERTS, LOCAL_EXPERTS = TOP_2 | {"num_experts": 4}, TOP_2 | {"num_local_experts": 4}
NORMED, UNNORMED = {"norm_topk_prob": True}, {"norm_topk_prob": False}
SHARED = EXPERTS | {"shared_expert_intermediate_size": 64}
GROUPS = TOP_2 | {"n_routed_experts": 4, "first_k_dense_replace": 1, "n_group": 1, "topk_group": 1}
LATENT = GROUPS | {
    "num_key_value_heads": 4,
    "kv_lora_rank": 32,
    "q_lora_rank": 32,
    "qk_nope_head_dim": 32,
    "qk_rope_head_dim": 32,
    "v_head_dim": 32,
    "routed_scaling_factor": 2.5,
}
BIASED = {"topk_method": "noaux_tc", "scoring_func": "sigmoid"}
NO_BIAS = {"e_score_correction_bias": 0}
UNSCALED = {"routed_scaling_factor": 1.0}

DELTA_NET = {
    "layer_types": ["linear_attention", "full_attention"],
    "linear_num_key_heads": 2,
    "linear_num_value_heads": 4,
    "linear_key_head_dim": 64,
    "linear_value_head_dim": 64,
}
MAMBA = {
    "layer_types": ["mamba", "attention"],
    "mamba_n_heads": 4,
    "mamba_d_state": 16,
    "mamba_chunk_size": 128,
    "num_local_experts": 0,
    "shared_intermediate_size": 128,
    "attention_multiplier": 0.25,
}
NO_MEMORY = {"A_log": 5}
LLAMA4 = {
    "attention_chunk_size": 128,
    "no_rope_layers": [1, 0],
    "intermediate_size_mlp": 128,
    "num_local_experts": 4,
}
NO_CHUNKS = {"attention_chunk_size": 2048}

_SMALL = {"hidden_size": 32, "intermediate_size": 32}
TOWER = {"vision_config": _SMALL | {"num_hidden_layers": 1, "num_attention_heads": 2}}
QWEN_TOWER = {
    "vision_config": _SMALL
    | {"depth": 2, "num_heads": 2, "out_hidden_size": 64, "fullatt_block_indexes": [1]},
    "vision_start_token_id": 996,
    "vision_end_token_id": 997,
    "video_token_id": 998,
    "image_token_id": 999,
}

GLM_ROPE = rope("default", mrope_section=[2, 3, 3], partial_rotary_factor=0.5)
GLM_TOWER = {
    "vision_config": _SMALL | {"depth": 1, "num_heads": 2, "out_hidden_size": 64},
    "image_token_id": 999,
    "video_token_id": 998,
}
UNFUSED = {"VLLM_PROMPT_USE_FUSEDSDPA": "0"}
CAPPED = GEMMA | {"attn_logit_softcapping": 2.0}
OLMOE = NARROW | EXPERTS | UNNORMED

FAMILIES = {
    "Llama 3.1": Family("llama", LLAMA3, PLAIN),
    "Mistral v0.1": Family("mistral", WINDOW, NO_WINDOW, mends="window_size_ignored"),
    "Qwen2.5-VL": Family(
        "qwen2_5_vl",
        NARROW | rope("default", mrope_section=[2, 3, 3]),
        {"q_proj.bias": 0},
        QWEN_TOWER,
        qwen_processor,
        mends="pixels_not_normalised" * (VLLM >= (0, 28)),
    ),
    "Qwen3": Family("qwen3", {}, {"q_norm.weight": 1}),
    "Qwen3-MoE": Family("qwen3_moe", EXPERTS | NORMED, UNNORMED),
    "Qwen3-Next": Family(
        "qwen3_next",
        DELTA_NET | SHARED,
        NO_MEMORY | UNNORMED,
        reuses=False,
        mends="large_blocks_lose_the_context",
    ),
    "Qwen3.5": Family(
        "qwen3_5",
        DELTA_NET | rope("default", mrope_section=[2, 1, 1], mrope_interleaved=True),
        NO_MEMORY,
        QWEN_TOWER,
        reuses=False,
        mends="large_blocks_lose_the_context",
    ),
    "Gemma 2": Family("gemma2", CAPPED, {}, refusal=("attention_soft_cap_ignored", math.inf)),
    "Gemma 2, unfused": Family(
        "gemma2",
        CAPPED,
        NO_WINDOW | {"attn_logit_softcapping": None},
        env=UNFUSED,
        mends="attention_soft_cap_ignored",
    ),
    "Gemma 3": Family("gemma3", GEMMA, NO_WINDOW, TOWER),
    "Gemma 4": Family("gemma4", GEMMA4, NO_WINDOW, TOWER),
    "Gemma 4 MoE": Family(
        "gemma4",
        GEMMA4 | EXPERTS | {"enable_moe_block": True, "top_k_experts": 2},
        NO_WINDOW | {"top_k_experts": 1},
        TOWER,
    ),
    "Gemma 4 E": Family("gemma4", GEMMA4 | SHARED_KV, NO_WINDOW, TOWER),
    "gpt-oss": Family(
        "gpt_oss",
        MIXED | LOCAL_EXPERTS | YARN,
        NO_WINDOW | {"sinks": -99},
        mends="attention_sinks_ignored long_chunk_stops_gpt_oss",
    ),
    "Cohere 2": Family("cohere2", NARROW | MIXED | {"logit_scale": 0.75}, NO_WINDOW),
    "Granite 4-H": Family("granitemoehybrid", NARROW | MAMBA, NO_MEMORY, reuses=None),
    "Phi-3 4k": Family("phi3", NARROW | NO_WINDOW, WINDOW),
    "Phi-4-mini": Family(
        "phi3",
        NARROW | LONGROPE | NO_WINDOW,
        PLAIN,
        mends="longrope_stops_the_engine",
        refusal=("longrope", 256),
    ),
    "GLM-4.5V": Family(
        "glm4v_moe",
        GROUPS | GLM_ROPE | {"use_qk_norm": False},
        NO_BIAS,
        GLM_TOWER,
        mends="glm_experts_stop_on_batches",
    ),
    "DeepSeek V3": Family(
        "deepseek_v3", LATENT | BIASED | {"n_group": 2}, UNSCALED | NO_BIAS | {"topk_group": 2}
    ),
    "OLMoE": Family("olmoe", OLMOE, TOP_1 | NORMED, mends="experts_renormalised"),
    "Llama 4": Family(
        "llama4", LLAMA4, NO_CHUNKS, TOWER, reuses=False, mends="expert_weight_on_output"
    ),
    "Llama 4 without experts": Family(
        "llama4",
        LLAMA4 | {"moe_layers": [], "interleave_moe_layer_step": 9},
        NO_CHUNKS,
        TOWER,
        reuses=False,
    ),
    "Laguna": Family(
        "laguna",
        SHARED | {"moe_routed_scaling_factor": 2.5},
        TOP_1 | NO_BIAS | {"moe_routed_scaling_factor": 1.0},
        mends="expert_routing router_bias_not_loaded",
    ),
    "Llama 3.1, FP8 by channel": Family("llama", LLAMA3, PLAIN, fp8="channel"),
    "Qwen2.5, FP8 by block": Family(
        "qwen2", NARROW, {"v_proj.bias": 0}, mends="fp8_bias_taken_for_a_scale", fp8="block"
    ),
    **{
        f"OLMoE, FP8 by {form}": Family(
            "olmoe", OLMOE | TOP_1, NORMED, mends="experts_renormalised", fp8=form
        )
        for form in ("channel", "block")
    },
}
