"""Finds a corpus's files."""

import os
import re
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path

from ..errors import CannotRun, note

# Public corpora often name their JSON Lines .json.gz.
JSON_LINES = (".jsonl", ".jsonlines", ".ndjson", ".json")
TABLES = (".parquet", ".arrow")
_IN_FOLDERS = (".txt", *TABLES, *JSON_LINES)
_OTHER_FORMATS = (".csv", ".tsv", ".xlsx", ".pdf", ".zip", ".bz2", ".xz", ".tar", ".tgz")
_DATASETS_METADATA = {"dataset_dict.json", "dataset_info.json", "dataset_infos.json"}


@dataclass(frozen=True)
class File:
    path: Path
    name: str  # for documents with no id; the same from any working directory


def find(inputs: Sequence[Path], ignored: Sequence[Path]) -> list[File]:
    """`ignored` are folders of scores, which may lie inside a folder of documents."""
    found: list[File] = []
    for path in inputs:
        if path.is_dir():
            found += _in_folder(path, {folder.resolve() for folder in ignored})
        elif suffix(path) in _OTHER_FORMATS:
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
    # For each folder yet to be walked, the real folders that lead to it. A link to one is a loop.
    above = {str(folder): set(folder.resolve().parents)}
    for parent, folders, names in os.walk(folder, onerror=refuse, followlinks=True):
        passed = above.pop(parent) | {Path(parent).resolve()}
        visible = (name for name in folders if not name.startswith("."))
        folders[:] = [n for n in visible if Path(parent, n).resolve() not in ignored | passed]
        above |= {os.path.join(parent, name): passed for name in folders}
        paths += [Path(parent, name) for name in _without_metadata(names)]
    taken = sorted(path for path in paths if suffix(path) in _IN_FOLDERS)
    if not taken:
        raise CannotRun(f"{folder} has no {', '.join(_IN_FOLDERS)} file; name the files to score")
    if others := set(paths).difference(taken):
        note(f"left out {len(others)} file(s) of other kinds, such as {min(others)}")
    return [File(path, path.relative_to(folder).as_posix()) for path in taken]


def _without_metadata(names: list[str]) -> list[str]:
    if {"state.json", "dataset_info.json"} <= set(names):
        # `save_to_disk` wrote this folder. Its cache-*.arrow files repeat the rows.
        return [name for name in names if re.fullmatch(r"data.*\.arrow", name)]
    return [name for name in names if not name.startswith(".") and name not in _DATASETS_METADATA]


def suffix(path: Path) -> str:
    """The one that names the format, before any for compression or for a shard's number."""
    return Path(re.sub(r"(\.(gz|zstd?|\d+))+$", "", path.name.lower())).suffix
