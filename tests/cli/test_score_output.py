"""`score --output`: what is saved, and what survives a run that ends early."""

import errno
import json
import shutil
import subprocess
import sys
import threading
from pathlib import Path

import pandas as pd
import pyarrow.parquet as pq
import pytest
import torch

from tests.cli import oracle
from tests.cli.fake_server import ARRAYS, FakeServer
from tests.support.models import rounded_copy
from vllm_gaudi_logprobs.cli.score import folder


@pytest.fixture
def out(tmp_path):
    return tmp_path / "out"


@pytest.fixture
def job(server, corpus, out, monkeypatch):
    """The arguments of a run that writes a part for each document."""
    monkeypatch.setattr(folder, "_PART_NUMBERS", 1)
    return corpus, "--url", server.url, "--output", out


def rows(path):
    return pq.read_table(path).to_pylist()


def contents(path):
    return {file.name: file.read_bytes() for file in path.iterdir()}


def lengths_asked(server):
    """After the one that looks for the route, and the two that score saved windows again."""
    return [len(body["prompt"]) for path, body in server.requests if path == ARRAYS][3:]


@pytest.mark.parametrize("where", ["arrays", "completions", "here"])
def test_every_column_is_that_of_transformers(score, llama, corpus, texts, out, where):
    with FakeServer(llama, arrays=where == "arrays") as server:
        flags = ["--model", llama.path] if where == "here" else ["--url", server.url]
        score(corpus, *flags, "--output", out, "--window", 400, "--stride", 300)
    frame = pd.read_parquet(out)
    assert list(frame["index"]) == [0, 2, 5, 6, 7]
    assert list(frame["id"]) == [f"doc-{index}" for index in frame["index"]]
    for row, tokens in zip(rows(out), oracle.tokens_of(llama, texts), strict=True):
        scores = oracle.distributions(llama, tokens, 400, 300)
        own = scores[range(len(scores)), tokens[1:]]
        at_top_ids = scores.gather(1, torch.tensor(row["top_token_ids"]))
        entropy = None if where == "completions" else -(scores.exp() * scores).sum(1)
        assert row["token_ids"] == tokens
        for got, expected, tolerance in (
            (row["logprobs"], own, 1e-4),
            (row["ranks"], (scores >= own[:, None]).sum(1), 1),
            (row["top_logprobs"], scores.topk(20).values, 1e-4),
            (row["top_logprobs"], at_top_ids, 1e-4),
            (row["entropy"], entropy, 1e-4),
        ):
            torch.testing.assert_close(got and torch.tensor(got), expected, atol=tolerance, rtol=0)


def test_datasets_opens_it(score, job, out, tmp_path):
    datasets = pytest.importorskip("datasets")
    score(*job)
    opened = datasets.load_dataset(str(out), split="train", cache_dir=tmp_path / "cache")
    assert opened.to_list() == rows(out)


def test_integer_ids_stay_integers_and_the_top_may_be_empty(score, server, tmp_path, out):
    (path := tmp_path / "a.jsonl").write_text('{"id": 7, "text": "abc"}')
    for _ in ("write", "read back"):
        assert score(path, "--url", server.url, "--output", out, "--top", 0)["tokens"] == 2
    assert [(row["id"], row["top_logprobs"]) for row in rows(out)] == [(7, [[], []])]


def test_a_finished_run_is_reported_again_with_nothing_scored(score, server, job, out):
    first, saved = score(*job), contents(out)
    server.requests.clear()
    assert (score(*job), contents(out), lengths_asked(server)) == (first, saved, [])


def test_a_run_that_loses_its_server_resumes(score, refusal, server, corpus, out, tmp_path):
    whole = score(corpus, "--url", server.url, "--output", tmp_path / "whole")
    server.statuses = {ARRAYS: lambda body: 0 if len(body["prompt"]) == 15 else 200}
    assert "the same command resumes" in refusal(corpus, "--url", server.url, "--output", out)
    assert [row["id"] for row in rows(out)] == ["doc-0", "doc-2"]
    with FakeServer(server.checkpoint) as again:
        assert score(corpus, "--url", again.url, "--output", out) == whole
        assert sorted(lengths_asked(again)) == [2, 15, 699, 699]
    assert rows(out) == rows(tmp_path / "whole")


