"""Finds a corpus's files."""

import json
import os
import re
from collections.abc import Sequence
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path

from .. import packing
from ..errors import CannotRun, note
from . import splits

TEXT = (".txt", ".md", ".markdown")
JSON = (".jsonl", ".json", ".jsonlines", ".ndjson", ".ldjson", ".jl")  # any may have any layout
SEPARATED = (".csv", ".tsv", ".tab")
PARQUET = (".parquet", ".pq", ".parq")
ARROW = (".arrow", ".arrows", ".feather", ".ipc")
_ROWS = (*JSON, *SEPARATED, *PARQUET, *ARROW)
_OTHER_FORMATS = (".xlsx", ".xls", ".ods", ".pdf", ".docx", ".pkl", ".7z", ".rar", ".br", ".lzma")
_DATASETS_METADATA = {"dataset_info.json", "dataset_infos.json"}
_ABOUT_A_DATA_SET = re.compile(
    r"(.*[-_. ])?(read_?me|licen[cs]es?|copying|copyright|notice|citation|change(s|log)|authors"
    r"|contributing|code_of_conduct|data_?(sheet|(set_)?card))([-_. ].*)?",
    re.I,
)
_PACKING = re.compile(rf"\.({packing.SUFFIXES}|snappy)")
_LATER_SUFFIXES = re.compile(rf"({_PACKING.pattern}|\.\d+)+$")  # the digits number a shard


@dataclass(frozen=True)
class File:
    path: Path
    name: str  # for documents with no id; the same from any working directory

    @cached_property
    def suffix(self) -> str:
        """The one that names the format. In an archive, the name of the file inside comes first."""
        return _suffix(packing.inner_name(self.path)) or _suffix(self.path.name)


def find(inputs: Sequence[Path], ignored: Sequence[Path]) -> list[File]:
    """`ignored` are folders of scores, which may lie inside a folder of documents."""
    found: list[File] = []
    for path in inputs:
        if path.is_dir():
            found += _in_folder(path, {folder.resolve() for folder in ignored})
        elif _suffix(path.name) in _OTHER_FORMATS:
            raise CannotRun(f"cannot read {path}; save it as text, CSV, JSON or Parquet")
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
    # For each folder yet to be walked, the real folders that lead to it. A link to one is a loop.
    above = {str(folder): set(folder.resolve().parents)}
    for parent, folders, names in os.walk(folder, onerror=refuse, followlinks=True):
        passed = above.pop(parent) | {Path(parent).resolve()}
        if saved := _saved_to_disk(Path(parent), names):
            folders[:], names = saved
        visible = (name for name in folders if not name.startswith("."))
        folders[:] = [n for n in visible if Path(parent, n).resolve() not in ignored | passed]
        above |= {os.path.join(parent, name): passed for name in folders}
        paths += [Path(parent, name) for name in names if not name.startswith(".")]
    paths = [path for path in paths if path.name not in _DATASETS_METADATA]
    rows = sorted(path for path in paths if _suffix(path.name) in _ROWS)
    texts = [path for path in paths if _suffix(path.name) in TEXT]
    if rows:
        texts = [path for path in texts if not _ABOUT_A_DATA_SET.fullmatch(path.name)]
    if not (taken := sorted(rows + texts)):
        kinds = ".txt, .md, JSON, CSV, Parquet or Arrow"
        raise CannotRun(f"{folder} has no {kinds} file; name the files to score")
    _check_one_split(folder, rows, texts)
    _check_one_copy(rows)
    if others := set(paths).difference(taken):
        note(f"left out {len(others)} file(s) of other kinds, such as {min(others)}")
    return [File(path, path.relative_to(folder).as_posix()) for path in taken]


def _saved_to_disk(folder: Path, names: list[str]) -> tuple[list[str], list[str]] | None:
    """The folders and files that `save_to_disk` last wrote here. Stale ones may lie beside them."""
    has_rows = {"state.json", "dataset_info.json"} <= set(names)
    if not (has_rows or "dataset_dict.json" in names):
        return None
    if has_rows and "dataset_dict.json" in names:
        raise CannotRun(f"{folder} holds both a data set and a set of splits; save it anew")
    index = folder / ("state.json" if has_rows else "dataset_dict.json")
    try:
        state = json.loads(index.read_bytes())
        if has_rows:
            return [], [entry["filename"] for entry in state["_data_files"]]
        found = list(state["splits"])
    except (OSError, ValueError, LookupError, TypeError) as error:
        raise CannotRun(f"cannot read {index} as `datasets` writes it: {error!r}") from error
    if len(found) > 1:
        raise _several_splits(folder, {name: folder / name for name in found})
    return found, []


def _check_one_split(folder: Path, rows: list[Path], texts: list[Path]) -> None:
    top = folder.resolve().name or "/"

    def inside(path: Path) -> Path:
        return Path(top, path.relative_to(folder))

    found = {splits.of_rows(inside(path)): path for path in reversed(rows)}
    documents = (path for path in texts if not _ABOUT_A_DATA_SET.fullmatch(path.name))
    of_texts = {splits.of_text(inside(path)): path for path in documents}
    if "" not in of_texts:  # a manual may have folders named dev and test among its others
        found |= of_texts
    found.pop("", None)
    if len(found) > 1:
        raise _several_splits(folder, found)


def _several_splits(folder: Path, examples: dict[str, Path]) -> CannotRun:
    return CannotRun(
        f"{folder} holds the splits {', '.join(map(repr, sorted(examples)))}, which should not "
        f"share a figure; name the files or folders to score, such as {examples[min(examples)]}"
    )


def _check_one_copy(rows: list[Path]) -> None:
    """Data sets often come in two formats, and an unpacked file lies beside its archive."""
    seen: dict[Path, Path] = {}
    for path in rows:
        parts = re.split(r"(?=\.)", path.name)
        kept = (it for it in parts if not (it.lower() in _ROWS or _PACKING.fullmatch(it.lower())))
        if (other := seen.setdefault(path.with_name("".join(kept)), path)) != path:
            raise CannotRun(f"{other} and {path} may hold the same rows; name the files to score")


def _suffix(name: str) -> str:
    path = Path(_LATER_SUFFIXES.sub("", name.lower()))
    inner = Path(path.stem).suffix  # Windows adds .txt to a name such as rows.csv
    return inner if path.suffix == ".txt" and inner in SEPARATED else path.suffix
