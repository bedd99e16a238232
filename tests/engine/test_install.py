import importlib
import os
import sys

import pytest
from vllm import envs
from vllm.platforms import current_platform
from vllm.v1.core.sched.scheduler import Scheduler
from vllm.v1.engine.input_processor import InputProcessor

import vllm_gaudi_logprobs
from vllm_gaudi_logprobs import settings
from vllm_gaudi_logprobs.plugin import compat

STOCK = (Scheduler.update_from_output, Scheduler.add_request, InputProcessor.process_inputs)


def runner_classes():
    return [c.__name__ for c in importlib.import_module(compat.WORKER).HPUModelRunner.__mro__[:-1]]


def assert_untouched():
    assert runner_classes() == ["HPUModelRunner"]
    now = (Scheduler.update_from_output, Scheduler.add_request, InputProcessor.process_inputs)
    assert now == STOCK


@pytest.mark.parametrize("worker_first", [False, True])
def test_the_worker_gets_the_subclass_once_in_either_order(register, worker_first, logged):
    if worker_first:
        runner_classes()
    register()
    register()
    assert (compat.WORKER in sys.modules) == worker_first  # the entry point does not import it
    assert runner_classes() == ["PromptLogprobsRunner", "HPUModelRunner"]
    assert logged.text.count("vllm-gaudi-logprobs: active") == 1


def test_another_platform_is_left_alone(double, monkeypatch, logged):
    monkeypatch.setenv(settings.ROWS, "nonsense")
    vllm_gaudi_logprobs.register()
    assert_untouched()
    assert logged.messages == []


def test_stock_keeps_the_plugin_out(register):
    register(SCORER="stock")
    assert_untouched()


def test_a_bad_setting_stops_start_up(register):
    with pytest.raises(ValueError, match=f"{settings.ROWS} must be a positive integer"):
        register(ROWS="many")


@pytest.mark.parametrize("scorer", ["auto", "stock"])
def test_vllm_knows_the_settings(register, scorer, monkeypatch):
    for name in [name for name in os.environ if name.startswith("VLLM_")]:
        monkeypatch.delenv(name)
    register(ROWS="256", MAX_HOST_MB="5", SCORER=scorer)
    assert envs.environment_variables[settings.ROWS]() == "256"
    # vLLM 0.35 moved the check to the platform.
    (envs if hasattr(envs, "validate_environ") else current_platform).validate_environ(True)


@pytest.mark.parametrize(
    ("old", "new", "named"),
    [
        ("def _prepare_inputs", "def _prepare", "HPUModelRunner._prepare_inputs is gone"),
        ("        kv_caches,\n", "", "_execute_model_generic no longer starts with"),
        ("self._get_prompt_logprobs_dict(", "self._other(", "uses _get_prompt_logprobs_dict"),
        ("use_merged_prefill", "merges", "no longer uses use_merged_prefill"),
    ],
)
def test_drift_is_one_error_and_nothing_is_patched(double, register, old, new, named, logged):
    source = double / "v1/worker/hpu_model_runner.py"
    source.write_text(source.read_text().replace(old, new))
    register()
    assert_untouched()
    (record,) = logged.records
    assert (
        record.levelname == "ERROR" and named in record.message and compat.REMEDY in record.message
    )
