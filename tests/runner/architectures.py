"""What the sweep serves: each causal LM of transformers that vLLM takes, and some variants."""

import functools
import json
import re
from collections.abc import Callable
from dataclasses import dataclass, field, replace

import transformers
from transformers.models.auto import modeling_auto

from tests.runner.environment import UNFUSED
from tests.runner.families import (
    BIASED,
    GLM_ROPE,
    MIXED,
    QWEN_TOWER,
    SHORT,
    TOWER,
    qwen_processor,
    rope,
)
from tests.runner.harness import Engine
from tests.runner.shrink import shrunk
from tests.runner.tiny import Tiny
from vllm_gaudi_logprobs.plugin.patching.drift import source_of

_WITH_IMAGES = modeling_auto.MODEL_FOR_IMAGE_TEXT_TO_TEXT_MAPPING_NAMES


@dataclass
class Case:
    model_type: str
    settings: dict = field(default_factory=dict)  # of its config, over the shrunk defaults
    tower: dict | None = None  # the rest of a multimodal config; only text is scored
    saved: dict = field(default_factory=dict)  # what published configs have, and transformers' lack
    options: dict = field(default_factory=dict)  # of the engine
    env: dict = field(default_factory=dict)
    processor: Callable | None = None  # for a model that cannot start with its tower off

    def build(self, path):
        model = Tiny.of_any_type(self.model_type, self.settings, self.tower).save(
            path, self.processor
        )
        config = json.loads((path / "config.json").read_text())
        (path / "config.json").write_text(json.dumps(config | self.saved))
        return model

    def serve(self, model, env=None, **options):
        if self.processor:
            options = {"limit_mm_per_prompt": {"image": 1, "video": 0}} | options
        elif self.model_type in _WITH_IMAGES:
            options |= {"language_model_only": True}
        options = {"max_num_batched_tokens": 1024} | self.options | options
        return Engine(model, self.env | (env or {}), **options)


MROPE = rope("default", mrope_section=[4, 6, 6])
LATENT = {"num_key_value_heads": 4}
DEEPSEEK = LATENT | BIASED
HUNYUAN = {"use_qk_norm": True}
CONVOLVED = {"layer_types": ["conv", "full_attention"], "block_dim": 128, "conv_dim": 128}
QWEN_3_5 = rope("default", mrope_section=[2, 1, 1], mrope_interleaved=True)
SPARSE = DEEPSEEK | {"num_hidden_layers": 2, "mlp_layer_types": ["dense", "sparse"]}
SPARSE |= {"layer_types": ["deepseek_sparse_attention"] * 2, "indexer_types": ["full"] * 2}
LONGCAT = LATENT | {"zero_expert_type": "identity", "zero_expert_num": 0, "qk_head_dim": 64}
QWEN_IDS = {name: value for name, value in QWEN_TOWER.items() if name.endswith("_id")}
PHI_MOE = {"lm_head_bias": True, "attention_bias": True}

# What the shrunk default config of a model type needs, or lacks of the published ones.
_OVERRIDES = {
    "cohere2_vision": {"logit_scale": 1.0},  # transformers leaves the scale out, unlike Cohere 2's
    "deepseek_v2": LATENT | {"n_group": 1},
    "deepseek_v3": DEEPSEEK,
    "dots1": {"n_shared_experts": 1, "sliding_window": None},
    "falcon": {"ffn_hidden_size": 512},
    "falcon_h1": {"mamba_d_ssm": 256},
    "glm4_moe": {"head_dim": 32},
    "glm4_moe_lite": DEEPSEEK | {"first_k_dense_replace": 1},
    "glm4v": GLM_ROPE | {"attention_bias": True},
    "glm4v_moe": GLM_ROPE | {"head_dim": 32, "use_qk_norm": False},
    "glm_ocr": rope("default", mrope_section=[4, 6, 6], partial_rotary_factor=1.0),
    "granitemoehybrid": {"layer_types": ["mamba", "attention"]},
    "hunyuan_v1_dense": HUNYUAN,
    "hunyuan_v1_moe": HUNYUAN
    | {"moe_intermediate_size": 128, "use_mixed_mlp_moe": True, "num_shared_expert": 1},
    "hy_v3": {"expert_hidden_dim": 64},
    "jamba": {"attn_layer_period": 2, "attn_layer_offset": 1},
    "lfm2": CONVOLVED,
    "lfm2_vl": CONVOLVED,
    "lfm2_moe": CONVOLVED | {"num_dense_layers": 1},
    "mamba2": {"head_dim": 64},
    "laguna": {"num_attention_heads_per_layer": [4, 4]},
    "mellum": MIXED | {"use_sliding_window": True},
    "minicpm3": LATENT,
    "minimax_m2": {"rotary_dim": 32, "scoring_func": "sigmoid", "use_routing_bias": True},
    "paddleocr_vl": MROPE,
    "phi": {"intermediate_size": 512, "num_key_value_heads": 4},
    "qwen3_5": QWEN_3_5,
    "qwen3_5_moe": QWEN_3_5,
    "qwen3_vl": MROPE,
    "qwen3_vl_moe": MROPE | {"norm_topk_prob": True, "moe_intermediate_size": 32},
    "youtu": LATENT,
    "zamba2": {"num_key_value_heads": 4, "intermediate_size": 256},
}
CASES = {name: Case(name, settings) for name, settings in _OVERRIDES.items()} | {
    "dbrx": Case("dbrx", {"attn_config": {"rope_theta": 1e4, "clip_qkv": 8.0, "kv_n_heads": 2}}),
    "deepseek_v32": Case("deepseek_v32", SPARSE, options={"block_size": 128}),
    "gemma4": Case("gemma4", tower=TOWER),
    "glm_moe_dsa": Case("glm_moe_dsa", SPARSE, options={"block_size": 128}),
    "longcat_flash": Case("longcat_flash", LONGCAT, saved={"num_hidden_layers": 2}),
    "phimoe": Case("phimoe", PHI_MOE, saved={"architectures": ["PhiMoEForCausalLM"]}),
    "qwen2_vl": Case("qwen2_vl", MROPE, QWEN_IDS, processor=qwen_processor),
    "qwen2_5_vl": Case("qwen2_5_vl", MROPE, QWEN_TOWER, processor=qwen_processor),
}

