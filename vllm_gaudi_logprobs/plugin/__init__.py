"""The only code that imports vLLM or vllm-gaudi, which this package calls "upstream".

A folder is a feature, and its `feature.py` declares what it patches. `install.py` lists them all.
`doctor` reads the declarations in any environment, so they import none of torch, numpy and vLLM.
"""
