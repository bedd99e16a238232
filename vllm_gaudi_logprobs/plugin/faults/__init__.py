"""The faults of vllm-gaudi and vLLM, in one module for each subject.

The comment above a `Fault` gives its cause. Its patches are its workaround. They apply to every
request, scored or not, since requests share one engine.
"""
