"""The stored format: one Parquet file of a folder, with a row for each document."""

import json
import os
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import asdict, dataclass
from pathlib import Path
from typing import Any, BinaryIO

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq

from ..errors import CannotRun
from .outcomes import Array, FailedDocument, ScoredDocument, Scores

VERSION = 4
ROW_RULES = 3  # the version that last changed which of a row's tokens count
_KEY = b"vllm_gaudi_logprobs"
_FAILED_KEY = b"vllm_gaudi_logprobs_failed"  # a key of its own, so that any version can have it
# The version that added each of these to the footer. Version 2 also added the `positions` column.
_ADDED_IN = {"turns": 2, "bos": 2, "later_bos": 3, "known_faults": 3, "row_rules": 3}
_ADDED_IN |= dict.fromkeys(("limit", "date", "versions", "plugin_active", "server_started"), 4)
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
    tokenizer: list[int] | None  # a fixed text's ids, since a server does not name its tokenizer
    texts_sha256: str
    ids_sha256: str
    window: int
    stride: int
    top: int
    against: dict[str, Any] | None  # the origin of the scores that `kl` is measured from
    turns: str | None  # --turns, if the corpus has a conversation
    bos: int | None  # the token that starts every document, with --bos
    later_bos: int | None  # the token that takes the first place of each later window
    known_faults: list[dict[str, str]] | None  # that the server announced; None if that is unknown
    row_rules: int  # the version whose rules read the rows; a comparison takes its reference's
    limit: int | None  # --limit; the two hashes cover only those documents
    date: str | None  # when the run began
    versions: dict[str, str | None] | None  # of vLLM and of the plugin
    plugin_active: bool | None
    server_started: float | None  # in seconds since 1970, if /metrics tells
    chat_prompt: list[int] | None = None  # a fixed question's ids, with the generation prompt
    format_version: int = VERSION

    def as_stored(self) -> dict[str, Any]:
        """A resumed folder keeps its version, so that all its parts have one form."""
        # Only a corpus with conversations has a `chat_prompt`.
        fields = (it for it in asdict(self).items() if it != ("chat_prompt", None))
        return {name: it for name, it in fields if _ADDED_IN.get(name, 1) <= self.format_version}


@dataclass(frozen=True)
class Footer:
    origin: Origin
    is_last: bool
    failed: Sequence[FailedDocument]  # those between the previous part's rows and this one's end


def write(path: Path, rows: Sequence[ScoredDocument], footer: Footer, integer_ids: bool) -> None:
    """The file appears whole or not at all."""
    ids = [row.id if integer_ids else str(row.id) for row in rows]
    columns = {
        "index": pa.array([row.index for row in rows], pa.int64()),
        "id": pa.array(ids, pa.int64() if integer_ids else pa.string()),
        "token_ids": _to_column([row.token_ids for row in rows], pa.list_(pa.int32())),
    }
    if footer.origin.format_version > 1:
        columns["positions"] = _to_column([row.positions for row in rows], pa.list_(pa.int32()))
    for name, kind in (_COLUMNS | (_COMPARED_COLUMNS if footer.origin.against else {})).items():
        columns[name] = _to_column([getattr(row.scores, name) for row in rows], kind)
    metadata = {_KEY: json.dumps(footer.origin.as_stored() | {"is_last": footer.is_last})}
    if footer.failed:
        metadata[_FAILED_KEY] = json.dumps([asdict(document) for document in footer.failed])
    table = pa.table(columns, metadata=metadata)
    with replacing(path) as file:
        # Scores rarely repeat, and a long row's dictionary would take many times its memory.
        pq.write_table(
            table, file, compression="zstd", use_dictionary=False, write_page_checksum=True
        )


@contextmanager
def replacing(path: Path, tag: str = "") -> Iterator[BinaryIO]:
    """A draft, with `tag` in its name, that takes the file's place only if the block ends well."""
    draft = path.with_name(f".{path.name}{tag}.tmp")  # readers pass over hidden files
    try:
        with draft.open("wb") as file:
            yield file
            file.flush()
            os.fsync(file.fileno())
        draft.rename(path)
    except OSError as error:
        if error.filename not in (None, str(draft)):  # the block failed to read another file
            raise
        raise CannotRun(f"cannot write {path}: {error.strerror or error}") from error
    finally:
        draft.unlink(missing_ok=True)


def read_footer(path: Path) -> Footer:
    with _reading(path):
        metadata = pq.read_schema(path).metadata or {}
    if _KEY not in metadata:
        raise CannotRun(f"{path} was not written by `score`")
    facts = json.loads(metadata[_KEY])
    if (version := facts["format_version"]) not in range(1, VERSION + 1):
        raise CannotRun(f"{path} has format version {version}; upgrade vllm-gaudi-logprobs")
    is_last = facts.pop("is_last")
    failed = [FailedDocument(**entry) for entry in json.loads(metadata.get(_FAILED_KEY, "[]"))]
    earlier = dict.fromkeys(_ADDED_IN) | {"later_bos": facts.get("bos"), "row_rules": 2}
    return Footer(Origin(**earlier | facts), is_last, failed)


def read_rows(path: Path) -> Iterator[ScoredDocument]:
    options = {"page_checksum_verification": True, "pre_buffer": False}
    with _reading(path), pq.ParquetFile(path, **options) as file:
        # Decoding takes several times a column's size, so only one is decoded at a time.
        stored = file.schema_arrow.names
        table = pa.table({name: file.read([name], use_threads=False)[name] for name in stored})
    names = [name for name in _COLUMNS | _COMPARED_COLUMNS if name in table.column_names]
    for row in range(len(table)):
        arrays: dict[str, Any] = {name: _to_array(table[name][row].values) for name in names}
        token_ids = table["token_ids"][row].values.to_numpy()
        if "positions" in table.column_names:
            positions = table["positions"][row].values.to_numpy()
        else:
            positions = np.arange(1, len(token_ids), dtype=np.int32)
        index, name = table["index"][row].as_py(), table["id"][row].as_py()
        yield ScoredDocument(index, name, token_ids, positions, Scores(**arrays))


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
    joined = np.concatenate(arrays) if len(arrays) > 1 else arrays[0]  # a huge one is not copied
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
