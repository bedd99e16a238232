"""Imported once by the fork server, so that each engine and server starts in seconds."""

import gc

import vllm.entrypoints.cli.serve  # noqa: F401
import vllm_gaudi
from vllm import LLM  # noqa: F401
from vllm.model_executor.models import registry

from vllm_gaudi_logprobs.plugin import install
from vllm_gaudi_logprobs.plugin.patching import plan
from vllm_gaudi_logprobs.settings import Settings

if hasattr(vllm_gaudi, "register_ops"):  # the double has none
    vllm_gaudi.register_utils()
    vllm_gaudi.register_ops()
    vllm_gaudi.register_models()
# vLLM inspects a model class that it has not met in a new interpreter, to keep CUDA out of its own.
registry._run_in_subprocess = lambda function: function()
# Each child would parse upstream's source again, which takes longer than the rest of its start.
plan.decide(install.FEATURES, Settings())
gc.freeze()  # vllm-gaudi collects a dozen times at start-up, for most of a second each
