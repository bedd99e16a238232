"""docs/models.md says what the sweep's cases and the faults' own declarations say."""

from types import SimpleNamespace

import pytest

from tests.runner import models_page, sweep
from tests.runner.architectures import CASES
from tests.runner.environment import ROOT
from tests.runner.families import MODEL_FAULTS
from tests.runner.models_page import rows_under
from vllm_gaudi_logprobs.plugin.patching.fault import LoadedModel


def test_the_architectures():
    listed = models_page.read()
    assert listed.keys() >= CASES.keys()
    assert sum(result == "right" and " " not in name for name, (result, _) in listed.items()) >= 92
    faults = {row[0] for row in rows_under("Known faults")}
    assert {cause for result, cause in listed.values() if result == "refused"} <= faults


@pytest.mark.parametrize(
    ("result", "listed", "fails"),
    [
        ("wrong", None, True),
        ("refused", "right", True),
        ("refused", "refused", False),
        ("right", "refused", False),
    ],
)
def test_what_fails_the_sweep(result, listed, fails):
    assert sweep.is_a_failure(sweep.Outcome(result), listed) == fails


def test_the_mended_faults():
    mended = [it for it in MODEL_FAULTS.values() if it.patches]
    wanted = [[f"`{it.name}`", "reproduced" if it.is_reproduced else "reported"] for it in mended]
    assert sorted(row[:2] for row in rows_under("Mended faults")) == sorted(wanted)


def test_a_fault_without_a_mend_is_listed_as_refused():
    listed = {row[0] for row in rows_under("Known faults")}
    assert listed >= {f"`{name}`" for name, it in MODEL_FAULTS.items() if not it.patches}


def test_each_fault_has_a_test():
    files = [*ROOT.glob("tests/runner/test_*.py"), *ROOT.glob("tests/engine/test_*.py")]
    tests = "".join(file.read_text() for file in files)
    assert [name for name in MODEL_FAULTS if f'"{name}"' not in tests] == []


def test_no_word_in_the_runners_source_clears_gemmas_images(monkeypatch):
    monkeypatch.setattr("pathlib.Path.read_bytes", lambda path: b"# is_mm_prefix_lm")
    config = SimpleNamespace(is_mm_prefix_lm=True, hf_config=SimpleNamespace(model_type="gemma4"))
    model = LoadedModel(SimpleNamespace(supports_mm_inputs=True), config, [], None)
    assert MODEL_FAULTS["images_masked_causally"].in_model(model)


def test_a_runner_that_opens_the_mask_clears_gemmas_images():
    runner = SimpleNamespace(supports_mm_inputs=True, _gemma4_mm_prefix=True)
    model = LoadedModel(runner, SimpleNamespace(is_mm_prefix_lm=True), [], None)
    assert not MODEL_FAULTS["images_masked_causally"].in_model(model)


@pytest.mark.parametrize(
    "stated",
    [
        {"index_topk": 2048},
        {"index_topk_blocks": 16, "index_block_size": 128},
        {"sparse_attention_config": {"sparse_topk_blocks": 16, "sparse_block_size": 128}},
    ],
)
def test_sparse_attention_is_at_risk_past_the_keys_that_it_may_choose(stated):
    model = LoadedModel(None, SimpleNamespace(hf_text_config=SimpleNamespace(**stated)), [], None)
    assert MODEL_FAULTS["sparse_attention_runs_dense"].at_risk(model) == 2048
