"""A corpus is read twice: first to check and measure it, then to score it."""

import hashlib
from collections.abc import Iterator, Sequence
from dataclasses import dataclass

from ..errors import CannotRun
from .files import File


@dataclass(frozen=True)
class Document:
    index: int  # its place in the corpus, from 0
    id: str | int
    text: str
    place: str

    @property
    def size(self) -> int:
        return len(self.text.encode())


class Corpus:
    def __init__(self, files: Sequence[File], field: str) -> None:
        self._stamps, self._field = {file: _stamp(file) for file in files}, field
        self.documents, self.size, self.has_integer_ids = 0, 0, True
        texts, ids = hashlib.sha256(), hashlib.sha256()
        for document in self:
            self.documents += 1
            self.size += document.size
            self.has_integer_ids &= isinstance(document.id, int)
            texts.update(f"{document.size}:{document.text}".encode())
            ids.update(f"{document.id!a},".encode())
        if not self.size:
            raise CannotRun("the input holds no text")
        self.texts_sha256, self.ids_sha256 = texts.hexdigest(), ids.hexdigest()

    def __iter__(self) -> Iterator[Document]:
        index = 0
        for file, stamp in self._stamps.items():
            for record in file.records(self._field):
                _check_unchanged(file, stamp)
                yield Document(index, record.id, record.text, record.place)
                index += 1
            _check_unchanged(file, stamp)


def _stamp(file: File) -> tuple[int, int]:
    status = file.path.stat()
    return status.st_size, status.st_mtime_ns


def _check_unchanged(file: File, stamp: tuple[int, int]) -> None:
    """Otherwise one text's scores would be saved under another's hash."""
    if _stamp(file) != stamp:
        raise CannotRun(f"{file.path} changed during the run")
