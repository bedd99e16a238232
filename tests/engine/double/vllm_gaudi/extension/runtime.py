def get_config():
    return {"prompt_attn_impl": "fsdpa_impl"}