# Variants, with a published config or a setting that gets past a stop.
ALIBI = UNFUSED | {"VLLM_CONTIGUOUS_PA": "1"}
BACK_END = {"model_impl": "transformers"}
_ORIGINAL = {"original_max_position_embeddings": 512}  # more than a long prompt's first chunk
LONGROPE = (
    rope("longrope", short_factor=[1.0] * 16, long_factor=[4.0] * 16, **_ORIGINAL) | _ORIGINAL
)
_PHI_MOE_ROPE = rope("longrope", **LONGROPE["rope_parameters"], short_mscale=1.25, long_mscale=1.25)
_YARN = functools.partial(rope, "yarn", factor=16.0, **SHORT)
MINISTRAL_3 = _YARN(mscale=1.0, mscale_all_dim=1.0, llama_4_scaling_beta=0.1)
# vLLM turns Mistral's params.json into these. transformers' DeepSeek has no such scale, so there it
# begins past every prompt.
MISTRALS_OWN = _YARN(apply_yarn_scaling=False) | {"llama_4_scaling": {"beta": 0.1, **SHORT}}
FAR_SCALE = {"llama_4_scaling": {"beta": 0.1, "original_max_position_embeddings": 2048}}
CASES |= {
    "bloom, unfused": Case("bloom", env=ALIBI),
    "mpt, unfused": Case("mpt", env=ALIBI),
    "falcon with ALiBi, unfused": Case(
        "falcon", {"ffn_hidden_size": 512, "alibi": True}, env=ALIBI
    ),
    "dots1 with an idle window": Case("dots1", {"n_shared_experts": 1}),
    "mellum without use_sliding_window": Case("mellum", MIXED),
    "gemma2, unfused": Case("gemma2", env=UNFUSED),
    "llama with dynamic RoPE": Case(
        "llama", rope("dynamic", factor=2.0) | {"max_position_embeddings": 600}
    ),
    "llama4_text, unfused": Case("llama4_text", env=UNFUSED),
    "mistral3 with Ministral 3": Case(
        "mistral3", shrunk("ministral3") | {"model_type": "ministral3"}
    ),
    "ministral3 with Mistral's config": Case("ministral3", MINISTRAL_3, saved=MISTRALS_OWN),
    "deepseek_v3 with Mistral Large 3's scale": Case("deepseek_v3", DEEPSEEK, saved=FAR_SCALE),
    "qwen3 with YaRN": Case("qwen3", _YARN()),
    "phi3 with LongRoPE": Case("phi3", LONGROPE),
    "phimoe with LongRoPE": replace(CASES["phimoe"], settings=PHI_MOE | _ORIGINAL | _PHI_MOE_ROPE),
    "qwen3_next with large blocks": Case(
        "qwen3_next", {"linear_key_head_dim": 128, "linear_value_head_dim": 160}
    ),
    "gemma3_text with a soft cap, back end": Case(
        "gemma3_text", {"final_logit_softcapping": 5.0}, options=BACK_END
    ),
    "granite, back end": Case("granite", options=BACK_END),
    "mistral, back end": Case("mistral", options=BACK_END),
    "phi3 with LongRoPE, back end": Case("phi3", LONGROPE, options=BACK_END),
    "smollm3, batched prefill": Case("smollm3", env={"VLLM_PROMPT_BS_BUCKET_MAX": "4"}),
}


def case_of(name):
    return CASES.get(name) or Case(name)


def names():
    """Those that vLLM has code for or hands to its Transformers back end, and the cases above."""
    registry = source_of("vllm.model_executor.models.registry").read_text()  # to import is slow
    native = {name.lower() for name in re.findall(r'"(\w+)": \(', registry)}
    text = modeling_auto.MODEL_FOR_CAUSAL_LM_MAPPING_NAMES
    served = {kind for kind, name in (text | _WITH_IMAGES).items() if name.lower() in native}
    served |= {
        kind
        for kind, name in text.items()
        if kind not in _WITH_IMAGES and getattr(transformers, name).is_backend_compatible()
    }
    return sorted(served | CASES.keys())
