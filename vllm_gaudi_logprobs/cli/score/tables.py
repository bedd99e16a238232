"""Reads the rows of a JSON, JSON Lines, Parquet or Arrow file."""

import json
import re
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any

import pyarrow as pa
import pyarrow.parquet as pq

from .. import text
from ..errors import CannotRun
from . import files
from .rows import Row

Columns = Callable[[list[str]], list[str]]  # from those that a table has, to those to read

_STARTS_AS_JSON = re.compile(r'\s*(\[\s*)?\{\s*"')
_BATCH = 64


def is_json(path: Path, field: str | None) -> bool:
    """Where the name does not tell, the first characters do. Only a .txt may be JSON as text."""
    if files.suffix(path) in files.JSON_LINES:
        return True
    hints = field or any(suffix.lower() in files.JSON_LINES for suffix in path.suffixes)
    if files.suffix(path) == ".txt" and not hints:
        return False
    return bool(_STARTS_AS_JSON.match(text.head(path)))


def is_array(path: Path) -> bool:
    return text.head(path).lstrip().startswith("[")


def array_rows(path: Path) -> Iterator[tuple[int, Row]]:
    for number, row in enumerate(_loaded(text.array(path), str(path), "one JSON array"), 1):
        if not isinstance(row, dict):
            raise CannotRun(f"{path}, item {number}: not a JSON object")
        yield number, row


def line_rows(path: Path) -> Iterator[tuple[int, Row]]:
    for number, line in text.lines(path):
        if line.strip():
            place, wanted = f"{path}, line {number}", "one JSON object on a line"
            if not isinstance(row := _loaded(line.rstrip("\n"), place, wanted), dict):
                raise CannotRun(f"{place}: not {wanted}")
            yield number, row


def _loaded(data: str | bytes, place: str, wanted: str) -> Any:
    try:
        return json.loads(data)
    except json.JSONDecodeError as error:
        where = f"line {error.lineno}, " * isinstance(data, bytes) + f"column {error.colno}"
        raise CannotRun(f"{place}: not {wanted} ({error.msg}: {where})") from error
    except UnicodeDecodeError as error:
        problem = f"not {error.encoding} text (at byte {error.start}); save it as UTF-8"
        raise CannotRun(f"{place}: {problem}") from error
    except ValueError as error:
        raise CannotRun(f"{place}: a number has too many digits") from error
    except RecursionError as error:
        raise CannotRun(f"{place}: it is nested too deeply") from error


def table_rows(path: Path, columns: Columns) -> Iterator[tuple[int, Row]]:
    is_parquet = files.suffix(path) == ".parquet"
    try:
        batches = (_parquet_batches if is_parquet else _arrow_batches)(path, columns)
        rows = (row for batch in batches for row in batch.to_pylist())
        for number, row in enumerate(rows, 1):
            yield number, {name: _without_nulls(value) for name, value in row.items()}
    except (OSError, UnicodeError, pa.ArrowException) as error:
        kind = "Parquet" if is_parquet else "Arrow"
        raise CannotRun(f"cannot read {path} as {kind}: {error}") from error
    except ValueError as error:  # it has no column to score
        raise CannotRun(f"{path}: {error}") from error


def _parquet_batches(path: Path, choose: Columns) -> Iterator[Any]:
    # With a buffer, a column is read page by page and not a whole row group at a time.
    with pq.ParquetFile(path, buffer_size=1 << 20, pre_buffer=False) as file:
        columns = choose(file.schema_arrow.names)
        yield from file.iter_batches(_BATCH, columns=columns, use_threads=False)


def _arrow_batches(path: Path, choose: Columns) -> Iterator[Any]:
    with path.open("rb") as file:
        if file.peek(6).startswith(b"ARROW1"):  # `datasets` writes the other form, a stream
            reader = pa.ipc.open_file(file)
            batches = map(reader.get_batch, range(reader.num_record_batches))
        else:
            reader = batches = pa.ipc.open_stream(file)
        columns = choose(reader.schema.names)
        for batch in batches:
            for start in range(0, len(batch), _BATCH):
                yield batch.select(columns).slice(start, _BATCH)


def _without_nulls(value: Any) -> Any:
    """Arrow gives every object of a column the keys of all of them, with null for the rest."""
    if isinstance(value, dict):
        return {name: _without_nulls(item) for name, item in value.items() if item is not None}
    if isinstance(value, list) and value and isinstance(value[0], dict | list):
        return [_without_nulls(item) for item in value]
    return value
