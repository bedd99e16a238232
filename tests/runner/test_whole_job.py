"""The whole-job benchmark at its smallest. Only counts are checked, never times."""

import importlib.util
import json
import subprocess
import sys
from importlib import metadata

import pytest
from packaging.version import Version

from tests.runner.environment import ROOT, VLLM
from tests.support.models import Checkpoint


@pytest.fixture(scope="module")
def benchmark(tmp_path_factory):
    """A tiny model, with a real tokenizer so that the prompts have their intended lengths."""
    from transformers import AutoTokenizer

    tokenizer = AutoTokenizer.from_pretrained("distilbert/distilgpt2")
    model = Checkpoint.random(tmp_path_factory.mktemp("model"), vocab_size=len(tokenizer)).path
    tokenizer.save_pretrained(model)

    def run(flags, script="whole_job.py"):
        command = [sys.executable, ROOT / "benchmarks" / script, "--json", "--model", model]
        output = subprocess.run([*command, *flags.split()], stdout=subprocess.PIPE, check=True)
        print(output.stdout.decode())
        return json.loads(output.stdout)

    return run


@pytest.mark.skipif(not importlib.util.find_spec("lm_eval"), reason="needs lm-eval[api]")
def test_only_the_shared_context_is_saved_and_no_run_inherits_a_cache(benchmark):
    report = benchmark("--only lm-eval --questions 2 --windows 3 --repeats 2 --long-repeats 1")

    def counts(task, concurrency, field="tokens"):
        rows = report["lm-eval"][task][concurrency].values()
        for row in rows:
            assert row["distinct_tokens"]["max"] <= row["tokens"]["min"]
            assert row["tokens"]["max"] <= row["padded_tokens"]["min"]
        return [row[field]["runs"] for row in rows]

    for concurrency in ("1", "16"):
        (stock,), (plugin,), (tuned_stock,), (tuned,) = counts("multiple choice", concurrency)
        assert stock == tuned_stock and 650 < stock / 8 < 750
        assert stock / 8 < tuned < plugin < stock / 2
        *others, (tuned,) = counts("zero-shot multiple choice", concurrency)
        assert others[0] == others[1] == others[2] > [tuned]
        assert counts("zero-shot multiple choice", concurrency, "forwards") == [[8]] * 4
        assert counts("perplexity", concurrency) == [[768], [768, 768], [768, 768], [768], [768]]
    assert report["headline"]["choices_changed"] == 0


@pytest.mark.skipif(not importlib.util.find_spec("lm_eval"), reason="needs lm-eval[api]")
@pytest.mark.skipif(VLLM < (0, 26), reason="no hybrid model reuses on v0.24.0")
def test_a_hybrid_model_saves_on_the_exam_too(benchmark):
    report = benchmark("--only hybrid --questions 2 --concurrency 1 --long-repeats 1")
    assert report["headline"]["hybrid_token_saving"] > 1.5


def test_both_routes_do_the_same_work(benchmark):
    if Version(metadata.version("vllm")).release < (0, 26):
        pytest.skip("endpoint plugins came with vLLM 0.26")
    report = benchmark("--only arrays --rows 200 --entries 100000 --array-repeats 2")
    objects, arrays, tenth, large = report["arrays"].values()
    assert objects["tokens"]["runs"] == arrays["tokens"]["runs"] == [201, 201]
    assert arrays["array_bytes"]["median"] == 200 * 101 * 8
    assert (tenth["entries"]["median"], large["entries"]["median"]) == (10_000, 100_000)
    assert report["headline"]["array_byte_saving"] > 1


def test_idle_clients_fill_the_budget_and_no_more(benchmark):
    """The benchmark itself stops if the gauge does not show a full budget, and then none."""
    if Version(metadata.version("vllm")).release < (0, 26):
        pytest.skip("endpoint plugins came with vLLM 0.26")
    report = benchmark("--only memory --clients 9 --budget-mb 16 --result-mb 2 --array-repeats 1")
    assert report["memory"]["idle clients"]["size_bytes"]["runs"] == [2**24]
    assert report["memory"]["a large result"]["size_bytes"]["median"] == pytest.approx(2**21, 0.01)


def test_the_json_benchmark_gives_both_servers_every_request(benchmark):
    sizes = "--tokens 60 --prompts 2 --batch 3 --clients 2 --repeats 1 --all-on-stock"
    report = benchmark(sizes, "json_answer.py")
    assert {name for name in report["plugin"] if "idle" not in name} == report["stock"].keys()
    assert report["plugin"]["idle_answer_mib"]["median"] * 2**20 / (119 * 101) == pytest.approx(
        72, 0.1
    )
