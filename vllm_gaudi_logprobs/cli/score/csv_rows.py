"""Reads the rows of a CSV or TSV file, with any of the separators that spreadsheets write."""

import csv
import json
import re
from collections.abc import Iterator
from contextlib import suppress
from itertools import chain
from typing import Any, TextIO

from .. import text
from ..errors import CannotRun
from . import files, token_rows
from .files import File
from .rows import Columns, Row, RowReader

_SEPARATORS = ",\t;|"
_USUAL_NAMES = ("id", "text", "prompt", "completion", "messages")
_NO_SEPARATOR = "\ud800"  # no text holds half of a surrogate pair
_MESSAGES = re.compile(r"""\[\s*\{\s*["'](role|content|from|value)["']\s*:""")
_INTEGER = re.compile(r"0|-?[1-9][0-9]{0,17}")


def rows(file: File, reader: RowReader, columns: Columns) -> Iterator[tuple[str, int, Row]]:
    csv.field_size_limit(max(csv.field_size_limit(), text.LONGEST))
    with text.characters(file.path, newline="") as stream:
        lines = _Lines(stream, file)
        try:
            yield from _rows(file, lines, reader, columns)
        except csv.Error as error:
            raise CannotRun(
                f"{file.path}, line {lines.start}: its quotes do not match ({error}); put the "
                'cell in quotes, and write each quote inside it as ""'
            ) from error
        except UnicodeError:
            raise
        except ValueError as error:
            raise CannotRun(f"{file.path}, line {lines.start}: {error}") from error


def _rows(
    file: File, lines: "_Lines", reader: RowReader, columns: Columns
) -> Iterator[tuple[str, int, Row]]:
    # Excel reads "sep=;" as a hint, and saves an empty row as its separators.
    header = next((it for it in lines if not re.fullmatch(r'("?sep=."?|[\s,;|]*)\s*', it)), None)
    if header is None:
        return
    lines.start = lines.number
    # In a table of one column, a comma is a part of the text.
    separator = max(_NO_SEPARATOR + _SEPARATORS, key=lambda it: _merit(header, it, reader))
    is_found = _merit(header, separator, reader)[0]
    if not is_found and file.suffix not in files.SEPARATED:
        raise CannotRun(
            f"{file.path} is plain text, with no field {reader.field!r}; leave out --field, or "
            "name only the files that have rows"
        )
    is_spaced = header.count(separator) == header.count(f"{separator} ") > 0  # as people type
    records = csv.reader(
        chain([header], lines), delimiter=separator, skipinitialspace=is_spaced, strict=True
    )
    names = _names(header_cells := next(records), reader)
    try:
        scored = reader.columns(names)
    except ValueError as error:
        raise ValueError(f"{error}, or remove any title above the columns' names") from error
    # --keep may name a column as its header does.
    spellings = enumerate(zip(header_cells, names, strict=False))
    places = {name.strip(): place for place, both in spellings for name in both}
    wanted = columns(names + [name for name in places if name not in names])
    lines.begin_record()
    for cells in records:
        # Joined files repeat their header. In a table of one column, that may be a text.
        is_row = any(map(str.strip, cells)) and cells != header_cells
        if is_row or len(cells) == len(names) == 1:
            if len(cells) < len(names) or any(map(str.strip, cells[len(names) :])):
                raise ValueError(
                    f"it has {len(cells)} cells, but there are {len(names)} columns; a cell with "
                    f"{separator!r} or a line break must be in quotes"
                )
            row = {name: cells[places[name]] for name in wanted}
            yield "line", lines.start, row | {name: _value(name, row[name]) for name in scored}
        lines.begin_record()


def _names(cells: list[str], reader: RowReader) -> list[str]:
    """People write Text or ID above a column. Spreadsheets add empty columns at the end."""
    usual = {name.lower(): name for name in (*_USUAL_NAMES, reader.field) if name}
    names = [cell.strip() for cell in cells]
    while names and not names[-1]:
        names.pop()
    return [
        name if usual.get(name.lower(), name) in names else usual[name.lower()] for name in names
    ]


def _merit(header: str, separator: str, reader: RowReader) -> tuple[bool, int]:
    """Whether this separator gives the column to score, and how many columns it gives."""
    names = _names(next(csv.reader([header], delimiter=separator, skipinitialspace=True)), reader)
    return reader.finds(dict.fromkeys(names)), len(names)


def _value(name: str, cell: str) -> Any:
    """A cell is text, unless it holds an id, messages, or a list with an item for each token."""
    if name == "id":
        return int(cell) if _INTEGER.fullmatch(cell) else cell or None
    is_about_tokens = name.endswith("_ids") or token_rows.ABOUT_TOKENS.search(name)
    if (name != "text" and _MESSAGES.match(cell)) or (is_about_tokens and _is_numbers(cell)):
        with suppress(ValueError, RecursionError):
            return json.loads(cell)
        raise ValueError(
            f"{name!r} holds a list that is not JSON; save it as JSON Lines or Parquet"
        )
    return cell


def _is_numbers(cell: str) -> bool:
    return bool(re.fullmatch(r"\[([-\d.,\s]|true|false)+\]", cell, re.I))


class _Lines:
    """A file's lines. It bounds the size of a record, which may have many."""

    def __init__(self, stream: TextIO, file: File) -> None:
        self._stream, self._path, self._size = stream, file.path, 0
        self.number, self.start = 0, 1  # the last line read, and the record's first

    def begin_record(self) -> None:
        self.start, self._size = self.number + 1, 0

    def __iter__(self) -> Iterator[str]:
        while line := self._stream.readline(text.LONGEST + 1):
            self.number, self._size = self.number + 1, self._size + len(line)
            if self._size > text.LONGEST:
                raise CannotRun(f"{self._path}, line {self.start} {text.TOO_LONG}")
            text.check_bytes(line, self._path, self.number)
            if "\0" in line:
                raise CannotRun(f"{self._path}, line {self.number} {text.HAS_NUL}")
            yield line.removeprefix("\ufeff") if self.number == self.start else line
