"""`score --table`, `--keep` and `--limit`."""

import datetime
import json
import math

import pyarrow as pa
import pyarrow.parquet as pq
import pytest

from tests.cli import oracle
from tests.cli.fake_server import ARRAYS, FakeServer
from vllm_gaudi_logprobs.cli.score import table

BOTH = pytest.mark.parametrize("name", ["t.parquet", "t.jsonl"])


@pytest.fixture(autouse=True)
def a_batch_for_each_row(monkeypatch):
    monkeypatch.setattr(table, "_BATCH_CHARACTERS", 1)


@pytest.fixture
def kept(command, server, tmp_path):
    """The table of rows with these further fields, or the message if it is refused."""

    def run(name, fields, *keep):
        corpus = tmp_path / "a.jsonl"
        corpus.write_text("\n".join(json.dumps({"text": "abc"} | it) for it in fields))
        flags = [flag for field in keep for flag in ("--keep", field)]
        _, summary = command(
            "score", corpus, "--url", server.url, "--table", tmp_path / name, *flags
        )
        return summary.get("error") or read(tmp_path / name)

    return run


def read(path):
    if path.suffix == ".parquet":
        return pq.read_table(path).to_pylist()
    return [json.loads(line, parse_constant=pytest.fail) for line in path.read_bytes().splitlines()]


def failing(length):
    return {ARRAYS: lambda body: 500 if len(body["prompt"]) == length else 200}


@BOTH
def test_each_document_has_a_row(score, llama, coarse, server, corpus, texts, tmp_path, name):
    score(corpus, "--url", server.url, "--output", tmp_path / "saved")
    flags = ("--against", tmp_path / "saved", "--no-decoding", "--skip-failed")
    with FakeServer(coarse) as other:
        other.statuses = failing(15)
        score(corpus, "--url", other.url, *flags, "--table", tmp_path / name)
    for index, (row, text) in enumerate(zip(read(tmp_path / name), texts, strict=True)):
        wanted = {"index": index, "id": f"doc-{index}", "status": "skipped", "tokens": 0}
        wanted |= dict.fromkeys(("log_likelihood", "perplexity", "kl"))
        if index == 5:
            wanted["status"] = "failed"
        elif len(text.strip()) > 1:
            logprobs = oracle.logprobs(coarse, [text], 699, 698)
            wanted |= {"status": "scored", "tokens": len(logprobs)}
            kl = oracle.divergences(llama, coarse, [text], 699, 698, 20)[1].mean().item()
            wanted["log_likelihood"] = pytest.approx(logprobs.sum().item(), rel=1e-5)
            wanted["perplexity"] = pytest.approx(math.exp(-logprobs.mean()), rel=1e-4)
            wanted["kl"] = pytest.approx(kl, rel=1e-3)
        assert list(row.items()) == list(wanted.items())


@BOTH
def test_it_is_whole_or_absent_and_the_same_from_a_folder(
    score, refusal, server, corpus, tmp_path, name
):
    (path := tmp_path / "tables" / name).parent.mkdir()
    job = (corpus, "--url", server.url, "--table", path, "--keep", "text", "--skip-failed")
    server.statuses = failing(40)
    score(*job)
    whole, before = read(path), path.read_bytes()
    assert "kl" not in whole[0] and whole[0]["status"] == "failed"

    job += ("--output", tmp_path / "out")
    server.statuses = {ARRAYS: lambda body: {40: 500, 15: 0}.get(len(body["prompt"]), 200)}
    assert "resumes" in refusal(*job)
    assert [file.read_bytes() for file in path.parent.iterdir()] == [before]
    server.statuses = {}
    for _ in ("resumed", "finished"):
        path.unlink()
        score(*job)
        assert read(path) == whole


@BOTH
def test_kept_fields_keep_their_values(kept, name):
    fields = [
        {"n": None, "meta": {"lang": "de"}, "tags": [], "perplexity": 7, "code": "007"},
        {"n": 1, "meta": {"lang": "東京"}, "tags": ["a"], "perplexity": 8, "code": "=1+1"},
        {"n": 2.5, "meta": {"lang": None}, "tags": None, "perplexity": 9},
    ]
    rows = kept(name, fields, "n", "meta", "meta.lang", "tags", "perplexity", "code", "n")
    for row, given in zip(rows, fields, strict=True):
        assert row["perplexity"] > 100 and row["row_perplexity"] == given.pop("perplexity")
        assert given.items() <= row.items() and row["meta.lang"] == given["meta"]["lang"]
    assert rows[2]["code"] is None


@pytest.mark.parametrize("values", [[1, "a"], [2**60 + 1, 0.5], [2**70], [{}], ["\ud800"]])
def test_what_parquet_cannot_hold_is_refused_before_any_request(kept, server, tmp_path, values):
    fields = [{"x": value} for value in values]
    assert "give --table a .jsonl file" in kept("t.parquet", fields, "x")
    assert not server.requests and [path.name for path in tmp_path.iterdir()] == ["a.jsonl"]
    assert [row["x"] for row in kept("t.jsonl", fields, "x")] == values


@BOTH
def test_a_field_that_no_row_has_is_refused(kept, server, name):
    assert "--keep ulr: no row" in kept(name, [{"url": "a"}], "url", "ulr") and not server.requests


def test_a_parquet_corpus_keeps_its_dates_and_bytes(score, refusal, server, tmp_path):
    row = {"id": 7, "text": "abc", "seen": datetime.datetime(2027, 5, 9), "hash": b"\xff"}
    pq.write_table(pa.Table.from_pylist([row]), tmp_path / "a.parquet")
    job = (tmp_path / "a.parquet", "--url", server.url, "--keep", "seen", "--table")
    score(*job, tmp_path / "t.parquet", "--keep", "hash", "--keep", "text")
    assert row.items() <= read(tmp_path / "t.parquet")[0].items()
    score(*job, tmp_path / "t.jsonl")
    assert read(tmp_path / "t.jsonl")[0]["seen"] == "2027-05-09T00:00:00"
    assert "a .parquet file" in refusal(*job, tmp_path / "t.jsonl", "--keep", "hash")


def test_where_a_table_may_not_go(refusal, server, corpus, tmp_path):
    before, job = corpus.read_bytes(), ("--url", server.url, "--table")
    assert "replace or join the corpus" in refusal(corpus, *job, corpus)
    assert "replace or join the corpus" in refusal(tmp_path, *job, tmp_path / "t.jsonl")
    assert ".parquet or .jsonl" in refusal(corpus, *job, tmp_path / "t.csv")
    assert "cannot write" in refusal(corpus, *job, tmp_path / "absent" / "t.jsonl")
    (out := tmp_path / "out").mkdir()
    assert "outside" in refusal(corpus, *job, out / "t.parquet", "--output", out)
    assert corpus.read_bytes() == before and not server.requests


def test_a_folder_remembers_its_limit(score, refusal, server, corpus, tmp_path):
    job, out = (corpus, "--url", server.url), tmp_path / "out"
    first = score(*job, "--limit", 3, "--output", out, "--table", tmp_path / "t.jsonl")
    assert (first["limit"], first["documents"], first["skipped_documents"]) == (3, 2, 1)
    assert [row["index"] for row in read(tmp_path / "t.jsonl")] == [0, 1, 2]
    assert score(*job, "--limit", 3, "--output", out) == first
    assert score(*job, "--against", out, "--no-decoding")["tokens"] == first["tokens"] == 39 + 1559
    for flags in (["--output"], ["--limit", 4, "--output"], ["--limit", 2, "--against"]):
        assert "made with --limit 3" in refusal(*job, *flags, out)
