"""The only code that imports vLLM or vllm-gaudi, sorted by the process that it runs in."""
