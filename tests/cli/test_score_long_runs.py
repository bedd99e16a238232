"""--skip-failed, --concurrency, --bos, and what else a long run needs to be told."""

import threading
import tracemalloc

import numpy as np
import pyarrow.parquet as pq
import pytest
import torch

from tests.cli import chat, oracle
from tests.cli.fake_server import ARRAYS, FakeServer
from vllm_gaudi_logprobs.cli import main
from vllm_gaudi_logprobs.cli.score import folder, models
from vllm_gaudi_logprobs.cli.score.outcomes import Scores

CAP = 'gaudi_logprobs_known_fault{effect="Too low.",engine="0",fault="cap"} 1.0\n'


def failing(status, *lengths):
    """doc-0 has 40 tokens, doc-5 has 15 and doc-7 has 2, which the route's probe has too."""
    return lambda b: status if len(b["prompt"]) in lengths and b["prompt"] != [1, 1] else 200


def failed(summary):
    return [document["id"] for document in summary["failed_documents"]]


@pytest.mark.parametrize("how", ["the server says so", "NaN", "NaN in completions"])
def test_a_failed_document_is_listed_and_left_out(score, refusal, llama, corpus, texts, how):
    with FakeServer(llama, arrays="completions" not in how) as server:
        if "NaN" in how:
            server.spoil_scores = lambda scores: scores * (torch.nan if len(scores) == 14 else 1)
        else:
            server.statuses, server.error = (
                {ARRAYS: failing(500, 15)},
                {"error": {"message": "NaN"}},
            )
        assert "--skip-failed goes on" in refusal(corpus, "--url", server.url)
        summary = score(corpus, "--url", server.url, "--skip-failed")
    (entry,) = summary["failed_documents"]
    assert (entry["index"], entry["id"]) == (5, "doc-5") and "NaN" in entry["error"]
    assert (summary["documents"], summary["skipped_documents"]) == (4, 4)
    expected = oracle.logprobs(llama, texts[:5] + texts[6:], 699, 698).sum().item()
    assert summary["log_likelihood"] == pytest.approx(expected, rel=1e-5)


def test_one_failed_window_fails_its_whole_document(score, server, corpus, texts):
    second = server.tokenizer.encode(texts[2])[698:1397]
    server.statuses = {ARRAYS: lambda body: 500 if body["prompt"] == second else 200}
    summary = score(corpus, "--url", server.url, "--skip-failed")
    assert (failed(summary), summary["tokens"]) == (["doc-2"], 39 + 14 + 799 + 1)


@pytest.mark.parametrize(
    ("statuses", "cause"),
    [
        ({ARRAYS: failing(500, 15), "/health": 503}, "is dead"),
        ({ARRAYS: failing(0, 15)}, "stopped answering"),
        ({ARRAYS: failing(503, 15)}, "HTTP 503"),
        ({ARRAYS: failing(401, 15)}, "API key"),
        ({ARRAYS: failing(500, 40, 699, 15, 2)}, "no document got scores"),
    ],
)
def test_what_is_no_documents_fault_still_stops_the_run(refusal, server, corpus, statuses, cause):
    server.statuses = statuses
    assert cause in refusal(corpus, "--url", server.url, "--skip-failed")


@pytest.mark.parametrize("part_numbers", [1, 10**6])
def test_failures_survive_a_resumption(
    score, refusal, server, corpus, tmp_path, monkeypatch, part_numbers
):
    monkeypatch.setattr(folder, "_PART_NUMBERS", part_numbers)
    flags = (corpus, "--url", server.url, "--output", tmp_path / "out", "--concurrency", 1)
    server.statuses = {ARRAYS: lambda body: failing(0, 2)(body) and failing(500, 15)(body)}
    refusal(*flags)  # it stops at doc-5
    assert "stopped answering" in refusal(*flags, "--skip-failed")
    server.statuses = {ARRAYS: failing(500, 2)}
    summary = score(*flags, "--skip-failed")
    assert failed(summary) == ["doc-5", "doc-7"] and score(*flags) == summary
    assert pq.read_table(tmp_path / "out")["id"].to_pylist() == ["doc-0", "doc-2", "doc-6"]


def test_a_comparison_covers_the_same_documents_on_both_sides(score, server, corpus, tmp_path):
    flags = (corpus, "--url", server.url, "--skip-failed")
    server.statuses = {ARRAYS: failing(500, 40)}
    score(*flags, "--output", tmp_path / "saved")
    server.statuses = {ARRAYS: failing(500, 15)}
    summary = score(*flags, "--against", tmp_path / "saved")
    assert (failed(summary), summary["documents"]) == (["doc-0", "doc-5"], 3)
    assert "in the reference" in summary["failed_documents"][0]["error"]
    assert (summary["perplexity_ratio"], summary["perplexity_ratio_standard_error"]) == (1, 0)


@pytest.mark.parametrize("wanted", [3, 40])
def test_concurrency(score, server, tmp_path, monkeypatch, wanted):
    together, original, threads = threading.Barrier(wanted), models._ArrayRoute.score, set()

    def meet(*arguments):
        threads.add(threading.get_ident())
        together.wait(60)
        return original(*arguments)

    monkeypatch.setattr(models._ArrayRoute, "score", meet)
    path = chat.write(tmp_path / "a.jsonl", [{"text": "ab"}] * 2 * wanted)
    score(path, "--url", server.url, "--concurrency", wanted)
    assert len(threads) == wanted


