"""Folders of every format version. Each was saved by its own release, and is never saved again."""

import json
import shutil
from pathlib import Path

import pyarrow as pa
import pyarrow.parquet as pq
import pytest

from tests.cli import chat
from vllm_gaudi_logprobs.cli.score.folder import Folder

HERE, KEY = Path(__file__).parent, b"vllm_gaudi_logprobs"
SMOL = ("--model", "HuggingFaceTB/SmolLM2-135M-Instruct", "--window", 48)
SINCE_4 = ("date", "versions", "plugin_active")
# The options that saved each folder beside `--top 5`, its scored documents, and its failed ones.
FOLDERS = {
    "version-1": (("--model", "distilbert/distilgpt2", "--window", 16), 3, []),
    "version-2": ((*SMOL, "--bos", "--skip-failed"), 5, ["greeting"]),
    "version-2-masks": (SMOL, 4, []),  # today's rules read each of its rows differently
    "version-3": ((*SMOL, "--bos", "--skip-failed"), 5, ["call"]),
    "version-4": ((*SMOL, "--limit", 3), 3, []),
}


def command_of(name):
    return next((HERE / name).glob("*.jsonl")), *FOLDERS[name][0], "--top", 5, "--output"


def copy_of(name, path, rows=None):
    """With `rows`, it is the folder as it was after so many documents."""
    shutil.copytree(HERE / name / "scores", path)
    if rows:
        table = pq.read_table(part := path / "part-000000.parquet")
        facts = json.dumps(json.loads(table.schema.metadata[KEY]) | {"is_last": False})
        pq.write_table(table.slice(0, rows).replace_schema_metadata({KEY: facts}), part)
    return path


def contents(path):
    return {file.name: file.read_bytes() for file in path.iterdir()}


@pytest.mark.parametrize("name", FOLDERS)
def test_it_reports_and_compares_by_its_own_rules(score, tmp_path, name):
    saved, (_, documents, failed) = copy_of(name, tmp_path / "saved"), FOLDERS[name]
    logprobs = [value for row in pq.read_table(saved)["logprobs"].to_pylist() for value in row]
    reported = score(*command_of(name), saved)
    assert reported["log_likelihood"] == pytest.approx(sum(logprobs))
    assert contents(saved) == contents(HERE / name / "scores")

    compared = score(*command_of(name), tmp_path / "new", "--against", saved)
    for summary in (reported, compared):
        assert (summary["documents"], summary["tokens"]) == (documents, len(logprobs))
        assert [document["id"] for document in summary["failed_documents"]] == failed
    assert compared["perplexity_ratio"] == pytest.approx(1, abs=1e-4) and compared["kl"] < 1e-5
    assert compared["reference_known_faults"] == ([] if name >= "version-3" else None)
    assert bool(reported["date"]) == bool(compared["reference_date"]) == (name >= "version-4")
    new, old = (Folder(path).origin for path in (tmp_path / "new", saved))
    assert (new.format_version, new.row_rules) == (4, old.row_rules)


@pytest.mark.parametrize("version", [1, 3, 4])
def test_an_unfinished_one_resumes_in_its_own_version(score, tmp_path, version):
    saved = copy_of(name := f"version-{version}", tmp_path / "saved", rows=1)
    assert score(*command_of(name), saved)["documents"] == FOLDERS[name][1]
    ours, kept = pq.read_table(saved), pq.read_table(HERE / name / "scores")
    assert ours.schema.equals(kept.schema) and ours["token_ids"] == kept["token_ids"]
    assert Folder(saved).is_finished and Folder(saved).origin.format_version == version


def as_version_2(path, **columns):
    """Makes a new folder the first part of an earlier release's."""
    table = pq.read_table(part := path / "part-000000.parquet").slice(0, 1)
    facts = json.loads(table.schema.metadata[KEY]) | {"format_version": 2, "is_last": False}
    for name in ("later_bos", "known_faults", "row_rules", "server_started", "limit", *SINCE_4):
        del facts[name]
    for name, value in columns.items():
        column = pa.array([value], table.field(name).type)
        table = table.set_column(table.column_names.index(name), name, column)
    pq.write_table(table.replace_schema_metadata({KEY: json.dumps(facts)}), part)


def test_an_unfinished_one_keeps_its_windows_without_bos(score, server, tmp_path):
    server.tokenizer = chat.tokenizer()
    corpus = chat.write(tmp_path / "a.jsonl", [chat.ROWS["messages"], {"text": "a" * 99}])
    flags = (corpus, "--url", server.url, "--window", 30, "--output", tmp_path / "out")
    whole = score(*flags, "--no-bos")
    as_version_2(tmp_path / "out")
    assert score(*flags) == whole | dict.fromkeys([*SINCE_4, "known_faults"])


@pytest.mark.parametrize("how", ["its row has a mask", "its turns lay elsewhere"])
def test_an_unfinished_one_that_reads_differently_is_left_whole(
    score, refusal, server, tmp_path, how
):
    server.tokenizer, row = chat.tokenizer(), chat.ROWS["ids" if "mask" in how else "messages"]
    corpus = chat.write(tmp_path / "a.jsonl", [row, {"text": "ab"}])
    flags = (corpus, "--url", server.url, "--output", out := tmp_path / "out")
    score(*flags)
    if "mask" in how:  # the earlier release passed over the mask, and saved the same hash
        as_version_2(out)
        chat.write(corpus, [row | {"completion_mask": [0, 1] * 50}, {"text": "ab"}])
    else:
        as_version_2(out, positions=[place - 1 for place in chat.expected(row)[1]])
    saved = contents(out)
    assert "read these rows differently" in refusal(*flags) and contents(out) == saved


def test_new_folders_have_the_latest_form(score, server, corpus, tmp_path):
    score(corpus, "--url", server.url, "--output", tmp_path / "out")
    folders = (tmp_path / "out", HERE / "version-4" / "scores")
    ours, kept = (pq.read_schema(folder / "part-000000.parquet") for folder in folders)
    facts = [json.loads(schema.metadata[KEY]) for schema in (ours, kept)]
    assert ours.equals(kept) and facts[0].keys() == facts[1].keys()
    assert facts[0]["format_version"] == 4
