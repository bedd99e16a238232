"""Imported once by the fork server, so that each engine on the stand-in starts in seconds."""

import gc

import vllm_gaudi
from vllm import LLM  # noqa: F401

vllm_gaudi.register_utils()
vllm_gaudi.register_ops()
vllm_gaudi.register_models()
gc.freeze()  # vllm-gaudi collects a dozen times at start-up, for most of a second each
