"""Shrinks the default config of any model type, so that a short prompt meets each feature."""

import re

import transformers

WINDOW, ORIGINAL_LENGTH = 128, 256
# Each value, and the names under which configs have it.
_SIZES = {
    1000: "vocab_size vocab_size_per_layer_input decoder_vocab_size",
    2048: "max_position_embeddings n_positions max_seq_len",
    128: """hidden_size n_embd d_model embedding_size word_embed_proj_dim lru_width mamba_d_ssm
        intermediate_size intermediate_size_mlp ffn_dim ffn_hidden_size decoder_ffn_dim
        encoder_ffn_dim dff dense_intermediate_size alignment_intermediate_size mamba_chunk_size
        chunk_size embed_dim mlp_dim out_hidden_size text_hidden_size encoder_hidden_size
        projection_dim vision_output_dim projector_input_dim projector_output_dim
        projector_hidden_size""",
    64: """moe_intermediate_size shared_expert_intermediate_size shared_intermediate_size
        moe_shared_expert_intermediate_size expert_ffn_hidden_size global_head_dim
        linear_key_head_dim linear_value_head_dim mamba_d_head mamba_head_dim""",
    32: """head_dim kv_channels query_pre_attn_scalar kv_lora_rank q_lora_rank o_lora_rank
        qk_nope_head_dim qk_rope_head_dim v_head_dim swa_head_dim""",
    16: """rotary_dim hidden_size_per_layer_input mamba_d_state ssm_state_size state_size
        laurel_rank""",
    4: """num_attention_heads n_head n_heads num_heads attention_heads decoder_attention_heads
        encoder_attention_heads swa_num_attention_heads index_n_heads mamba_n_heads mamba_num_heads
        linear_num_value_heads num_experts num_local_experts n_routed_experts moe_num_experts""",
    2: """num_key_value_heads swa_num_key_value_heads linear_num_key_heads num_experts_per_tok
        moe_k moe_topk""",
    1: "n_group topk_group n_groups",
    0: "bos_token_id eos_token_id pad_token_id num_nextn_predict_layers num_kv_shared_layers",
}
_LAYERS = "num_hidden_layers n_layer n_layers num_layers decoder_layers encoder_layers depth"
# These change only where the default config has the feature.
_FEATURES = {
    WINDOW: """sliding_window sliding_window_size attention_window_size attention_chunk_size
        floor_scale index_topk""",
    ORIGINAL_LENGTH: "original_max_position_embeddings",
    5.0: "final_logit_softcapping logits_soft_cap",
    2.0: "attn_logit_softcapping",
    0.75: "logit_scale",
    0.25: "attention_multiplier",
    1: "first_k_dense_replace",
}


def _by_name(table):
    return {name: value for value, names in table.items() for name in names.split()}


def shrunk(model_type):
    """The settings to change. The config derives the rest from them."""
    return _shrunk(transformers.AutoConfig.for_model(model_type).to_dict())


def _shrunk(default):
    settings = {name: value for name, value in _by_name(_SIZES).items() if name in default}
    if default.get("num_experts_per_tok") == 1:  # such models may allow no other
        del settings["num_experts_per_tok"]
    settings |= _features(default)
    for name, part in default.items():
        if name.endswith("_config") and isinstance(part, dict):
            settings[name] = {"model_type": part.get("model_type"), **_shrunk(part)}
    depths = [name for name in _LAYERS.split() if name in default]
    lists = {
        name: each
        for name, each in default.items()
        if depths and isinstance(each, list) and len(each) == default[depths[0]] > 4
    }
    kept = _layers_to_keep([each for each in lists.values() if len(set(each)) < 4])
    settings |= dict.fromkeys(depths, len(kept))
    return {name: [each[layer] for layer in kept] for name, each in lists.items()} | settings


def _features(default):
    features, changed = _by_name(_FEATURES), {}
    for name, value in default.items():
        if name in features and value:
            changed[name] = type(value)(features[name])
        elif value == 1.0 and re.search("(multiplier|scaling|scaling_factor|scale)$", name):
            changed[name] = 1.5 if isinstance(value, float) else value  # 1 would hide a lost scale
        elif name == "rope_parameters" and value and (rope := _features(value)):
            changed[name] = value | rope
            if value["rope_type"] == "yarn":  # transformers may derive the factor from this
                changed["max_position_embeddings"] = int(ORIGINAL_LENGTH * value["factor"])
    return changed


def _layers_to_keep(lists):
    """At least two, with one of each kind. The first few keep a config's patterns true."""
    kinds = list(zip(*lists, strict=True))
    firsts = sorted({kinds.index(kind) for kind in kinds})
    last = max([1, *firsts])
    return range(last + 1) if last < 4 else firsts
