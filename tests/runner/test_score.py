"""`score` and `verify` against `vllm serve`: distilgpt2, then a copy with rounded weights."""

import importlib.metadata
import json

import pytest

from tests.cli import oracle
from tests.runner.environment import ARRAYS, LAZY
from tests.runner.server import Server
from tests.support.models import Checkpoint, rounded_copy
from vllm_gaudi_logprobs.cli import main, text

GPT2 = "distilbert/distilgpt2"
WINDOW, STRIDE = 400, 300


@pytest.fixture
def run(capsys):
    def run(*arguments):
        code = main([*map(str, arguments), "--json"])
        summary = json.loads(capsys.readouterr().out)
        assert code == 0, summary
        return summary

    return run


def test_a_rounded_copy_is_as_far_away_as_transformers_finds(run, tmp_path):
    pytest.importorskip("pyarrow")
    texts = [text.built_in(), *text.built_in().split("\n\n")[:3]]
    (corpus := tmp_path / "docs.jsonl").write_text(
        "\n".join(json.dumps({"text": t}) for t in texts)
    )
    exact, coarse = Checkpoint(GPT2), Checkpoint(rounded_copy(GPT2, tmp_path / "coarse", bits=4))
    saving = ("--output", tmp_path / "saved", "--window", WINDOW, "--stride", STRIDE)

    with Server(GPT2, env=LAZY) as server:
        reference = run("score", corpus, "--url", server.url, *saving)
    with Server(coarse.path, env=LAZY | ARRAYS) as server:
        served = run("score", corpus, "--url", server.url, "--against", tmp_path / "saved")
        verified = run("verify", "--url", server.url, "--require-plugin")

    assert reference["route"] == "/v1/completions"
    assert verified["plugin"]["scorer"] == "fused" and verified["plugin"]["rows_reused"] > 0
    has_route = not importlib.metadata.version("vllm").startswith("0.24.")
    assert verified["array_route"] == (served["route"] == "/v1/prompt_logprobs") == has_route
    # The server works in bf16, which steps by 0.5 where this model's logits lie.
    for summary, model in ((reference, exact), (served, coarse)):
        expected = oracle.logprobs(model, texts, WINDOW, STRIDE)
        assert summary["tokens"] == len(expected)
        assert summary["perplexity"] == pytest.approx(expected.mean().neg().exp().item(), rel=0.03)
    _, bound, covered, _ = oracle.divergences(exact, coarse, texts, WINDOW, STRIDE, top=20)
    assert served["covered_mass"] == pytest.approx(covered.mean().item(), abs=0.01)
    assert served["kl"] == pytest.approx(bound.mean().item(), rel=0.1 if has_route else 0.6)
