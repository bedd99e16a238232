import importlib
import json
import os
import re
import sys
from unittest import mock

import pytest
import torch
from vllm import SamplingParams, envs
from vllm.platforms import current_platform
from vllm.v1.core.sched.scheduler import Scheduler
from vllm.v1.engine.core import EngineCore
from vllm.v1.engine.input_processor import InputProcessor

import vllm_gaudi_logprobs
from tests.engine.loop import Loop, front_end
from tests.support.checks import FP32, assert_positions
from tests.support.models import prompt_of
from tests.support.renaming import assert_each_renaming_is_noticed
from vllm_gaudi_logprobs import settings
from vllm_gaudi_logprobs.plugin.install import WORKAROUNDS
from vllm_gaudi_logprobs.plugin.patching import drift, plan, seams

STOCK = (Scheduler.__init__, Scheduler._preempt_request, InputProcessor.process_inputs)


def runner_classes():
    return [
        c.__name__ for c in importlib.import_module(seams.WORKER_MODULE).HPUModelRunner.__mro__[:-1]
    ]


def process(processor, **params):
    inputs = {"type": "token", "prompt_token_ids": [1, 2]}
    return processor.process_inputs(
        "a", inputs, SamplingParams(**params), supported_tasks=("generate",)
    )


def assert_left_to_stock():
    """Neither the runner nor the scheduler is patched."""
    assert runner_classes() == ["HPUModelRunner"]
    assert not hasattr(
        importlib.import_module(seams.RUNNER_MODULE).HPUModelRunner.sample_tokens, "__wrapped__"
    )
    assert (Scheduler.__init__, Scheduler._preempt_request) == STOCK[:2]


def assert_untouched():
    assert_left_to_stock()
    assert InputProcessor.process_inputs is STOCK[2]


@pytest.mark.parametrize("worker_first", [False, True])
def test_the_worker_gets_the_subclass_once_in_either_order(register, worker_first, logged):
    if worker_first:
        runner_classes()
    register()
    register()
    assert (
        seams.WORKER_MODULE in sys.modules
    ) == worker_first  # the entry point does not import it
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


@pytest.mark.parametrize("name", [f"{settings.PREFIX}CACHE", settings.CACHE_MB.lower()])
def test_a_misspelt_setting_is_logged(register, monkeypatch, logged, name):
    monkeypatch.setenv(name, "0")
    register(ROWS="256")
    (warning,) = (record.message for record in logged.records if record.levelname == "WARNING")
    assert f"{name} is no setting" in warning and f"nearest is {settings.CACHE_MB}" in warning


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
def test_drift_is_one_error_and_refuses_scored_requests(
    double, register, llama, old, new, named, logged
):
    source = double / "v1/worker/hpu_model_runner.py"
    source.write_text(source.read_text().replace(old, new))
    register()
    assert_left_to_stock()
    (record,) = (record for record in logged.records if record.levelname != "INFO")
    assert record.levelname == "ERROR" and named in record.message and plan.REMEDY in record.message
    processor = InputProcessor(front_end(llama.path)[0])
    assert process(processor).prompt_token_ids == [1, 2]
    with pytest.raises(ValueError, match=r"refused \(drift\)") as refusal:
        process(processor, prompt_logprobs=0)
    assert named in str(refusal.value) and plan.REMEDY in str(refusal.value)


def test_the_engine_refuses_for_drift_what_another_front_end_sends(double, register, llama):
    processor = InputProcessor(front_end(llama.path)[0])
    scored, unscored = process(processor, prompt_logprobs=1), process(processor)
    source = double / "v1/worker/hpu_model_runner.py"
    source.write_text(source.read_text().replace("def _prepare_inputs", "def _prepare"))
    register()
    core = mock.Mock(
        mm_receiver_cache=None, request_block_hasher=None, vllm_config=front_end(llama.path)[0]
    )
    assert EngineCore.preprocess_add_request(core, unscored)[0].prompt_token_ids == [1, 2]
    with pytest.raises(ValueError, match=r"refused \(drift\)"):
        EngineCore.preprocess_add_request(core, scored)


def test_renaming_any_member_of_any_seam_is_noticed(double, tmp_path, monkeypatch):
    """vLLM's source is the real one here. The runner tier does the same to vllm-gaudi's."""
    assert_each_renaming_is_noticed("vllm", tmp_path, monkeypatch)


