"""`score`'s figures, wherever it runs, and what it does when a server fails."""

import math
import os
import shutil
import subprocess
import sys

import numpy as np
import pytest
import tokenizers
import torch
from hypothesis import given
from hypothesis import strategies as st
from transformers import AutoTokenizer

from tests.cli import oracle
from tests.cli.fake_server import ARRAYS, VLLM_METRICS, FakeServer
from vllm_gaudi_logprobs import cli
from vllm_gaudi_logprobs.cli.client import TOKEN_ROUTE
from vllm_gaudi_logprobs.cli.score import corpus_scorer
from vllm_gaudi_logprobs.cli.score.windows import windows


@given(st.integers(0, 200), st.integers(2, 40), st.data())
def test_each_wanted_token_is_scored_once_whichever_others_are(length, window, data):
    stride, every = data.draw(st.integers(1, window - 1)), np.arange(1, length)
    whole = list(windows(length, every, window, stride))
    assert [token for w in whole for token in every[w.entries]] == list(every)
    assert all(w.end - w.begin == min(window, length) for w in whole)
    begins = {token: w.begin for w in whole for token in every[w.entries]}
    assert all(begin < token for token, begin in begins.items())

    some = np.array(sorted(data.draw(st.sets(st.integers(1, 200))) & begins.keys()))
    found = list(windows(length, some, window, stride))
    assert [(t, w.begin) for w in found for t in some[w.entries]] == [(t, begins[t]) for t in some]
    assert all(w.end == some[w.entries][-1] + 1 for w in found)


@pytest.mark.parametrize(("window", "stride"), [(699, 698), (300, 130)])
@pytest.mark.parametrize("where", ["arrays", "completions", "here"])
def test_the_figures_are_those_of_transformers(score, llama, corpus, texts, where, window, stride):
    with FakeServer(llama, arrays=where == "arrays") as server:
        flags = ["--model", llama.path] if where == "here" else ["--url", server.url]
        if where == "here" or window != server.context - 1:
            flags += ["--window", window, "--stride", stride]
        summary = score(corpus, *flags)
    expected = oracle.logprobs(llama, texts, window, stride)
    size = sum(len(text.encode()) for text in texts if len(text.strip()) > 1)
    perplexity = math.exp(-expected.mean())
    error = oracle.standard_error(expected, [39, 1559, 14, 799, 1]).item()
    wanted = {
        "documents": 5,
        "skipped_documents": 4,
        "tokens": size - 5,
        "log_likelihood": expected.sum().item(),
        "perplexity": perplexity,
        "perplexity_standard_error": perplexity * error,
        "bits_per_byte": -expected.sum().item() / math.log(2) / size,
        "window": window,
        "stride": stride,
    }
    assert {name: summary[name] for name in wanted} == pytest.approx(wanted, rel=1e-5)


@pytest.mark.parametrize("backend", ["hf", "local-completions"])
@pytest.mark.parametrize("adds_bos", [True, False])
def test_it_is_lm_evals_rolling_perplexity(
    score, llama, server, corpus, texts, tmp_path, backend, adds_bos
):
    pytest.importorskip("lm_eval")
    from lm_eval.api.instance import Instance
    from lm_eval.api.registry import get_model

    tokenizer = AutoTokenizer.from_pretrained(shutil.copytree(llama.path, tmp_path / "model"))
    tokenizer.backend_tokenizer.post_processor = tokenizers.processors.TemplateProcessing(
        single="<end> $A" if adds_bos else "$A", special_tokens=[("<end>", 0)]
    )
    tokenizer.save_pretrained(tmp_path / "model")

    # These are the settings that the manual gives for --window 300.
    if backend == "hf":
        options = {"dtype": "float32", "device": "cpu", "max_length": 299, "add_bos_token": False}
    else:
        options = {"base_url": f"{server.url}/v1/completions", "max_length": 301}
    harness = get_model(backend)(pretrained=str(tmp_path / "model"), **options)
    requests = [Instance("loglikelihood_rolling", {}, (text,), 0) for text in texts if text.strip()]
    expected = sum(harness.loglikelihood_rolling(requests))

    flags = ["--window", 300, "--no-bos", *([] if adds_bos else ["--bos-token", "<end>"])]
    summary = score(corpus, "--model", tmp_path / "model", *flags)
    size = sum(len(text.encode()) for text in texts if text.strip())
    assert (summary["documents"], summary["tokens"]) == (6, size)
    assert summary["log_likelihood"] == pytest.approx(expected, rel=1e-6)
    assert summary["bits_per_byte"] == pytest.approx(-expected / size / math.log(2), rel=1e-6)


def test_a_special_token_in_the_text_is_read_alike_here_and_by_a_server(
    score, llama, server, tmp_path
):
    (path := tmp_path / "a.txt").write_text("one<end>two")
    assert score(path, "--model", llama.path)["tokens"] == 6
    assert score(path, "--url", server.url)["tokens"] == 6


def test_without_the_array_route_it_says_what_it_loses(score, command, llama, corpus, tmp_path):
    with FakeServer(llama, arrays=False) as server:
        score(corpus, "--url", server.url, "--output", tmp_path / "out")
        assert "is slower and saves no entropy" in command.notes and "wrong" not in command.notes
        server.metrics = VLLM_METRICS
        score(corpus, "--url", server.url)
        assert "If that server is on Gaudi, its scores may be wrong" in command.notes


@pytest.mark.parametrize(("status", "cause"), [(404, "--enable-scale-out"), (500, "HTTP 500: no")])
def test_an_error_of_the_rust_front_end_is_explained(refusal, server, corpus, status, cause):
    server.owner, server.statuses = "vllm-frontend-rs", {ARRAYS: 404, TOKEN_ROUTE: status}
    assert cause in refusal(corpus, "--url", server.url)


