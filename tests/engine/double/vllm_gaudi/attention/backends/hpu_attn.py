class HPUAttentionMetadata:
    is_prompt: bool
    attn_bias: object
    context_lens_tensor: object
    seq_lens_tensor: object
    chunked_attn_bias: object
    window_attn_bias: object
    window_block_list: object


class HPUAttentionImpl:
    is_chunked_attention = False
    fused_scaled_dot_product_attention = matmul_qk = sinks = sliding_window = None
    is_chunked_attention = head_size = num_heads = num_kv_heads = scale = None

    def forward(self, layer, query, key, value, kv_cache, attn_metadata):
        raise NotImplementedError("only the seam check reads this")


class HPUMLAImpl:
    qk_head_dim = None
