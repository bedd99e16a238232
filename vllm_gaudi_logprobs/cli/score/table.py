"""--table: a file with a row for each document, written in batches."""

import json
import os
from argparse import Namespace
from collections.abc import Callable, Iterator, Sequence
from contextlib import AbstractContextManager, ExitStack, contextmanager
from datetime import date, time
from decimal import Decimal
from functools import partial
from pathlib import Path
from typing import Any, BinaryIO

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq

from ..errors import CannotRun
from . import stored
from .corpus import Corpus, Document
from .outcomes import Outcome, ScoredDocument
from .report import finite
from .totals import perplexity_of

Row = dict[str, Any]

_BATCH_CHARACTERS = 2_000_000  # of its rows, written out: about 10,000 rows without kept fields
_ROW_OVERHEAD = 50  # so that tiny rows do not gather by the million
_COLUMNS = {
    "index": pa.int64(),
    "id": pa.string(),
    "status": pa.string(),
    "tokens": pa.int64(),
    "log_likelihood": pa.float64(),
    "perplexity": pa.float64(),
    "kl": pa.float64(),
}
_UNFIT = (pa.ArrowException, OverflowError, TypeError, ValueError)  # values that a format lacks


def check_path(options: Namespace) -> None:
    path: Path = options.table
    if path.suffix.lower() not in (".parquet", ".jsonl"):
        raise CannotRun(f"--table needs a name that ends in .parquet or .jsonl, not {path.name}")
    for given in options.inputs:
        if path.resolve().is_relative_to(given.resolve()):
            raise CannotRun(f"--table would replace or join the corpus {given}; put it elsewhere")
    if path.is_dir() or not os.access(path.resolve().parent, os.W_OK):
        raise CannotRun(f"cannot write {path}")


class Table:
    """Making one checks every kept value, so that none stops the run after hours of scoring."""

    def __init__(self, path: Path, corpus: Corpus, keep: Sequence[str], has_kl: bool) -> None:
        self._path, self._is_parquet = path, path.suffix.lower() == ".parquet"
        self._integer_ids = corpus.has_integer_ids
        types = {name: kind for name, kind in _COLUMNS.items() if has_kl or name != "kl"}
        types |= {"id": pa.int64()} if self._integer_ids else {}
        self._kept_as = _column_names(keep)
        for field, kind in self._kept_types(corpus).items():
            types[self._kept_as[field]] = kind
        self._schema = pa.schema(types.items())

    @contextmanager
    def opened(self) -> Iterator[Callable[[Document, Outcome | None], None]]:
        """Gives a function that adds a row. The file appears only if the block ends well."""
        # Unlike a folder, the table is not locked, so two runs must not share a draft.
        with stored.replacing(self._path.resolve(), f".{os.getpid()}") as file, ExitStack() as end:
            if self._is_parquet:
                writer = end.enter_context(self._parquet_writer(file))
                batch = _Batch(lambda rows: writer.write(pa.Table.from_pylist(rows, self._schema)))
            else:
                batch = _Batch(partial(self._write_lines, file))
            yield lambda document, outcome: batch.add(self._row(document, outcome))
            batch.flush()

    def _parquet_writer(self, file: BinaryIO) -> AbstractContextManager[Any]:
        try:
            writer: AbstractContextManager[Any] = pq.ParquetWriter(file, self._schema)
        except pa.ArrowNotImplementedError as error:  # such as an object that is always empty
            raise CannotRun(f"--keep: {error}; give --table a .jsonl file") from error
        return writer

    def _write_lines(self, file: BinaryIO, rows: list[Row]) -> None:
        for row in rows:
            file.write(_line({name: row.get(name) for name in self._schema.names}))

    def _row(self, document: Document, outcome: Outcome | None) -> Row:
        """A column that it lacks is null."""
        row = {self._kept_as[field]: value for field, value in document.kept.items()}
        row["index"] = document.index
        row["id"] = document.id if self._integer_ids else str(document.id)
        if not isinstance(outcome, ScoredDocument):
            return row | {"status": "failed" if outcome else "skipped", "tokens": 0}
        scores = outcome.scores
        tokens, total = len(scores.logprobs), float(scores.logprobs.sum(dtype=np.float64))
        row |= {"status": "scored", "tokens": tokens, "log_likelihood": total}
        row["perplexity"] = perplexity_of(total / tokens)
        row["kl"] = None if scores.kl is None else float(scores.kl.mean(dtype=np.float64))
        return row

    def _kept_types(self, corpus: Corpus) -> dict[str, Any]:
        """For each kept field, a type that holds its value in every row."""
        types, absent, widened = dict.fromkeys(self._kept_as, pa.null()), set(self._kept_as), set()

        def widen(field: str, values: list[Any]) -> None:
            if any(value is not None for value in values):
                absent.discard(field)
            if not self._is_parquet:
                _line(values)
                return
            both = [pa.schema([(field, kind)]) for kind in (types[field], pa.array(values).type)]
            types[field] = pa.unify_schemas(both, promote_options="permissive").field(0).type
            if pa.null() != both[0].field(0).type != both[1].field(0).type:
                widened.add(field)

        self._visit(corpus, list(types), widen)
        if absent:
            raise CannotRun(f"--keep {min(absent)}: no row has a value in that field")
        # A float cannot hold every integer, so rows of a narrower type are tried in the final one.
        self._visit(corpus, list(widened), lambda field, values: pa.array(values, types[field]))
        return types

    def _visit(
        self, corpus: Corpus, fields: list[str], visit: Callable[[str, list[Any]], object]
    ) -> None:
        """Reads the corpus once more, and passes on each field's values in batches."""

        def each_field(rows: list[Row]) -> None:
            for field in fields:
                try:
                    visit(field, [row[field] for row in rows])
                except _UNFIT as error:
                    other = ".jsonl" if self._is_parquet else ".parquet"
                    raise CannotRun(
                        f"--keep {field}: its values do not fit one column of {self._path.name} "
                        f"({error}); give --table a {other} file"
                    ) from error

        batch = _Batch(each_field)
        for document in corpus if fields else ():
            batch.add(document.kept)
        batch.flush()


class _Batch:
    """Gathers rows until they are large together, and then passes them on."""

    def __init__(self, use: Callable[[list[Row]], None]) -> None:
        self._use, self._characters = use, 0
        self._rows: list[Row] = []

    def add(self, row: Row) -> None:
        self._rows.append(row)
        self._characters += len(repr(row)) + _ROW_OVERHEAD
        if self._characters >= _BATCH_CHARACTERS:
            self.flush()

    def flush(self) -> None:
        if self._rows:
            self._use(self._rows)
        self._rows, self._characters = [], 0


def _column_names(keep: Sequence[str]) -> dict[str, str]:
    """Some corpora have a `perplexity` or `tokens` of their own. Such a field gets a prefix."""
    names: dict[str, str] = {}
    for field in dict.fromkeys(keep):
        name = field
        while name in _COLUMNS or name in names.values():
            name = f"row_{name}"
        names[field] = name
    return names


def _line(value: Any) -> bytes:
    text = json.dumps(finite(value), ensure_ascii=False, default=_as_text)
    return text.encode(errors="backslashreplace") + b"\n"  # half a surrogate pair stays an escape


def _as_text(value: object) -> str:
    if isinstance(value, date | time):
        return value.isoformat()
    if isinstance(value, Decimal):
        return str(value)
    raise TypeError(f"JSON has no {type(value).__name__}")
