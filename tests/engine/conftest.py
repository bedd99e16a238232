import os
import shutil
import sys
from pathlib import Path

import pytest
from vllm import envs
from vllm.platforms import current_platform
from vllm.v1.core.sched.scheduler import Scheduler
from vllm.v1.engine.input_processor import InputProcessor

import vllm_gaudi_logprobs
from vllm_gaudi_logprobs import settings
from vllm_gaudi_logprobs.device import Alone, Execution
from vllm_gaudi_logprobs.plugin import install, startup


@pytest.fixture
def double(tmp_path, monkeypatch):
    """A copy of the double, importable as `vllm_gaudi`. What the plugin patches is put back."""
    shutil.copytree(Path(__file__).with_name("double"), tmp_path / "double")
    monkeypatch.syspath_prepend(tmp_path / "double")
    monkeypatch.setattr(sys, "meta_path", list(sys.meta_path))
    monkeypatch.setattr(envs, "environment_variables", dict(envs.environment_variables))
    for owner, name in [
        (Scheduler, "add_request"),
        (Scheduler, "update_from_output"),
        (InputProcessor, "process_inputs"),
        (type(current_platform), "validate_request"),
    ]:
        monkeypatch.setattr(owner, name, getattr(owner, name))
    monkeypatch.setattr(startup, "get_tp_group", Alone)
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
