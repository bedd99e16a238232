import importlib
import os
import shutil
import sys
from pathlib import Path

import pytest
from vllm import envs
from vllm.platforms import current_platform

import vllm_gaudi_logprobs
from vllm_gaudi_logprobs import settings
from vllm_gaudi_logprobs.plugin import install, seams
from vllm_gaudi_logprobs.plugin.worker import startup
from vllm_gaudi_logprobs.scoring.device import Alone, Execution

PATCHED = {
    (
        seams.SCHEDULER,
        "Scheduler",
    ): "__init__ add_request schedule update_from_output _preempt_request",
    (seams.INPUT_PROCESSOR, "InputProcessor"): "process_inputs",
    (seams.ASYNC_LLM, "AsyncLLM"): "__init__ generate",
    (seams.COMPLETIONS, "OpenAIServingCompletion"): "_create_completion_logprobs",
    (seams.ENGINE_CORE, "EngineCore"): "add_lora remove_lora",
    (seams.ROUTERS, None): "register_vllm_serve_api_routers",
}


@pytest.fixture
def double(tmp_path, monkeypatch):
    """A copy of the double, importable as `vllm_gaudi`. What the plugin patches is put back."""
    shutil.copytree(Path(__file__).with_name("double"), tmp_path / "double")
    monkeypatch.syspath_prepend(tmp_path / "double")
    monkeypatch.setattr(sys, "meta_path", list(sys.meta_path))
    monkeypatch.setattr(envs, "environment_variables", dict(envs.environment_variables))
    for (module, owner), names in PATCHED.items():
        module = importlib.import_module(module)
        owner = getattr(module, owner) if owner else module
        for name in names.split():
            monkeypatch.setattr(owner, name, getattr(owner, name))
    monkeypatch.setattr(startup, "tensor_parallel_ranks", Alone)
    monkeypatch.setattr(startup, "hpu_execution", lambda may_compile: Execution())
    for name in os.environ.keys() & settings.NAMES:
        monkeypatch.delenv(name)
    yield tmp_path / "double" / "vllm_gaudi"
    install.install.cache_clear()
    settings.load.cache_clear()
    for name in [name for name in sys.modules if name.split(".")[0] == "vllm_gaudi"]:
        del sys.modules[name]


@pytest.fixture
def register(double, monkeypatch):
    """Calls the entry point as if on a Gaudi host."""

    def call(**environment):
        for name, value in environment.items():
            monkeypatch.setenv(getattr(settings, name), value)
        with monkeypatch.context() as patch:
            patch.setattr(type(current_platform), "device_type", "hpu")
            vllm_gaudi_logprobs.register()

    return call
