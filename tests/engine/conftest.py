import os
import pkgutil
import shutil
import sys
from pathlib import Path
from types import SimpleNamespace

import pytest
from vllm import envs
from vllm.platforms import current_platform

import vllm_gaudi_logprobs
from vllm_gaudi_logprobs import settings
from vllm_gaudi_logprobs.plugin import install
from vllm_gaudi_logprobs.plugin.core.worker import startup
from vllm_gaudi_logprobs.plugin.patching import plan, seams
from vllm_gaudi_logprobs.scoring.device import Alone, Execution

# What the plugin patches on vLLM's own classes and modules.
PATCHED = {(seams.SCHEDULER, "__init__")} | {
    (patch.place, patch.attribute)
    for feature in (*install.FEATURES, *install.IF_DRIFTED)
    for patch in feature.patches
    if patch.place.startswith("vllm.") and patch.kind == "around"
    if patch.place not in install.SCHEDULER_PARTS
}


@pytest.fixture
def double(tmp_path, monkeypatch):
    """A copy of the double, importable as `vllm_gaudi`. What the plugin patches is put back."""
    shutil.copytree(Path(__file__).with_name("double"), tmp_path / "double")
    monkeypatch.syspath_prepend(tmp_path / "double")
    monkeypatch.setattr(sys, "meta_path", list(sys.meta_path))
    monkeypatch.setattr(envs, "environment_variables", dict(envs.environment_variables))
    for place, name in PATCHED:
        owner = pkgutil.resolve_name(place)
        monkeypatch.setattr(owner, name, getattr(owner, name))
    monkeypatch.setattr(plan, "applied", {})
    monkeypatch.setattr("vllm.distributed.parallel_state._PP", SimpleNamespace(is_last_rank=True))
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
