"""The files that `score` reads."""

import bz2
import gzip
import json
import lzma
import os

import pyarrow as pa
import pyarrow.parquet as pq
import pytest

from vllm_gaudi_logprobs.cli import text
from vllm_gaudi_logprobs.cli.errors import CannotRun
from vllm_gaudi_logprobs.cli.score import files, plan
from vllm_gaudi_logprobs.cli.score.corpus import Corpus
from vllm_gaudi_logprobs.cli.score.rows import RowReader

TEXTS = ["Grüße aus Köln\r\nи 東京 🙂", "", "one\u2028line\x85still"]
LINES = [json.dumps({"id": i, "text": t}, ensure_ascii=False) for i, t in enumerate(TEXTS)]
COMPRESSORS = {"gz": gzip.compress, "bz2": bz2.compress, "xz": lzma.compress}
COMPRESSORS["zst"] = lambda data: pa.compress(data, "zstd", asbytes=True)
COMPRESSORS["lz4"] = lambda data: pa.compress(data, "lz4", asbytes=True)


def read(*paths, field=None):
    return [(d.id, d.content.text) for d in Corpus(files.find(paths, []), RowReader(field))]


@pytest.mark.parametrize("name", ["a.jsonl", "A.JSONL", "a.jsonl.gz", "a.json.GZ", "a.ndjson"])
@pytest.mark.parametrize("line_end", ["\n", "\r\n", "\r", "\n \n\n"])
@pytest.mark.parametrize("mark", ["", "\ufeff"])
@pytest.mark.parametrize("encoding", ["utf-8", "utf-16-le", "utf-16-be"])
def test_json_lines_as_people_save_them(encoding, mark, line_end, name, tmp_path):
    data = (mark + line_end.join(LINES)).encode(encoding)
    (tmp_path / name).write_bytes(gzip.compress(data) if name.lower().endswith("gz") else data)
    assert read(tmp_path / name) == list(enumerate(TEXTS))


@pytest.mark.parametrize("name", ["a.json", "a.jsonl", "dump", "a.json.gz"])
@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16", "utf-16-be"])
def test_a_file_that_is_one_json_array(name, encoding, tmp_path):
    data = ("\r\n[\r\n  " + ",\r\n  ".join(LINES) + "\r\n]\r\n").encode(encoding)
    (tmp_path / name).write_bytes(gzip.compress(data) if name.endswith("gz") else data)
    assert read(tmp_path / name) == list(enumerate(TEXTS))


