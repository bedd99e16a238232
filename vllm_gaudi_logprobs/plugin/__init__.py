"""The only code that imports vllm, vllm_gaudi or habana_frameworks."""