def test_a_server_needs_no_torch(score, server, corpus, monkeypatch):
    monkeypatch.setitem(sys.modules, "vllm_gaudi_logprobs.cli.local", None)
    assert score(corpus, "--url", server.url)["documents"] == 5


def test_a_missing_extra_is_named(refusal, corpus, monkeypatch):
    monkeypatch.delattr(cli, "score")
    monkeypatch.delitem(sys.modules, "vllm_gaudi_logprobs.cli.score")
    monkeypatch.setitem(sys.modules, "tqdm", None)
    assert 'tqdm is not installed; run `pip install ".[score]"`' in refusal(corpus, "--model", "m")


@pytest.mark.parametrize(("size", "ahead"), [(100, 7), (12_000, 2), (10**6, 1)])
def test_it_reads_only_a_few_documents_ahead_and_fewer_long_ones(size, ahead):
    taken = []
    results = corpus_scorer._in_order(
        abs, (taken.append(n) or -n for n in range(10_000)), lambda _: size, 8
    )
    assert [next(results)[1] for _ in range(50)] == list(range(50))
    assert len(taken) == 50 + ahead


@pytest.mark.parametrize("status", [408, 429, 503, 0])
def test_what_may_pass_is_tried_again(score, refusal, server, corpus, status):
    expected, attempts = score(corpus, "--url", server.url), []

    def twice(body):
        attempts.append(body)
        return status if attempts.count(body) <= 2 else 200

    server.statuses = {ARRAYS: twice, "/tokenize": twice}
    assert score(corpus, "--url", server.url) == expected
    server.statuses = {ARRAYS: status}
    assert (f"HTTP {status}" if status else "stopped answering") in refusal(
        corpus, "--url", server.url
    )


def test_a_document_that_the_server_fails_is_named_and_not_tried_again(refusal, server, corpus):
    server.statuses = {ARRAYS: lambda body: 500 if len(body["prompt"]) == 15 else 200}
    server.error = {"error": {"message": "its scores are NaN"}}
    error = refusal(corpus, "--url", server.url)
    assert f"{corpus}, line 6 (id 'doc-5')" in error and "its scores are NaN" in error
    assert [len(body["prompt"]) for path, body in server.requests if path == ARRAYS].count(15) == 1


@pytest.mark.parametrize("arrays", [True, False])
@pytest.mark.parametrize(
    ("spoil", "cause"),
    [
        (lambda scores: scores * torch.nan, "its scores are NaN"),
        (lambda scores: scores - torch.inf, "a token that the model cannot predict"),
        (lambda scores: scores + 9, "--logprobs-mode"),
        (lambda scores: scores - 100, "--logprobs-mode"),  # GPT-2's logits are all negative
    ],
)
def test_what_cannot_be_logprobs_is_never_summed(refusal, llama, corpus, arrays, spoil, cause):
    with FakeServer(llama, arrays=arrays) as server:
        server.spoil_scores = spoil
        assert cause in refusal(corpus, "--url", server.url)


def test_an_array_of_the_wrong_shape_is_never_summed(refusal, server, corpus):
    server.spoil_arrays = lambda answer: answer.update(logprobs=answer["logprobs"][1:])
    assert "logprobs has 38 values" in refusal(corpus, "--url", server.url)


@pytest.mark.parametrize(
    ("flags", "cause"),
    [
        (["--window", 700], "too long for tiny; give --window 699"),
        (["--window", 64, "--stride", 64], "--stride can be 63 at most"),
        (["--top", 5], "--top needs --output"),
        (["--turns", "last"], "--turns needs conversations"),
        (["--bos"], "name it with --bos-token"),
        (["--bos", "--no-bos"], "contradicts"),
        (["--bos-token", "<bos>"], "is 5 tokens, not one"),
        (["--concurrency", 5000], "1024 at most"),
        (["--max-kl", 1], "need --against"),
        (["--max-document-kl", 1], "need --against"),
        (["--keep", "id"], "--keep needs --table"),
        (["--model", "huge"], "has no model 'huge'"),
    ],
)
def test_options_that_cannot_work(refusal, server, corpus, flags, cause):
    assert cause in refusal(corpus, "--url", server.url, *flags)


def test_it_needs_a_server_or_a_model(refusal, corpus):
    assert "give --url" in refusal(corpus)


def test_a_corpus_with_nothing_to_score(refusal, server, tmp_path):
    (path := tmp_path / "a.jsonl").write_text('{"text": "a"}\n{"text": ""}')
    assert "nothing to score" in refusal(path, "--url", server.url)


def test_a_terminal_gets_a_progress_bar(server, corpus, capsys, monkeypatch):
    monkeypatch.setattr(sys.stderr, "isatty", lambda: True)
    assert cli.main(["score", str(corpus), "--url", server.url]) == 0
    output = capsys.readouterr()
    assert "0%|" in output.err
    for line in ("5 scored, 4 skipped", "log-likelihood   -", " +/- ", "bits per byte"):
        assert line in output.out


@pytest.mark.parametrize("flags", [[], ["--json"]])
@pytest.mark.parametrize("unbuffered", ["", "1"])
def test_a_report_that_cannot_be_written_is_exit_2(server, corpus, flags, unbuffered):
    command = [sys.executable, "-m", "vllm_gaudi_logprobs", "score", corpus, "--url", server.url]
    with open("/dev/full", "w") as full:
        env = os.environ | {"PYTHONUNBUFFERED": unbuffered}
        run = subprocess.run([*command, *flags], env=env, stdout=full, stderr=subprocess.PIPE)
    (line,) = run.stderr.decode().splitlines()
    assert run.returncode == 2 and "No space left" in line
