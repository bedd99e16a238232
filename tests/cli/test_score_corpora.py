"""Corpora as people have them: tables, JSON in any layout, archives and data sets' folders."""

import csv
import gzip
import io
import json
import random
import tarfile
import zipfile

import pandas as pd
import pyarrow as pa
import pyarrow.feather
import pyarrow.parquet as pq
import pytest

from benchmarks import file_kinds
from tests.cli import chat
from tests.cli.test_score_input import COMPRESSORS, read
from vllm_gaudi_logprobs.cli.errors import CannotRun
from vllm_gaudi_logprobs.cli.score import files, json_rows
from vllm_gaudi_logprobs.cli.score.corpus import Corpus
from vllm_gaudi_logprobs.cli.score.rows import RowReader

TEXTS = ['"Grüße", sagte sie;\tund\r\nging\n\n東京 🙂', "NA", " 007 ", "", "=1+1|2", "[1, 2]"]
ROWS = [{"id": i, "text": text} for i, text in enumerate(TEXTS)]
EXPECTED = list(enumerate(TEXTS))
LINE = '{"text": "a"}\n'


def texts(*paths, field=None):
    return [text for _, text in read(*paths, field=field)]


def folder(path, contents):
    for name, content in contents.items():
        (path / name).parent.mkdir(parents=True, exist_ok=True)
        (path / name).write_text(content, "utf-8", newline="")
    return path


@pytest.mark.parametrize(
    ("name", "separator", "encoding", "start", "field"),
    [
        ("a.csv", ",", "utf-8", "", None),
        ("a.CSV", ",", "utf-8-sig", "", None),  # Excel's "CSV UTF-8"
        ("a.csv", ";", "utf-8-sig", "sep=;\r\n;\r\n", None),
        ("a.csv", "\t", "utf-16", "", None),
        ("a.tsv", "\t", "utf-8", "\n", None),
        ("a.txt", "\t", "utf-16", "", "text"),  # Excel's "Unicode Text"
        ("a.txt", ",", "utf-8", "", "text"),
        ("a.csv.txt", ",", "utf-8", "", None),
    ],
)
def test_tables_as_spreadsheets_save_them(name, separator, encoding, start, field, tmp_path):
    header = ("ID", "Text ", "")
    writer = csv.writer(file := io.StringIO(), delimiter=separator)
    writer.writerows([header, *EXPECTED[:2], ("", ""), header, *EXPECTED[2:], (), [" "]])
    (tmp_path / name).write_bytes((start + file.getvalue()).encode(encoding))
    assert read(tmp_path / name, field=field) == EXPECTED


def test_a_table_as_people_type_it(tmp_path):
    assert read(folder(tmp_path, {"a.csv": 'id, text\n1, a\n2, "b, c"'})) == [(1, "a"), (2, "b, c")]


def test_a_table_of_one_column_has_no_separator(tmp_path):
    folder(tmp_path, {"a.csv": 'text\r\nyes, no\r\n"a; ""b"""\r\n' + "x" * 200_000})
    assert texts(tmp_path) == ["yes, no", 'a; "b"', "x" * 200_000]


def test_cells_that_hold_lists_are_read_as_lists(tmp_path):
    def fingerprint(name):
        return Corpus(files.find([tmp_path / name], []), RowReader(None)).texts_sha256

    for row in (chat.ROWS["lists"], chat.ROWS["labels"], {"messages": chat.CHAT}):
        chat.write(tmp_path / "a.jsonl", [row])
        pd.DataFrame([{k: json.dumps(v) for k, v in row.items()}]).to_csv(tmp_path / "a.csv")
        assert fingerprint("a.csv") == fingerprint("a.jsonl")


@pytest.mark.parametrize(
    "packing", ["", ".gz", ".bz2", ".xz", ".zip", ".tar", ".tar.gz", ".tar.xz", ".tar.bz2"]
)
def test_what_pandas_writes(packing, tmp_path):
    frame = pd.DataFrame(ROWS)
    frame.to_csv(tmp_path / f"a.csv{packing}")
    frame.to_json(tmp_path / f"b.jsonl{packing}", orient="records", lines=True)
    frame.to_json(tmp_path / f"c.json{packing}", orient="table", indent=2)
    assert read(tmp_path) == EXPECTED * 3


