"""Reads the rows of a Parquet or Arrow file."""

from collections.abc import Iterator
from pathlib import Path
from typing import Any

import pyarrow as pa
import pyarrow.parquet as pq

from ..errors import CannotRun
from . import files
from .files import File
from .rows import Columns, Row

_BATCH = 64


def rows(file: File, columns: Columns) -> Iterator[tuple[str, int, Row]]:
    path, is_parquet = file.path, file.suffix in files.PARQUET
    try:
        batches = (_parquet_batches if is_parquet else _arrow_batches)(path, columns)
        found = (row for batch in batches for row in batch.to_pylist())
        for number, row in enumerate(found, 1):
            yield "row", number, {name: _without_nulls(value) for name, value in row.items()}
    except (OSError, UnicodeError, pa.ArrowException) as error:
        kind = "Parquet" if is_parquet else "Arrow"
        advice = "" if path.suffix.lower() == file.suffix else " If it is compressed, unpack it."
        raise CannotRun(f"cannot read {path} as {kind}: {error}{advice}") from error
    except ValueError as error:  # its columns do not fit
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