def cached_the_second_time(llama):
    loop, prompt = Loop(llama), prompt_of(100)
    for _ in range(2):
        loop.add("a", prompt, 1)
        output = loop.run()["a"]
        assert_positions(output.prompt_logprobs, prompt, llama.reference(prompt), 1, FP32)
    return output.num_cached_tokens


@pytest.mark.parametrize("merged", ["0", "1"])
def test_a_drifted_workaround_switches_off_only_what_needs_it(
    double, register, llama, logged, monkeypatch, merged
):
    source = double / "v1/worker/hpu_model_runner.py"
    source.write_text(source.read_text().replace("_make_attn_bias", "_mask"))
    monkeypatch.setenv("VLLM_MERGED_PREFILL", merged)
    register()
    (error,) = (r.message for r in logged.records if r.levelname == "ERROR")
    assert "_make_attn_bias is gone" in error and "wrong numbers" in error
    assert cached_the_second_time(llama) == (96 if merged == "0" else 0)
    assert ("It needs merged_prefill_reads_past_context." in logged.text) == (merged == "1")


def test_a_renamed_mask_field_is_noticed(double, register, logged):
    source = double / "attention/backends/hpu_attn.py"
    source.write_text(source.read_text().replace("window_attn_bias", "window_mask"))
    register()
    assert "window_too_wide_across_chunks is off (HPUAttentionMetadata.window_attn" in logged.text


def test_a_renamed_import_leaves_the_stock_runner(double, register, tmp_path, monkeypatch, logged):
    source_of, copy = drift.source_of, tmp_path / "outputs.py"
    copy.write_text(source_of("vllm.v1.outputs").read_text().replace("LogprobsTensors", "Other"))
    monkeypatch.setattr(
        drift, "source_of", lambda m: copy if m == "vllm.v1.outputs" else source_of(m)
    )
    register()
    assert_left_to_stock()
    assert "vllm.v1.outputs.LogprobsTensors is gone" in logged.text


def test_a_parameter_added_to_any_hooked_method_is_passed_on(double, register, llama):
    source = double / "v1/worker/hpu_model_runner.py"
    text = source.read_text()
    for name in ("_ensure_decodes_first", "sample_tokens", "_update_states", "_prepare_input_ids"):
        text, count = re.subn(rf"(def {name}\(self, \w+)", r"\1, added, *, named", text)
        text = re.sub(rf"(self\.{name}\(\w+)", r"\1, 1, named=2", text)
        assert count == 1
    source.write_text(text)
    register()
    assert cached_the_second_time(llama) == 96


@pytest.mark.parametrize(
    ("names", "also_off", "cached"),
    [
        (" Token_In_Mid_Prompt, prefix_read_before_its_decode,", set(), 96),
        ("options_on_the_wrong_row", {"prefix_read_before_its_prefill"}, 96),
        ("stale_blocks_after_a_reset", set(), 0),
        ("all", set(WORKAROUNDS), 0),
    ],
)
def test_workarounds_can_be_switched_off(register, llama, logged, names, also_off, cached):
    # vLLM 0.36 runs Llama on its Transformers back end.
    register(WORKAROUNDS_OFF=names, ACCEPT_FAULTS="back_end_stops_on_batches")
    on = re.search(r"workarounds on: (.*)\.", logged.text)[1].split(", ")
    off = also_off | set(re.findall(r"\w+", names.lower()))
    off |= {name for name, fault in WORKAROUNDS.items() if not fault.is_needed()}
    assert on == ([name for name in WORKAROUNDS if name not in off] or ["none"])
    assert cached_the_second_time(llama) == cached
    assert ("It needs stale_blocks_after_a_reset" in logged.text) == (not cached)
    runner = importlib.import_module(seams.RUNNER_MODULE).HPUModelRunner
    assert hasattr(runner.sample_tokens, "__wrapped__") == ("token_in_mid_prompt" not in off)


def test_an_unknown_workaround_stops_start_up_and_lists_the_known_ones(register):
    with pytest.raises(ValueError, match=r"no workaround with typo\. .* token_in_mid_prompt"):
        register(WORKAROUNDS_OFF="empty_all_gather,typo")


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