def test_the_other_names_of_parquet_and_arrow(tmp_path):
    frame = pd.DataFrame(ROWS)
    for name in ("a.parquet.gzip", "b.snappy.parquet", "c.pq", "d.parquet.zst"):
        frame.to_parquet(tmp_path / name, compression="gzip")
    frame.to_feather(tmp_path / "e.feather")
    assert read(tmp_path) == EXPECTED * 5


@pytest.mark.parametrize("packing", COMPRESSORS)
def test_a_file_of_several_compressed_parts(packing, tmp_path):
    parts = [COMPRESSORS[packing](f"{json.dumps(row)}\n".encode()) for row in ROWS]
    (path := tmp_path / f"a.jsonl.{packing}").write_bytes(b"".join(parts))
    assert read(tmp_path) == EXPECTED
    path.write_bytes(b"".join(parts)[:-5])
    with pytest.raises(CannotRun, match="cannot read"):
        read(path)


def test_a_name_that_is_wrong_about_compression(tmp_path):
    (tmp_path / "a.jsonl").write_bytes(COMPRESSORS["gz"](LINE.encode()))
    assert texts(folder(tmp_path, {"b.jsonl.gz": LINE})) == ["a", "a"]


def test_an_archive_has_one_file_whose_name_tells_its_kind(tmp_path):
    with zipfile.ZipFile(path := tmp_path / "export.zip", "w") as archive:
        archive.writestr("__MACOSX/._a.csv", "")
        archive.writestr("a.csv", "id,text\n1,a")
    assert read(path) == [(1, "a")]
    with zipfile.ZipFile(path, "a") as archive:
        archive.writestr("b.csv", "id,text\n2,b")
    with pytest.raises(CannotRun, match=r"several files, such as a\.csv and b\.csv; unpack it"):
        read(path)


def test_a_damaged_tar_fails_its_checksum(tmp_path):
    with tarfile.open(fileobj=(file := io.BytesIO()), mode="w") as archive:
        archive.add(folder(tmp_path, {"a.txt": "right"}) / "a.txt", "a.txt")
    whole = gzip.compress(file.getvalue() + bytes(2**20), compresslevel=0)  # as `tar -b` pads
    (path := tmp_path / "a.tar.gz").write_bytes(whole)
    assert texts(path) == ["right"]
    path.write_bytes(whole.replace(b"right", b"wrong"))
    with pytest.raises(CannotRun, match="cannot read"):
        read(path)


@pytest.mark.parametrize(
    ("name", "write"), [("a.parquet", pq.write_table), ("a.feather", pyarrow.feather.write_feather)]
)
def test_two_columns_of_one_name_are_refused(name, write, tmp_path):
    write(pa.table([["a"], ["b"]], names=["text", "text"]), tmp_path / name)
    with pytest.raises(CannotRun, match="two columns are named 'text'"):
        read(tmp_path)


def test_a_column_is_kept_by_the_name_in_its_header(tmp_path):
    found = files.find([folder(tmp_path, {"a.csv": "ID,Text\n1,a"})], [])
    (document,) = Corpus(found, RowReader(None), ["Text", "ID"])
    assert (document.id, document.kept) == (1, {"Text": "a", "ID": "1"})


