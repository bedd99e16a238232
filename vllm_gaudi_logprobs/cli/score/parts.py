"""The stored format: one Parquet file of a folder, with a row for each document."""

import json
import os
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import asdict, dataclass
from pathlib import Path
from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq

from ..errors import CannotRun
from .scores import Array, Scored, Scores

FORMAT_VERSION = 1
_KEY = b"vllm_gaudi_logprobs"
_COLUMNS = {  # the fields of `Scores`
    "logprobs": pa.list_(pa.float32()),
    "ranks": pa.list_(pa.int32()),
    "entropy": pa.list_(pa.float32()),
    "top_token_ids": pa.list_(pa.list_(pa.int32())),
    "top_logprobs": pa.list_(pa.list_(pa.float32())),
}
_COMPARED_COLUMNS = {"kl": pa.list_(pa.float32()), "top1_agrees": pa.list_(pa.bool_())}


@dataclass(frozen=True)
class Origin:
    """What made the scores. It is in each part's footer, where no reader takes it for data."""

    model: str
    checkpoint: str
    url: str | None
    route: str
    tokenizer: list[int]  # the ids of a fixed text, since a server does not name its tokenizer
    texts_sha256: str
    ids_sha256: str
    window: int
    stride: int
    top: int
    against: dict[str, Any] | None  # the origin of the scores that `kl` is measured from


@dataclass(frozen=True)
class Footer:
    origin: Origin
    is_last: bool


def write(path: Path, rows: Sequence[Scored], footer: Footer, integer_ids: bool) -> None:
    """The file appears whole or not at all."""
    ids = [row.id if integer_ids else str(row.id) for row in rows]
    columns = {
        "index": pa.array([row.index for row in rows], pa.int64()),
        "id": pa.array(ids, pa.int64() if integer_ids else pa.string()),
        "token_ids": _to_column([row.token_ids for row in rows], pa.list_(pa.int32())),
    }
    for name, kind in (_COLUMNS | (_COMPARED_COLUMNS if footer.origin.against else {})).items():
        columns[name] = _to_column([getattr(row.scores, name) for row in rows], kind)
    facts = {"format_version": FORMAT_VERSION, **asdict(footer.origin), "is_last": footer.is_last}
    table = pa.table(columns, metadata={_KEY: json.dumps(facts)})
    draft = path.with_name(f".{path.name}.tmp")  # readers pass over hidden files
    try:
        with draft.open("wb") as file:
            pq.write_table(table, file, compression="zstd", write_page_checksum=True)
            file.flush()
            os.fsync(file.fileno())
        draft.rename(path)
    except OSError as error:
        raise CannotRun(f"cannot write {path}: {error.strerror or error}") from error
    finally:
        draft.unlink(missing_ok=True)


def read_footer(path: Path) -> Footer:
    with _reading(path):
        metadata = pq.read_schema(path).metadata or {}
    if _KEY not in metadata:
        raise CannotRun(f"{path} was not written by `score`")
    facts = json.loads(metadata[_KEY])
    if (version := facts.pop("format_version")) != FORMAT_VERSION:
        raise CannotRun(f"{path} has format version {version}; upgrade vllm-gaudi-logprobs")
    is_last = facts.pop("is_last")
    return Footer(Origin(**facts), is_last)


def read_rows(path: Path) -> Iterator[Scored]:
    with _reading(path), pq.ParquetFile(path, page_checksum_verification=True) as file:
        table = file.read(use_threads=False)
    names = [name for name in _COLUMNS | _COMPARED_COLUMNS if name in table.column_names]
    for row in range(len(table)):
        arrays: dict[str, Any] = {name: _to_array(table[name][row].values) for name in names}
        token_ids = table["token_ids"][row].values.to_numpy()
        index, name = table["index"][row].as_py(), table["id"][row].as_py()
        yield Scored(index, name, token_ids, Scores(**arrays))


@contextmanager
def _reading(path: Path) -> Iterator[None]:
    try:
        yield
    except (OSError, pa.ArrowException) as error:
        remedy = "if it is damaged, remove it and the later parts, and resume the run"
        raise CannotRun(f"cannot read {path} ({error}); {remedy}") from error


def _to_column(arrays: Sequence[Any], kind: Any) -> Any:
    """Built from offsets, so that no number becomes a Python object."""
    if arrays[0] is None:
        return pa.nulls(len(arrays), kind)
    joined = np.concatenate(arrays)
    values = pa.array(joined.ravel())
    if joined.ndim == 2:
        values = pa.ListArray.from_arrays(np.arange(len(joined) + 1) * joined.shape[1], values)
    return pa.ListArray.from_arrays(np.cumsum([0, *map(len, arrays)]), values).cast(kind)


def _to_array(values: Any) -> Array | None:
    if values is None:
        return None
    if pa.types.is_list(values.type):
        return np.asarray(values.flatten()).reshape(len(values), len(values[0]))
    return np.asarray(values)
