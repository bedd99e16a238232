"""One fault of vllm-gaudi or vLLM in each file, which is named for its symptom.

A workaround applies to every request, scored or not, since they share KV blocks and one engine.
"""