@pytest.mark.parametrize("indent", [None, 2])
def test_json_in_any_layout(indent, tmp_path):
    def saved(*values):
        return folder(tmp_path, {"a.json": "\n".join(json.dumps(v, indent=indent) for v in values)})

    about = {"version": 1.5, "authors": [{"name": "x"}], "tags": ["a"]}
    assert read(saved(*ROWS)) == read(saved(ROWS)) == EXPECTED
    assert read(saved({"data": ROWS})) == read(saved(about | {"rows": ROWS, "n": 6})) == EXPECTED
    assert read(saved(ROWS[0] | about)) == EXPECTED[:1]
    assert texts(saved(TEXTS)) == texts(saved(*TEXTS)) == TEXTS
    (document,) = Corpus(files.find([saved({"messages": chat.CHAT})], []), RowReader(None))
    assert document.content == chat.content({"messages": chat.CHAT})

    with pytest.raises(CannotRun, match=r"rows in 'train', 'test'; .* such as train\.text"):
        read(saved({"train": ROWS[:2], "test": ROWS[2:]}))
    assert read(tmp_path, field="test.text") == EXPECTED[2:]
    with pytest.raises(CannotRun, match="may be one row, or hold its rows in 'data'"):
        read(saved({"data": ROWS, "text": "about"}))
    assert (texts(tmp_path, field="text"), texts(tmp_path, field="data.text")) == (["about"], TEXTS)


def test_json_is_read_alike_wherever_a_read_ends(tmp_path, monkeypatch):
    extras = [-12345.678e-9, float("nan"), float("-inf"), True, None, 10**30, '\\"🙂', {"a": []}]
    rng = random.Random(0)
    rows = [{"x": rng.choice(extras), **rng.choice(ROWS)} for _ in range(40)]
    whole = {f"k{i}": extra for i, extra in enumerate(extras)} | {"data": rows}
    folder(tmp_path, {"a.json": json.dumps(whole, indent=1)})
    (tmp_path / "b.jsonl").write_text("".join(f"{json.dumps(row)}\n" for row in rows))
    broken = folder(tmp_path / ".broken", {"a.jsonl": LINE * 9 + " " * 150 + '{"text": nope}'})
    for size in range(20, 90):
        monkeypatch.setattr(json_rows, "_CHUNK", size)
        assert read(tmp_path) == [(row["id"], row["text"]) for row in rows] * 2
        with pytest.raises(CannotRun, match=r"line 10: not JSON \(Expecting value: column 160\)"):
            read(broken)


def test_a_dotted_field(tmp_path):
    rows = [{"id": i, "text": "outer", "doc": {"text": text}} for i, text in EXPECTED]
    chat.write(tmp_path / "a.jsonl", rows)
    pd.DataFrame(rows).to_parquet(tmp_path / "b.parquet")
    pd.json_normalize(rows).to_csv(tmp_path / "c.csv")
    assert read(tmp_path, field="doc.text") == EXPECTED * 3
    chat.write(tmp_path / "a.jsonl", [{"text": "outer", "doc": {"body": "a"}}])
    with pytest.raises(CannotRun, match=r"no field 'text'; give --field, one of \['body'\]"):
        read(tmp_path, field="doc.text")


def test_kept_fields_and_a_limit(tmp_path):
    rows = [row | {"meta": {"n": row["id"]}, "url": "u"} for row in ROWS]
    pd.DataFrame(rows).to_parquet(tmp_path / "a.parquet")
    found = files.find([folder(tmp_path, {"b.jsonl": "not JSON"})], [])
    corpus = Corpus(found, RowReader(None), ["meta.n", "url", "absent"], limit=6)
    assert [it.kept for it in corpus] == [
        {"meta.n": i, "url": "u", "absent": None} for i in range(6)
    ]


def save_to_disk(path, *shards):
    path.mkdir(exist_ok=True)
    names = [f"data-{i:05}-of-{len(shards):05}.arrow" for i in range(len(shards))]
    for name, shard in zip(names, shards, strict=True):
        table = pa.table({"text": shard})
        with pa.ipc.new_stream(path / name, table.schema) as file:
            file.write_table(table)
    state = {"_data_files": [{"filename": name} for name in names]}
    folder(path, {"state.json": json.dumps(state), "dataset_info.json": "{}"})


def test_a_folder_that_was_saved_twice_has_only_its_last_rows(tmp_path):
    save_to_disk(tmp_path, ["a", "b"], ["c", "d"])
    save_to_disk(tmp_path, ["x", "y", "z"])
    assert texts(tmp_path) == ["x", "y", "z"]
    (tmp_path / "data-00000-of-00001.arrow").unlink()
    with pytest.raises(CannotRun, match=r"data-00000-of-00001\.arrow: no such file"):
        read(tmp_path)


