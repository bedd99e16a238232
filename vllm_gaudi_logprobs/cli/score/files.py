"""Finds a corpus's files, and reads the documents in each."""

import json
import os
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import pyarrow as pa
import pyarrow.parquet as pq

from .. import text
from ..errors import CannotRun, note

_JSON_LINES = (".jsonl", ".ndjson", ".json")  # public corpora often name theirs .json.gz
_IN_FOLDERS = (".txt", ".parquet", *_JSON_LINES)
_OTHER_FORMATS = (".csv", ".tsv", ".xlsx", ".arrow", ".pdf", ".zip", ".zst", ".bz2", ".xz", ".tar")


@dataclass(frozen=True)
class Record:
    place: str  # for messages
    id: str | int
    text: str


@dataclass(frozen=True)
class File:
    path: Path
    name: str  # for documents with no id; the same from any working directory

    def records(self, field: str) -> Iterator[Record]:
        suffix = _suffix(self.path)
        if suffix in _JSON_LINES:
            unit, rows = "line", _json_rows(self.path)
        elif suffix == ".parquet":
            unit, rows = "row", _parquet_rows(self.path, field)
        else:
            yield Record(str(self.path), self.name, text.read(self.path))
            return
        for number, row in rows:
            yield _record(row, field, f"{self.path}, {unit} {number}", f"{self.name}:{number}")


def find(inputs: Sequence[Path], ignored: Sequence[Path]) -> list[File]:
    """`ignored` are folders of scores, which may lie inside a folder of documents."""
    found: list[File] = []
    for path in inputs:
        if path.is_dir():
            found += _in_folder(path, {folder.resolve() for folder in ignored})
        elif _suffix(path) in _OTHER_FORMATS:
            raise CannotRun(f"cannot read {path}; convert it to text, JSON Lines or Parquet")
        else:
            found.append(File(path, path.name))
    seen = set()
    for file in found:
        if not file.path.is_file():
            reason = "it is read twice, so it cannot be a pipe" if file.path.exists() else None
            raise CannotRun(f"cannot read {file.path}: {reason or 'no such file or folder'}")
        if file.path.resolve() in seen:
            raise CannotRun(f"{file.path} is given twice, so it would count twice")
        seen.add(file.path.resolve())
    if len({file.name for file in found}) < len(found):  # as with en/train.txt and de/train.txt
        root = os.path.commonpath([os.path.abspath(file.path) for file in found])
        return [File(file.path, os.path.relpath(file.path, root)) for file in found]
    return found


def _in_folder(folder: Path, ignored: set[Path]) -> list[File]:
    def refuse(error: OSError) -> None:  # os.walk would pass over it in silence
        raise CannotRun(f"cannot read {error.filename}: {error.strerror}")

    paths: list[Path] = []
    for parent, folders, names in os.walk(folder, onerror=refuse, followlinks=True):
        visible = (name for name in folders if not name.startswith("."))
        folders[:] = [name for name in visible if Path(parent, name).resolve() not in ignored]
        paths += [Path(parent, name) for name in names if not name.startswith(".")]
    taken = sorted(path for path in paths if _suffix(path) in _IN_FOLDERS)
    if not taken:
        raise CannotRun(f"{folder} has no {', '.join(_IN_FOLDERS)} file; name the files to score")
    if others := set(paths).difference(taken):
        note(f"left out {len(others)} file(s) of other kinds, such as {min(others)}")
    return [File(path, path.relative_to(folder).as_posix()) for path in taken]


def _suffix(path: Path) -> str:
    return Path(path.name.lower().removesuffix(".gz")).suffix


def _json_rows(path: Path) -> Iterator[tuple[int, Any]]:
    for number, line in text.lines(path):
        if not line.strip():
            continue
        try:
            row = json.loads(line.rstrip("\n"))
        except json.JSONDecodeError as error:
            problem = f"not one JSON object on a line ({error.msg}: column {error.colno})"
            raise CannotRun(f"{path}, line {number}: {problem}") from error
        if not isinstance(row, dict):
            raise CannotRun(f"{path}, line {number}: not one JSON object on a line")
        yield number, row


def _parquet_rows(path: Path, field: str) -> Iterator[tuple[int, Any]]:
    try:
        # With a buffer, a column is read page by page and not a whole row group at a time.
        with pq.ParquetFile(path, buffer_size=1 << 20, pre_buffer=False) as file:
            names = file.schema_arrow.names
            if field not in names:
                raise CannotRun(f"{path} has no column {field!r}; give --field, one of {names}")
            columns = list({field, "id"}.intersection(names))
            batches = file.iter_batches(64, columns=columns, use_threads=False)
            yield from enumerate((row for batch in batches for row in batch.to_pylist()), 1)
    except (OSError, UnicodeError, pa.ArrowException) as error:
        raise CannotRun(f"cannot read {path} as Parquet: {error}") from error


def _record(row: dict[str, Any], field: str, place: str, default_id: str) -> Record:
    if field not in row:
        raise CannotRun(f"{place}: no field {field!r}; give --field, one of {list(row)[:12]}")
    if not isinstance(content := row[field], str):
        kind = "null" if content is None else f"of type {type(content).__name__}"
        raise CannotRun(f"{place}: {field!r} is {kind}, not text")
    given = default_id if row.get("id") is None else row["id"]
    kept = given if type(given) is int and abs(given) < 2**63 else str(given)
    try:
        f"{kept}{content}".encode()
    except UnicodeEncodeError as error:
        raise CannotRun(f"{place}: half of a surrogate pair is not Unicode text") from error
    return Record(place, kept, content)
