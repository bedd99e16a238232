class HPUAttentionMetadata:
    is_prompt: bool
    attn_bias: object
    context_lens_tensor: object
    window_attn_bias: object
    window_block_list: object


class HPUAttentionImpl:
    is_chunked_attention = False
    fused_scaled_dot_product_attention = matmul_qk = sinks = sliding_window = None