def test_links_that_lead_in_a_circle_are_not_followed(tmp_path):
    for name in ("corpus/sub/a.txt", "elsewhere/b.txt", "outside.txt"):
        (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
        (tmp_path / name).write_text(name)
    links = {"corpus/1": ".", "corpus/2": ".", "corpus/sub/up": "..", "corpus/above": ".."}
    for name, target in (
        links | {"corpus/to": "../elsewhere", "elsewhere/back": "../corpus"}
    ).items():
        (tmp_path / name).symlink_to(target)
    assert [name for name, _ in read(tmp_path / "corpus")] == ["sub/a.txt", "to/b.txt"]


def test_joined_files_have_a_mark_on_a_later_line(tmp_path):
    (tmp_path / "a.jsonl").write_text("".join(f"\ufeff{line}\n" for line in LINES), "utf-8")
    assert read(tmp_path / "a.jsonl") == list(enumerate(TEXTS))


def test_parquet_with_another_field(tmp_path):
    table = pa.table({"body": TEXTS * 50, "id": range(150), "text": [1] * 150})
    pq.write_table(table, tmp_path / "a.Parquet", row_group_size=100)
    assert read(tmp_path / "a.Parquet", field="body") == list(enumerate(TEXTS * 50))


def test_a_folder_is_read_in_the_order_of_its_names(tmp_path, capsys):
    for name in ("sub", ".git", "scores"):
        (tmp_path / name).mkdir()
    (tmp_path / "sub" / "c.TXT.gz").write_bytes(gzip.compress("one\r\ntwo".encode("utf-16")))
    (tmp_path / "b.jsonl").write_text('\n{"text": "b", "id": null}')
    for name in ("a.txt", "logo.png", "._a.txt", ".git/x.txt", "scores/x.txt"):
        (tmp_path / name).write_text("")
    corpus = Corpus(files.find([tmp_path], [tmp_path / "scores"]), RowReader(None))
    expected = [("a.txt", ""), ("b.jsonl:2", "b"), ("sub/c.TXT.gz", "one\ntwo")]
    assert [(document.id, document.content.text) for document in corpus] == expected
    assert "left out 1 file(s) of other kinds" in capsys.readouterr().err


GOOD = b'{"text": "fine"}\n\n'


@pytest.mark.parametrize(
    ("name", "data", "cause"),
    [
        ("a.jsonl", GOOD + b'{"text": "cut', "a.jsonl, line 3: not JSON (Unterminated string"),
        ("a.json", b'[{"text": "a"}, 5]', "a.json, item 2: not a JSON object"),
        ("a.json", b'[{"text": "a"}, {"text": 5}]', "a.json, item 2: 'text' is of type int"),
        ("a.json", b'[{"text": "K\xf6ln"}]', "a.json, line 1: not utf-8 text"),
        ("a.jsonl", b'["q", "a"]\n["r", "b"]', "a.jsonl, line 2: more follows a list"),
        ("a.json", b'{"text": {"0": "a", "1": "b"}}', 'save it with orient="records"'),
        ("a.json", b'{"columns": ["text"], "data": [["a"]]}', "one of ['columns', 'data']"),
        ("a.json", b'{"data": [{"body": "a"}]}', "give --field, one of ['data', 'body']"),
        (
            "a.jsonl",
            GOOD + b'{"body": ""}',
            "line 3: no field of 'text', 'messages', 'conversations', 'completion', 'input_ids'; "
            "give --field, one of ['body']",
        ),
        ("a.jsonl", GOOD + b'{"text": null}', "line 3: 'text' is null, not text"),
        ("a.jsonl", GOOD + b'{"text": ["a"]}', "line 3: 'text' is of type list, not text"),
        ("a.jsonl", GOOD + b'{"text": "\\ud83d"}', "line 3: half of a surrogate pair"),
        ("a.jsonl", GOOD * 900 + b'{"text": "K\xf6ln"}', "line 1801: not utf-8 text"),
        ("a.jsonl.gz", gzip.compress(GOOD * 900)[:-12], "a.jsonl.gz: Compressed file ended"),
        ("a.txt", b"K\xf6ln", "a.txt is not utf-8 text (at byte 1)"),
        ("a.parquet", b"not parquet", "a.parquet as Parquet"),
        ("a.arrow", b"not arrow", "a.arrow as Arrow"),
        ("a.jsonl.zst", pa.compress(GOOD * 900, "zstd", asbytes=True)[:-9], "a.jsonl.zst: Compr"),
        (
            "dump",
            b'[\n  {\n    "text": "a"\n  },\n',
            "dump, line 5: not JSON (Expecting value",
        ),
        ("a.jsonl", GOOD + b'{"text": ' + b"[" * 200_000, "line 3: it is nested too deeply"),
        ("a.jsonl", GOOD + b'{"id": ' + b"9" * 5000 + b"}", "line 3: a number has too many digits"),
        ("a.jsonl", GOOD + b'{"text": "", "id": "%s"}' % (b"a" * 5000), "line 3: its id is longer"),
        ("a.json", b'{"%s": 1}' % (b"k" * 2**20), "one object of very many keys"),
        ("a.xlsx", b"PK", "save it as text, CSV, JSON or Parquet"),
        ("a.csv", b"id,body\n1,a", "line 1: no column of 'text'"),
        ("a.csv", b"id,text\n1,a, b", "line 2: it has 3 cells, but there are 2 columns"),
        ("a.csv", b"id,text\n1,a\nb", "line 3: it has 1 cells, but there are 2 columns"),
        ("a.csv", b'id,text\n1,a\n2,"b\nc', "line 3: its quotes do not match"),
        ("a.tsv", b'id\ttext\n1\t"No," she said', "line 2: its quotes do not match"),
        ("a.csv", b"text,text\na,b", "two columns are named 'text'"),
        ("a.csv", b"id,text\n1,a\n2,K\xf6ln", "line 3: not utf-8 text; save it as UTF-8"),
        ("a.csv", b"prompt,completion\na,[{'role': 'user'}]", "a list that is not JSON"),
        ("a.csv.xz", b"\xfd7zXZ\0 and no more", "cannot read"),
        ("a.csv.zip", b"not a zip", "a.csv.zip: File is not a zip file"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_bad_input_is_named_before_any_request(refusal, server, corpus, name, data, cause):
    (path := corpus.with_name(name)).write_bytes(data)
    assert cause in refusal(corpus, path, "--url", server.url, "--output", corpus.with_name("out"))
    assert not server.requests and not corpus.with_name("out").exists()


def test_bad_parquet_rows_are_named(tmp_path):
    pq.write_table(pa.table({"text": ["a"] * 99 + [None]}), path := tmp_path / "a.parquet")
    with pytest.raises(CannotRun, match="row 100: 'text' is null"):
        read(path)
    with pytest.raises(CannotRun, match=r"no column 'body'; give --field, one of \['text'\]"):
        read(path, field="body")


def test_paths_that_are_no_corpus(corpus, tmp_path):
    os.mkfifo(tmp_path / "pipe")
    (tmp_path / "empty").mkdir()
    (tmp_path / "blank.jsonl").write_text("\n")
    for paths, cause in (
        ([tmp_path / "absent.txt"], "no such file"),
        ([tmp_path / "pipe"], "cannot be a pipe"),
        ([tmp_path / "empty"], "has no .txt"),
        ([tmp_path / "blank.jsonl"], "holds no text"),
        ([corpus, tmp_path], "given twice"),
    ):
        with pytest.raises(CannotRun, match=cause):
            read(*paths)


def test_a_file_that_changes_during_the_run(corpus):
    checked = Corpus(files.find([corpus], []), RowReader("text"))
    corpus.write_text('{"text": "other"}')
    with pytest.raises(CannotRun, match="changed during the run"):
        next(iter(checked))


def test_files_of_one_name_give_different_ids(tmp_path):
    for name in ("en/train.jsonl", "de/train.jsonl", "de/more.jsonl"):
        (tmp_path / name).parent.mkdir(exist_ok=True)
        (tmp_path / name).write_text('{"text": "abc"}')
    found = Corpus(files.find([tmp_path / "en", tmp_path / "de"], []), RowReader("text"))
    assert [d.id for d in found] == ["en/train.jsonl:1", "de/more.jsonl:1", "de/train.jsonl:1"]


@pytest.mark.parametrize("field", [None, "text"])
@pytest.mark.parametrize("name", ["a.jsonlines", "a.jsonl.00", "a.jsonl.txt", "a.jl", "xaa"])
def test_json_lines_under_another_name_are_never_one_text(name, field, tmp_path):
    (tmp_path / name).write_text("\n".join(LINES), "utf-8")
    assert read(tmp_path / name, field=field) == list(enumerate(TEXTS))


def test_a_text_file_may_hold_json_unless_a_field_is_asked_for(tmp_path):
    (path := tmp_path / "a.txt").write_text('{"text": "abc"}')
    assert read(path) == [("a.txt", '{"text": "abc"}')]
    assert read(path, field="text") == [("a.txt:1", "abc")]


def test_a_folder_of_zstandard_shards(tmp_path):
    frames = [pa.compress(f"{line}\n".encode(), "zstd", asbytes=True) for line in LINES]
    (tmp_path / "a.jsonl.zst").write_bytes(b"".join(frames[:2]))
    (tmp_path / "b.jsonl.01.zst").write_bytes(frames[2])
    assert read(tmp_path) == list(enumerate(TEXTS))


@pytest.mark.parametrize("writer", [pa.ipc.new_stream, pa.ipc.new_file])
def test_arrow_files(writer, tmp_path):
    table = pa.table({"text": TEXTS * 50, "id": range(150)})
    with writer(tmp_path / "a.arrow", table.schema) as file:
        file.write_table(table, max_chunksize=100)
    assert read(tmp_path / "a.arrow") == list(enumerate(TEXTS * 50))


def test_a_folder_from_save_to_disk(tmp_path):
    datasets = pytest.importorskip("datasets")
    rows = datasets.Dataset.from_dict({"id": range(3), "text": TEXTS})
    datasets.DatasetDict(test=rows).save_to_disk(tmp_path, num_shards={"test": 2})
    datasets.load_from_disk(tmp_path).map(lambda row: {"more": 1})
    assert list(tmp_path.glob("test/cache-*.arrow"))
    assert read(tmp_path) == read(tmp_path / "test") == list(enumerate(TEXTS))


@pytest.mark.parametrize(
    ("name", "start", "filler"),
    [
        ("a.txt.gz", b"", b"a"),
        ("a.txt.bz2", b"", b"a"),
        ("a.jsonl.gz", b'{"text": "', b"a"),
        ("a.jsonl.zst", b'{"input_ids": [', b"1       ,"),
        ("a.json.xz", b'{"data": [{"text": "', b"a"),
        ("a.jsonl.gz", b'{"messages": [', b"{},"),
        ("a.csv.gz", b"text\n", b"a"),
        ("a.csv.lz4", b'text\n"', b"a" * 999 + b"\n"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_a_bomb_is_refused_without_unpacking_it(name, start, filler, tmp_path, monkeypatch):
    monkeypatch.setattr(text, "LONGEST", 2**20)
    compress = COMPRESSORS[name.rpartition(".")[2]]
    part = compress(filler * (2**20 // len(filler)))
    (path := tmp_path / name).write_bytes(compress(start) + part * 2**12)
    with pytest.raises(CannotRun, match=rf"{name}(, line \d)? is longer than 32 MiB"):
        read(path)


def test_a_document_past_a_limit_is_refused_before_any_request(
    refusal, server, corpus, tmp_path, monkeypatch
):
    monkeypatch.setattr(plan, "_MOST_TOP_ENTRIES", 16_000)
    error = refusal(corpus, "--url", server.url, "--output", tmp_path / "out")
    assert "line 3 is too long to save with --top 20; split it, or give --top 10" in error
    monkeypatch.setattr(text, "LONGEST", 1000)
    pq.write_table(pa.table({"text": ["a", "a" * 1001]}), path := tmp_path / "a.parquet")
    assert "a.parquet, row 2 is longer than" in refusal(path, "--url", server.url)
    assert not server.requests