WITH_BOS = (("<s>abcd", 4), ("<s>dfgi", 3), ("<s>gijk", 2))
BOS_ONCE = (("<s>abcd", 4), ("cdfgi", 3), ("fgijk", 2))


@pytest.mark.parametrize(
    ("adds_bos", "where", "flags", "prompts"),
    [
        (True, "server", [], WITH_BOS),
        (True, "here", [], WITH_BOS),
        (True, "server", ["--bos"], WITH_BOS),
        (True, "server", ["--no-bos"], BOS_ONCE),
        (False, "here", [], (("abcdf", 4), ("dfgij", 3), ("fgijk", 1))),
        (False, "here", ["--bos"], WITH_BOS),
        (False, "server", ["--bos-token", "<s>"], WITH_BOS),
        (False, "server", ["--bos-token", "<s>", "--no-bos"], BOS_ONCE),
    ],
)
def test_which_windows_start_with_the_bos_token(
    score, llama, tmp_path, adds_bos, where, flags, prompts
):
    model, text = chat.checkpoint(llama, tmp_path / "model", adds_bos=adds_bos), "abcdfgijk"
    path, out = chat.write(tmp_path / "a.jsonl", [{"text": text}]), tmp_path / "out"
    with FakeServer(model) as server:
        source = ["--model", model.path] if where == "here" else ["--url", server.url]
        score(path, *source, "--window", 5, "--stride", 3, *flags, "--output", out)
        assert score(path, *source, "--against", out)["kl"] < 1e-6
    expected = []
    for seen, new in prompts:
        tokens = chat.tokenizer(adds_bos=False).encode(seen)
        expected += model.reference(tokens)[range(4), tokens[1:]][-new:].tolist()
    (row,) = pq.read_table(out).to_pylist()
    tokens = chat.tokenizer(adds_bos=len(expected) == len(text)).encode(text)
    assert (row["token_ids"], row["positions"]) == (tokens, [*range(1, len(tokens))])
    assert row["logprobs"] == pytest.approx(expected, abs=1e-4)


def test_a_run_with_a_bos_token_does_not_mix_with_one_without(
    score, refusal, server, corpus, tmp_path
):
    flags = (corpus, "--url", server.url)
    score(*flags, "--output", tmp_path / "out")
    for use in ("--output", "--against"):
        assert "another --bos" in refusal(*flags, use, tmp_path / "out", "--bos-token", "<end>")


def test_known_faults_are_reported_and_leave_the_exit_code(score, server, corpus, capsys):
    assert score(corpus, "--url", server.url)["known_faults"] == []
    server.metrics += CAP
    faults = score(corpus, "--url", server.url)["known_faults"]
    assert faults == [{"fault": "cap", "effect": "Too low."}]
    server.statuses = {ARRAYS: failing(500, 15)}
    assert main(["score", str(corpus), "--url", server.url, "--skip-failed"]) == 0
    output = capsys.readouterr().out
    for line in ("KNOWN FAULT      cap: Too low.", ", 1 failed", "failed documents doc-5: http"):
        assert line in output


def test_a_folder_records_known_faults_and_a_comparison_shows_them(
    score, refusal, server, corpus, tmp_path, capsys
):
    flags, sound = (corpus, "--url", server.url), server.metrics
    server.metrics += CAP
    score(*flags, "--output", out := tmp_path / "out")
    server.metrics = sound
    summary = score(*flags, "--against", out)
    assert summary["reference_known_faults"] == [{"fault": "cap", "effect": "Too low."}]
    assert summary["known_faults"] == []
    assert main(["score", *map(str, flags), "--against", str(out)]) == 0
    assert "REFERENCE FAULT  cap: Too low." in capsys.readouterr().out
    assert "another set of known faults" in refusal(*flags, "--output", out)


def test_a_refusal_for_a_known_fault_is_never_skipped(score, refusal, server, corpus):
    """As with LongRoPE, only short prompts are refused. The probe of the route is one."""
    server.error = {"error": {"message": "known_fault: long_rope; lower --max-model-len"}}
    server.statuses = {ARRAYS: lambda body: 400 if len(body["prompt"]) < 20 else 200}
    assert "lower --max-model-len" in refusal(corpus, "--url", server.url, "--skip-failed")
    chat.write(corpus, [{"text": "a" * 30}])
    assert score(corpus, "--url", server.url)["route"] == ARRAYS


def test_a_repeated_option_keeps_its_last_value_and_says_so(score, command, server, corpus):
    score(corpus, "--url", server.url, "--field", "text")
    assert "more than once" not in command.notes
    score(corpus, "--url", "unused", "--url", server.url, "--field", "id", "--field", "text")
    assert all(f"{name} is given more than once" in command.notes for name in ("--url", "--field"))


def test_a_huge_documents_arrays_are_not_copied(score, server, tmp_path, monkeypatch):
    """It counts numpy's and Python's allocations, and not the Parquet writer's."""

    def instant(self, prompt, start, chosen):
        rows = len(prompt) - 1 - start
        flat, top = np.full(rows, -1, np.float32), np.full((rows, 20), -4, np.float32)
        return Scores(flat, flat.astype(np.int32), top.astype(np.int32), top, flat), None

    monkeypatch.setattr(models._ArrayRoute, "score", instant)
    path = chat.write(tmp_path / "a.jsonl", [{"text": "ab"}, {"input_ids": [5] * 200_000}])
    tracemalloc.start()
    try:
        score(path, "--url", server.url, "--output", tmp_path / "out", "--concurrency", 2)
        assert tracemalloc.get_traced_memory()[1] < 1.4 * 200_000 * 180
    finally:
        tracemalloc.stop()
