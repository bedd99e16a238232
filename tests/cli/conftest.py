import json

import pytest

from tests.cli.fake_server import FakeServer
from tests.support.models import Checkpoint, rounded_copy
from vllm_gaudi_logprobs.cli import main, text
from vllm_gaudi_logprobs.client import connection

NOW = "2027-05-09T12:00:00+00:00"  # so that two runs have equal summaries


@pytest.fixture
def command(capsys, monkeypatch):
    """Runs a command with --json, and checks what holds for every run. It keeps standard error."""
    for name in ("VLLM_API_KEY", "REFERENCE_API_KEY"):
        monkeypatch.delenv(name, raising=False)
    monkeypatch.setattr("vllm_gaudi_logprobs.cli.local.has_hpu", lambda: False)
    monkeypatch.setattr(connection, "_PAUSES", (0, 0, 0))

    monkeypatch.setattr("vllm_gaudi_logprobs.cli.score.plan._now", lambda: NOW)

    def run(*arguments):
        code = main([*map(str, arguments), "--json"])
        output, run.notes = capsys.readouterr()
        summary = json.loads(output, parse_constant=pytest.fail)
        assert summary["ok"] == (code == 0)
        if code == 2:
            assert run.notes.endswith(f"error: {summary['error']}\n")
            assert "\n" not in summary["error"]
        return code, summary

    return run


@pytest.fixture
def server(llama):
    with FakeServer(llama) as server:
        yield server


@pytest.fixture(scope="session")
def coarse(llama, tmp_path_factory):
    return Checkpoint(rounded_copy(llama.path, tmp_path_factory.mktemp("coarse"), bits=4))


@pytest.fixture
def texts():
    """With a token for each byte, two of these are longer than the fake server's context."""
    whole = text.built_in()
    return [whole[:40], "", whole[40:1600], "a", " \n", "Grüße, 東京", whole[1600:2400], "ab", ""]


@pytest.fixture
def corpus(texts, tmp_path):
    path = tmp_path / "docs.jsonl"
    rows = [{"id": f"doc-{i}", "text": content} for i, content in enumerate(texts)]
    path.write_text("".join(json.dumps(row) + "\n" for row in rows))
    return path


@pytest.fixture
def score(command):
    """The summary of a run that must succeed."""

    def run(*arguments):
        code, summary = command("score", *arguments)
        assert code == 0, summary
        return summary

    return run


@pytest.fixture
def refusal(command):
    """The message of a run that must not."""

    def run(*arguments):
        code, summary = command("score", *arguments)
        assert code == 2, summary
        return summary["error"]

    return run