def test_a_run_that_fills_the_disk_resumes(score, refusal, job, out, tmp_path, monkeypatch):
    whole, write = score(*job[:-1], tmp_path / "whole"), pq.write_table

    def until_full(table, file, **options):
        write(table, file, **options)
        if "000002" in file.name:
            raise OSError(errno.ENOSPC, "No space left on device")

    with monkeypatch.context() as patch:
        patch.setattr(pq, "write_table", until_full)
        assert "part-000002.parquet: No space left on device" in refusal(*job)
    assert sorted(contents(out)) == ["part-000000.parquet", "part-000001.parquet"]
    assert score(*job) == whole and rows(out) == rows(tmp_path / "whole")


KILLED_WHILE_WRITING = """
import os, signal, sys
from vllm_gaudi_logprobs.cli import main
from vllm_gaudi_logprobs.cli.score import folder, plan
folder._PART_NUMBERS, calls, plan._now = 1, [], lambda: sys.argv[1]
os.fsync = lambda file: len(calls) == 2 and os.kill(os.getpid(), signal.SIGKILL) or calls.append(1)
main(["score", *sys.argv[2:]])
"""


def test_a_killed_run_resumes(score, job, out, tmp_path):
    whole = score(*job[:-1], tmp_path / "whole")
    killed = subprocess.run([sys.executable, "-c", KILLED_WHILE_WRITING, whole["date"], *job])
    assert killed.returncode == -9 and len(contents(out)) == 3
    assert list(pd.read_parquet(out)["id"]) == ["doc-0", "doc-2"]
    assert score(*job) == whole and contents(out) == contents(tmp_path / "whole")


def test_a_terminated_run_saves_what_is_finished(server, corpus, out):
    asked, released = threading.Event(), threading.Event()

    def hang_on_the_third_document(body):
        if len(body["prompt"]) == 15:
            asked.set()
            released.wait(60)
        return 200

    server.statuses = {ARRAYS: hang_on_the_third_document}
    flags = [corpus, "--url", server.url, "--output", out, "--concurrency", "1"]
    with subprocess.Popen([sys.executable, "-m", "vllm_gaudi_logprobs", "score", *flags]) as run:
        assert asked.wait(60)
        run.terminate()
    released.set()
    assert (run.returncode, [row["id"] for row in rows(out)]) == (143, ["doc-0", "doc-2"])


def test_a_due_part_does_not_wait_for_the_next_document(score, server, job, out):
    seen = {}
    server.statuses = {ARRAYS: lambda b: seen.update({len(b["prompt"]): len(contents(out))}) or 200}
    score(*job, "--concurrency", 1)
    assert seen[15] == 2  # parts on disk when the third document is asked for


def test_a_run_that_stopped_among_its_last_skipped_documents_finishes(score, job, out, monkeypatch):
    with monkeypatch.context() as patch:
        flush = folder.Writer._flush
        patch.setattr(folder.Writer, "_flush", lambda self, is_last: flush(self, False))
        first, saved = score(*job), rows(out)
    assert not folder.Folder(out).is_finished
    assert (score(*job), rows(out)) == (first, saved) and folder.Folder(out).is_finished


def edit(old, new):
    return lambda corpus, server: corpus.write_text(corpus.read_text().replace(old, new))


@pytest.mark.parametrize(
    ("change", "flags", "cause"),
    [
        (edit('"ab"', '"ba"'), [], "made with another corpus"),
        (edit("doc-", "page-"), [], "another set of document ids"),
        (lambda _, server: setattr(server, "name", "big"), [], "model 'tiny', not 'big'"),
        (lambda _, server: server.add_token("GUESS"), [], "another tokenizer"),
        (lambda _, server: server.statuses.update({ARRAYS: 404}), [], f"route '{ARRAYS}'"),
        (lambda *_: None, ["--window", 100], "window 699, not 100"),
        (lambda *_: None, ["--stride", 100], "stride 698, not 100"),
        (lambda *_: None, ["--top", 3], "top 20, not 3"),
    ],
)
def test_a_folder_from_another_run_is_left_alone(
    score, refusal, server, corpus, job, out, change, flags, cause
):
    score(*job)
    (out / "part-000004.parquet").unlink()
    saved = contents(out)
    change(corpus, server)
    assert cause in refusal(*job, *flags) and contents(out) == saved


