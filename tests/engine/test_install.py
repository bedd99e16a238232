import importlib
import json
import os
import sys

import pytest
import torch
from vllm import envs
from vllm.platforms import current_platform
from vllm.v1.core.sched.scheduler import Scheduler
from vllm.v1.engine.input_processor import InputProcessor

import vllm_gaudi_logprobs
from tests.engine.loop import Loop
from tests.support.checks import FP32, assert_positions
from tests.support.models import prompt_of
from tests.support.renaming import assert_each_renaming_is_noticed
from vllm_gaudi_logprobs import settings
from vllm_gaudi_logprobs.plugin import drift, parts, seams

STOCK = (Scheduler.update_from_output, Scheduler.add_request, InputProcessor.process_inputs)


def runner_classes():
    return [c.__name__ for c in importlib.import_module(seams.WORKER).HPUModelRunner.__mro__[:-1]]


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
    assert (seams.WORKER in sys.modules) == worker_first  # the entry point does not import it
    assert runner_classes() == ["PromptLogprobsRunner", "HPUModelRunner"]
    assert logged.text.count("vllm-gaudi-logprobs: active") == 1 and "off" not in logged.text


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
        ("        kv_caches,\n", "", "_execute_model_generic no longer takes"),
        ("self._get_prompt_logprobs_dict(", "self._other(", "_dict is no longer called"),
        ("use_merged_prefill", "merges", "HPUModelRunner.use_merged_prefill is gone"),
    ],
)
def test_drift_is_one_error_and_nothing_is_patched(double, register, old, new, named, logged):
    source = double / "v1/worker/hpu_model_runner.py"
    source.write_text(source.read_text().replace(old, new))
    register()
    assert_untouched()
    (record,) = logged.records
    assert (
        record.levelname == "ERROR" and named in record.message and drift.REMEDY in record.message
    )


def test_renaming_any_member_of_any_seam_is_noticed(double, tmp_path, monkeypatch):
    """vLLM's source is the real one here. The runner tier does the same to vllm-gaudi's."""
    used = {seam for part in (parts.CORE, *parts.OPTIONAL) for seam in part.seams}
    assert used == seams.OWNERS.keys()
    assert_each_renaming_is_noticed(used, tmp_path, monkeypatch)


def test_a_drifted_workaround_switches_off_only_what_needs_it(double, register, llama, logged):
    source = double / "v1/worker/hpu_model_runner.py"
    source.write_text(source.read_text().replace("_make_attn_bias", "_mask"))
    register()
    workaround, reuse = (r.message for r in logged.records if r.levelname == "ERROR")
    assert "_make_attn_bias is gone" in workaround and "wrong numbers" in workaround
    assert "score reuse is off" in reuse
    loop, prompt = Loop(llama), prompt_of(100)
    for _ in range(2):
        loop.add("a", prompt, 1)
        output = loop.run()["a"]
        assert output.num_cached_tokens == 0
        assert_positions(output.prompt_logprobs, prompt, llama.reference(prompt), 1, FP32)


@pytest.mark.parametrize(("mode", "is_probed"), [("MEASURE", False), ("QUANTIZE", True)])
def test_fp8_calibration_sees_no_probe(register, llama, tmp_path, monkeypatch, mode, is_probed):
    (tmp_path / "fp8.json").write_text(json.dumps({"mode": mode}))
    monkeypatch.setenv("QUANT_CONFIG", str(tmp_path / "fp8.json"))
    register()
    seen, prompt = [], prompt_of(9)
    with llama.model.lm_head.register_forward_pre_hook(lambda head, inputs: seen.append(inputs)):
        loop = Loop(llama)
    assert any(isinstance(inputs[0], torch.Tensor) for inputs in seen) == is_probed
    loop.add("a", prompt, 1)
    assert_positions(loop.run()["a"].prompt_logprobs, prompt, llama.reference(prompt), 1, FP32)
