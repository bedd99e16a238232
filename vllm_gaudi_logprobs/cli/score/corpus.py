"""A corpus is read twice: first to check and measure it, then to score it."""

import hashlib
import re
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field
from itertools import islice
from typing import Any

from .. import text
from ..errors import CannotRun
from . import csv_rows, files, json_rows, tables
from .contents import Content
from .files import File
from .rows import Row, RowReader, is_within, value_at

_LONGEST_ID = 4096  # bytes
_STARTS_AS_JSON = re.compile(r'\s*((\[\s*)?\{\s*"|\[\s*"(\\.|[^"\\])*"\s*,\s*")')


@dataclass(frozen=True)
class Document:
    index: int  # its place in the corpus, from 0
    id: str | int
    content: Content
    size: int  # in bytes
    place: str  # for messages
    kept: dict[str, Any] = field(default_factory=dict)  # the row's fields that --keep names


class Corpus:
    def __init__(
        self,
        files: Sequence[File],
        reader: RowReader,
        keep: Sequence[str] = (),
        limit: int | None = None,
    ) -> None:
        self._keep, self._limit = keep, limit
        self._stamps, self._reader = {file: _stamp(file) for file in files}, reader
        self.documents, self.size, self.has_integer_ids = 0, 0, True
        self.kinds: set[type[Content]] = set()
        self.largest = 0, ""  # a document's size and place
        texts, ids = hashlib.sha256(), hashlib.sha256()
        for document in self:
            content = document.content
            self.documents += 1
            self.size += document.size
            self.has_integer_ids &= isinstance(document.id, int)
            self.kinds.add(type(content))
            self.largest = max(self.largest, (document.size, document.place))
            # Saved folders record these hashes, so what goes into them must never change.
            texts.update(f"{content.TAG}{document.size}:".encode() + content.to_bytes())
            ids.update(f"{document.id!a},".encode())
        if not self.size:
            raise CannotRun("the input holds no text")
        self.texts_sha256, self.ids_sha256 = texts.hexdigest(), ids.hexdigest()

    def __iter__(self) -> Iterator[Document]:
        return islice(self._documents(), self._limit)

    def _documents(self) -> Iterator[Document]:
        index = 0
        for file, stamp in self._stamps.items():
            for row, reader, place, default_id in _rows(file, self._reader, self._keep):
                _check_unchanged(file, stamp)
                is_row = place != str(file.path)
                kept = {name: value_at(row, name) if is_row else None for name in self._keep}
                for name, content, size in _read(row, reader, place, default_id):
                    yield Document(index, name, content, size, place, kept)
                    index += 1
            _check_unchanged(file, stamp)


def _rows(
    file: File, reader: RowReader, keep: Sequence[str]
) -> Iterator[tuple[Row, RowReader, str, str]]:
    """Each row with its reader, its place, and the id that it has by default."""

    def columns(names: list[str]) -> list[str]:
        kept = [name for name in names if any(is_within(it, name) for it in keep)]
        wanted = list(dict.fromkeys(reader.columns(names) + kept))
        if twice := [name for name in wanted if names.count(name) > 1]:
            raise ValueError(f"two columns are named {twice[0]!r}")
        return wanted

    if file.suffix in (*files.PARQUET, *files.ARROW):
        rows = tables.rows(file, columns)
    elif _is_json(file, reader.field):
        rows = json_rows.rows(file, reader)
    elif file.suffix in files.SEPARATED or reader.field:
        rows = csv_rows.rows(file, reader, columns)
    else:
        yield {"text": text.read(file.path)}, RowReader(None), str(file.path), file.name
        return
    for unit, number, row in rows:
        yield row, reader, f"{file.path}, {unit} {number}", f"{file.name}:{number}"


def _is_json(file: File, field: str | None) -> bool:
    """Where the name does not tell, the first characters do. A text file may quote JSON."""
    if file.suffix in (*files.JSON, *files.SEPARATED):
        return file.suffix in files.JSON
    hints = field or any(suffix.lower() in files.JSON for suffix in file.path.suffixes)
    if file.suffix in files.TEXT and not hints:
        return False
    return bool(_STARTS_AS_JSON.match(text.head(file.path)))


def _read(
    row: Row, reader: RowReader, place: str, default_id: str
) -> Iterator[tuple[str | int, Content, int]]:
    """The id, content and size of each of a row's documents."""
    try:
        contents = reader.documents(row)
        sizes = [len(content.to_bytes()) for content in contents]
        name = _id(default_id if row.get("id") is None else row["id"])
    except UnicodeEncodeError as error:
        raise CannotRun(f"{place}: half of a surrogate pair is not Unicode text") from error
    except ValueError as error:
        raise CannotRun(f"{place}: {error}") from error
    except RecursionError as error:
        raise CannotRun(f"{place}: it is nested too deeply") from error
    if max(sizes) > text.LONGEST:
        raise CannotRun(f"{place} {text.TOO_LONG}")
    for number, (content, size) in enumerate(zip(contents, sizes, strict=True), 1):
        yield f"{name}#{number}" if len(contents) > 1 else name, content, size


def _id(given: Any) -> str | int:
    if type(given) is int and abs(given) < 2**63:
        return given
    if len(str(given).encode()) > _LONGEST_ID:
        raise ValueError(f"its id is longer than {_LONGEST_ID} bytes")
    return str(given)


def _stamp(file: File) -> tuple[int, int]:
    status = file.path.stat()
    return status.st_size, status.st_mtime_ns


def _check_unchanged(file: File, stamp: tuple[int, int]) -> None:
    """Otherwise one text's scores would be saved under another's hash."""
    if _stamp(file) != stamp:
        raise CannotRun(f"{file.path} changed during the run")