def test_saved_splits(tmp_path):
    for name in ("red", "blue"):
        save_to_disk(tmp_path / name, [name])
    with pytest.raises(CannotRun, match="holds the splits 'blue', 'red'"):
        read(folder(tmp_path, {"dataset_dict.json": '{"splits": ["red", "blue"]}'}))
    assert texts(tmp_path / "red") == ["red"]
    assert texts(folder(tmp_path, {"dataset_dict.json": '{"splits": ["blue"]}'})) == ["blue"]


@pytest.mark.parametrize(
    ("first", "second", "names"),
    [
        ("train.jsonl", "test.jsonl", "'test', 'train'"),
        ("train/a.jsonl", "dev/a.jsonl", "'dev', 'train'"),
        ("en/c4-train.00000-of-01024.json", "en/c4-validation.0.json", "'train', 'validation'"),
        ("data/red-00000-of-00001.json", "data/blue-00000-of-00001.json", "'blue', 'red'"),
        ("a/test_sft-00000-of-00001.json", "a/test_gen-00000-of-00001.json", "'test_gen', 'test_s"),
        ("wiki.train.txt", "wiki.test.txt", "'test', 'train'"),
        ("train/pos/1.txt", "test/pos/1.txt", "'test', 'train'"),
    ],
)
def test_splits_as_on_the_hub_are_refused(first, second, names, tmp_path):
    with pytest.raises(CannotRun, match=f"holds the splits {names}"):
        read(folder(tmp_path, {first: LINE, second: LINE, "README.md": "About"}))
    assert len(read(tmp_path / first, tmp_path / second)) == 2


@pytest.mark.parametrize(
    "names",
    [
        ["data/train-00000-of-00002.jsonl", "data/train-00001-of-00002.jsonl"],
        ["train/a.jsonl", "train/train_2.jsonl", "train/latest.jsonl"],
        ["a.jsonl.00", "a.jsonl.01", "a.1.jsonl"],
        ["train-times.txt", "test-results.md"],
        ["dev/a.md", "test/a.md", "index.md", "README.md", "LICENSE.txt", "b.txt"],
    ],
)
def test_each_file_of_one_split_counts(names, tmp_path):
    assert len(read(folder(tmp_path, dict.fromkeys(names, LINE)))) == len(names)


@pytest.mark.parametrize("field", [None, "text"])
def test_a_readme_or_a_licence_beside_rows_is_no_document(field, tmp_path):
    papers = dict.fromkeys(["README.md", "LICENSE.txt", "MIT-licence.txt", "LICENSE"], "About")
    assert texts(folder(tmp_path, papers | {"data/a.jsonl": LINE}), field=field) == ["a"]


def test_a_field_is_never_passed_over_for_a_whole_file(tmp_path):
    with pytest.raises(CannotRun, match=r"b\.txt is plain text, .* leave out --field"):
        read(folder(tmp_path, {"a.jsonl": LINE, "b.txt": '"Some" text, and more'}), field="text")


@pytest.mark.parametrize("copy", ["a.csv", "a.jsonl.gz"])
def test_the_same_rows_in_two_formats_do_not_count_twice(copy, tmp_path):
    with pytest.raises(CannotRun, match="may hold the same rows"):
        read(folder(tmp_path, {"a.jsonl": LINE, copy: "text\na"}))


def test_a_folder_with_only_an_adapter(refusal, corpus, tmp_path):
    adapter = folder(tmp_path / "lora", {"adapter_config.json": "{}", "adapter_model.bin": ""})
    assert "holds only an adapter; merge it" in refusal(corpus, "--model", adapter)


def test_the_benchmark_writes_each_kind_as_it_is_read(tmp_path):
    for kind in file_kinds.KINDS:
        file_kinds.write(tmp_path / kind, TEXTS[:3])
        assert file_kinds.read(tmp_path / kind)["documents"] == 3