@pytest.mark.parametrize("url", ["the same", "another"])
def test_other_weights_under_the_same_name_do_not_resume(score, refusal, server, job, url):
    score(*job)
    with FakeServer(server.checkpoint) as other:
        quantized = server if url == "the same" else other
        quantized.spoil_scores = lambda scores: scores - 0.001
        assert "does not repeat (off by 0.001 nats" in refusal(*job, "--url", quantized.url)


def test_a_routes_own_noise_is_no_other_weights(score, refusal, server, job):
    random = torch.Generator().manual_seed(0)

    def noisy(offset):
        return lambda s: s - offset - 0.03 * torch.rand(len(s), 1, generator=random)

    server.spoil_scores = noisy(0)
    assert score(*job) == score(*job, "--concurrency", 1)
    salts = {body.get("cache_salt") for path, body in server.requests if path == ARRAYS}
    assert len(salts) == 5  # the run itself, and each repeat, which no cache may serve
    server.spoil_scores = noisy(0.05)
    assert "where its own noise is 0.01" in refusal(*job)


@pytest.mark.parametrize("is_finished", [True, False])
def test_an_overwritten_checkpoint_is_noticed(
    score, refusal, llama, job, out, tmp_path, is_finished
):
    path = shutil.copytree(llama.path, tmp_path / "model")
    flags = (job[0], "--model", path, "--output", out)
    score(*flags)
    if not is_finished:
        (out / "part-000004.parquet").unlink()
    saved = contents(out)
    rounded_copy(llama.path, path, bits=8)
    assert "does not repeat" in refusal(*flags) and contents(out) == saved


def test_a_short_first_document_does_not_vouch_for_the_weights(score, refusal, server, job, corpus):
    corpus.write_text('{"text": "No"}\n' + corpus.read_text())
    score(*job)
    server.spoil_scores = lambda scores: scores - float(len(scores) > 1)
    assert "does not repeat" in refusal(*job)


def test_a_folder_of_other_files_is_left_alone(refusal, job, corpus, out):
    out.mkdir()
    (out / "part-00000-spark.parquet").write_text("mine")
    assert "holds other files" in refusal(*job)
    pd.DataFrame({"a": [1]}).to_parquet(out / "part-000000.parquet")
    assert "was not written by `score`" in refusal(*job)
    assert len(contents(out)) == 2
    assert "as a folder" in refusal(*job[:-1], corpus)


def test_two_runs_cannot_share_a_folder(refusal, job, out):
    with folder.locked(out):
        assert "another run is writing" in refusal(*job)


def flip_a_byte(part):
    column = pq.read_metadata(part).row_group(0).column(3)
    data = bytearray(part.read_bytes())
    data[column.data_page_offset + 200] ^= 1
    part.write_bytes(data)


def from_the_future(part):
    table = pq.read_table(part)
    facts = json.dumps({"format_version": 5})
    pq.write_table(table.replace_schema_metadata({"vllm_gaudi_logprobs": facts}), part)


@pytest.mark.parametrize(
    ("damage", "cause"),
    [
        (Path.unlink, "part-000001.parquet is missing"),
        (lambda part: part.write_bytes(part.read_bytes()[:-99]), "if it is damaged"),
        (flip_a_byte, "if it is damaged"),
        (lambda part: shutil.copy(part.with_name("part-000000.parquet"), part), "repeats"),
        (from_the_future, "format version 5; upgrade"),
    ],
)
def test_a_damaged_folder_gives_no_figure(score, refusal, job, out, damage, cause):
    score(*job)
    damage(out / "part-000001.parquet")
    assert cause in refusal(*job)
