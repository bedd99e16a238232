"""The only code that imports vLLM or vllm-gaudi, which this package calls "upstream".

`features/` and `faults/` declare every patch, and `patching/order.py` lists them. What the patches
call lives with the process that it runs in: `worker/`, `scheduler/` or `server/`.
"""
