"""One list says what is patched and in which order, and the log says what became of each."""

import importlib
import importlib.metadata
import sys
from pathlib import Path

import pytest

import vllm_gaudi_logprobs
from tests.engine.loop import Loop
from vllm_gaudi_logprobs import cli, settings
from vllm_gaudi_logprobs.plugin import faults, install
from vllm_gaudi_logprobs.plugin.core.feature import CORE
from vllm_gaudi_logprobs.plugin.patching import plan, seams

RUNNER = "v1/worker/hpu_model_runner.py"
VERIFIER = "v1/sample/hpu_rejection_sampler.py"


def state_of(name):
    return plan.decide(install.FEATURES, settings.Settings())[install.FAULTS[name]].state


def test_every_fault_that_is_declared_is_listed():
    sources = (path.read_text() for path in Path(faults.__file__).parent.rglob("*.py"))
    assert sum(source.count("Fault(") for source in sources) == len(install.FAULTS)
    assert len(set(install.FEATURES)) == len(install.FEATURES)


def test_every_patch_says_its_purpose():
    patches = [patch for feature in install.FEATURES for patch in feature.patches]
    assert [patch.attribute for patch in patches if not patch.purpose.endswith(".")] == []


def test_patches_of_one_target_nest_in_the_order_of_the_list(register, monkeypatch):
    seen, names = [], ("stale_blocks_after_a_reset", "extra_tokens_after_preemption")
    monkeypatch.setattr(install, "FEATURES", (CORE, *map(install.FAULTS.get, names)))
    for name in names:
        fault = install.FAULTS[name]
        monkeypatch.setattr(fault, "patches", [])
        fault.around(seams.RUNNER, "warmup_model")(_noting(name, seen))
    finders = len(sys.meta_path)
    register()
    importlib.import_module(seams.RUNNER_MODULE).HPUModelRunner.warmup_model(None)
    assert seen == ["extra_tokens_after_preemption", "stale_blocks_after_a_reset"]
    assert len(sys.meta_path) == finders + 1


def _noting(name, seen):
    return lambda call, runner: (seen.append(name), call())


def test_the_log_has_the_version_and_why_a_workaround_is_not_on(register, logged):
    register(WORKAROUNDS_OFF="empty_all_gather")
    lines = dict(line.split(": ")[1:3] for line in logged.messages if "workarounds " in line)
    assert "grammar_stops_speculation" in lines["workarounds not needed here"]
    assert "grammar_stops_speculation" not in lines["workarounds on"]
    assert lines["workarounds switched off"] == "empty_all_gather."
    assert f"vllm-gaudi-logprobs: version {vllm_gaudi_logprobs.__version__}." in logged.messages


def test_the_command_and_the_package_have_that_version_too(capsys):
    with pytest.raises(SystemExit):
        cli.main(["--version"])
    version = importlib.metadata.version("vllm-gaudi-logprobs")
    assert capsys.readouterr().out == f"vllm-gaudi-logprobs {version}\n"


SAMPLING = """
class Sampling:
    def sample_tokens(self):
        if {condition}:
            pass
        else:
            sampled, sampling_metadata = self.sample()
        if self.use_structured_output:
            sampler_output, {name} = self.sample()
"""


@pytest.mark.parametrize(
    ("condition", "name", "state"),
    [
        ("self.use_structured_output", "_sampling_metadata", "on"),
        ("self.use_structured_output", "unused", "on"),
        ("self.use_structured_output", "sampling_metadata", "not needed here"),
        ("self.use_structured_output and not drafts", "_sampling_metadata", "not needed here"),
    ],
)
def test_a_grammar_is_refused_only_where_the_runner_must_raise(double, condition, name, state):
    source = double / RUNNER
    source.write_text(source.read_text() + SAMPLING.format(condition=condition, name=name))
    assert state_of("grammar_stops_speculation").value == state


@pytest.mark.parametrize(
    ("body", "state"),
    [
        ("if not metadata.all_greedy: raise ValueError", "on"),
        ("assert metadata.all_greedy, metadata.temperature", "on"),
        ("return metadata.all_greedy or metadata.temperature", "not needed here"),
    ],
)
def test_drafts_are_held_unless_the_verifier_can_sample(double, body, state):
    (double / VERIFIER).write_text(f"def rejection_sample(metadata):\n    {body}\n")
    assert state_of("drafts_stop_on_sampling_options").value == state


@pytest.mark.parametrize("route", ["", "gaudi_logprobs_arrays"])
def test_no_shape_is_prepared_that_no_request_can_use(register, llama, monkeypatch, route):
    """vLLM refuses its own chosen ids while it is set to its first runner, as on Gaudi."""
    monkeypatch.setattr("vllm.config.VllmConfig.use_v2_model_runner", False, raising=False)
    monkeypatch.setenv("VLLM_PLUGINS", route)
    register()
    has_route = bool(route) and importlib.metadata.version("vllm") >= "0.26"
    assert Loop(llama).runner.scoring_pipeline.shapes.extras == has_route
