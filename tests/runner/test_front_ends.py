"""`verify --url` and `score --url` against each of vLLM's front ends."""

import json

import pytest

from tests.cli import oracle
from tests.runner.environment import ARRAYS, VLLM
from tests.runner.server import POISON, WITH_TOKEN_ROUTE, poisonable, poisoned
from tests.support.checks import BF16
from tests.support.models import prompt_of
from vllm_gaudi_logprobs import settings
from vllm_gaudi_logprobs.cli import main, text

pytestmark = pytest.mark.also_on_the_double

TEXTS = [text.built_in()[:700], "Grüße"]
WINDOW, STRIDE = 400, 300


@pytest.fixture(scope="module")
def llama(tmp_path_factory):
    return poisonable(tmp_path_factory.mktemp("llama"))


@pytest.fixture
def run(server, capsys):
    def run(*arguments):
        capsys.readouterr()
        code = main([*map(str, arguments), "--url", server.url, "--json"])
        print(*(output := capsys.readouterr()))  # for the report of a failure
        return code, json.loads(output.out), output.err

    return run


@pytest.fixture
def verify(run, tmp_path):
    (passage := tmp_path / "passage.txt").write_text(TEXTS[0][:300])
    return lambda *flags: run("verify", "--text-file", passage, *flags)


@pytest.fixture
def score(run, llama, tmp_path):
    """Saves a corpus's scores, and compares the server with them. Returns the route."""

    def score():
        (corpus := tmp_path / "docs.jsonl").write_text(
            "\n".join(json.dumps({"text": content}) for content in TEXTS)
        )
        saving = ("--output", tmp_path / "saved", "--window", WINDOW, "--stride", STRIDE)
        code, summary, _ = run("score", corpus, *saving)
        expected = oracle.logprobs(llama, TEXTS, WINDOW, STRIDE)
        assert (code, summary["tokens"]) == (0, len(expected))
        assert summary["perplexity"] == pytest.approx(expected.mean().neg().exp().item(), rel=0.01)
        code, compared, _ = run("score", corpus, "--against", tmp_path / "saved")
        assert code == 0 and compared["kl"] < BF16 / 10
        return summary["route"]

    return score


class TestPython:
    @pytest.fixture(scope="class")
    def server(self, llama):
        with poisoned(llama.path, **ARRAYS) as server:
            yield server

    def test_verify(self, verify):
        code, summary, _ = verify("--require-plugin")
        assert (code, summary["array_route"]) == (0, VLLM >= (0, 26))
        assert summary["plugin"]["scorer"] == "fused" and summary["plugin"]["rows_reused"] > 0

    def test_score(self, score):
        assert score() == ("/v1/prompt_logprobs" if VLLM >= (0, 26) else "/v1/completions")


class TestRust:
    @pytest.fixture(scope="class")
    def server(self, llama):
        env = {"VLLM_USE_RUST_FRONTEND": "1", settings.MAX_HOST_MB: "2"}
        env |= ARRAYS if VLLM < (0, 36) else {}  # later releases refuse to start with both
        with poisoned(llama.path, *WITH_TOKEN_ROUTE, **env) as server:
            yield server

    @pytest.mark.skipif(VLLM >= (0, 26), reason="this release can echo a prompt of ids")
    def test_verify_says_that_it_cannot_echo(self, verify):
        code, summary, _ = verify()
        assert code == 2 and "echo is not supported" in summary["error"]

    @pytest.mark.skipif(VLLM < (0, 26), reason="this release cannot echo a prompt of ids")
    def test_verify_does_not_claim_that_the_plugin_is_off(self, verify):
        code, summary, notes = verify()
        assert (code, summary["plugin"], summary["array_route"]) == (0, None, False)
        assert "Rust front end" in notes
        assert verify("--require-plugin")[0] == 2

    def test_score(self, score):
        assert score() == "/inference/v1/generate"

    @pytest.mark.parametrize(
        ("prompt", "k", "cause"),
        [([1, POISON, 2], 1, "its scores are NaN"), (prompt_of(300), -1, settings.MAX_HOST_MB)],
        ids=["NaN", "too large"],
    )
    def test_a_failure_is_http_500_with_its_cause_in_the_log(self, server, prompt, k, cause):
        assert server.post(prompt=prompt, prompt_logprobs=k).status_code == 500
        assert cause in server.log
        assert server.post(prompt=[1, 2], prompt_logprobs=k).ok
