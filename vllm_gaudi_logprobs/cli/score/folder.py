"""A folder of saved scores: numbered parts, which together hold the documents in order."""

import fcntl
import hashlib
import os
import time
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path

from ..errors import CannotRun
from . import stored
from .corpus import Corpus
from .outcomes import FailedDocument, Outcome, ScoredDocument
from .stored import Footer, Origin

_PART_NUMBERS = 2_000_000  # held in memory until they are written: 8 MB
_PART_SECONDS = 60  # a killed run loses this much work at most, and the documents under way
_ROW_OVERHEAD = 400  # what a row's Python objects weigh, in numbers
_NAMES = {"texts_sha256": "corpus", "ids_sha256": "set of document ids"}
_NAMES |= {"tokenizer": "tokenizer", "against": "--against", "bos": "--bos"}
_NAMES |= {"later_bos": "--bos or --no-bos", "known_faults": "set of known faults"}


class Folder:
    def __init__(self, path: Path) -> None:
        self.path = path
        self.origin: Origin | None = None
        self.is_finished = False
        self.failed: list[FailedDocument] = []
        self.count = len(list(path.glob(f"part-{'[0-9]' * 6}.parquet")))
        for part in map(self.part, range(self.count)):
            if not part.exists():
                raise CannotRun(f"{part} is missing; put it back, or remove the later parts")
            footer = stored.read_footer(part)
            if self.is_finished or footer.origin != (self.origin or footer.origin):
                raise CannotRun(f"{part} is from another run than the parts before it")
            self.origin, self.is_finished = footer.origin, footer.is_last
            self.failed += footer.failed

    def part(self, number: int) -> Path:
        return self.path / f"part-{number:06}.parquet"

    def rows(self) -> Iterator[ScoredDocument]:
        index = -1
        for part in map(self.part, range(self.count)):
            for row in stored.read_rows(part):
                if row.index <= index:
                    raise CannotRun(f"{part} repeats a document of the parts before it")
                index = row.index
                yield row

    def identity(self) -> dict[str, object]:
        """Two sets of weights behind one URL and name have the same origin, but other scores."""
        assert self.origin
        digest = hashlib.sha256()
        with self.part(0).open("rb") as file:
            while block := file.read(1 << 20):
                digest.update(block)
        facts = self.origin.as_stored() | {"first_part_sha256": digest.hexdigest()}
        del facts["format_version"]
        return facts

    def require(self, **wanted: object) -> None:
        """Refuses a folder whose origin differs in one of these fields."""
        for name, value in wanted.items():
            if self.origin and (saved := getattr(self.origin, name)) != value:
                detail = f"another {_NAMES[name]}" if name in _NAMES else f"{name} {saved!r}"
                ours = "" if name in _NAMES else f", not {value!r}"
                raise CannotRun(f"{self.path} holds scores made with {detail}{ours}")


class Writer:
    """Gathers rows into parts. However the run ends, it saves the rows that it holds."""

    def __init__(self, folder: Folder, origin: Origin, corpus: Corpus) -> None:
        self._folder, self._origin, self._corpus = folder, origin, corpus
        self._rows: list[ScoredDocument] = []
        self._failed: list[FailedDocument] = []
        self._numbers, self._since = 0, time.monotonic()

    def __enter__(self) -> "Writer":
        return self

    def __exit__(self, kind: object, error: BaseException | None, traceback: object) -> None:
        folder = self._folder
        if error is None and folder.count and not self._rows:
            # The input ended exactly at a part's end. Write that part again, marked as the last.
            folder.count -= 1
            self._rows = list(stored.read_rows(folder.part(folder.count)))
            self._failed[:0] = stored.read_footer(folder.part(folder.count)).failed
        self._flush(is_last=error is None)
        if isinstance(error, CannotRun) and folder.count:
            kept = f"{folder.path} keeps what is finished, and the same command resumes"
            error.args = (f"{error}; {kept}",)

    def add(self, row: Outcome) -> None:
        if isinstance(row, FailedDocument):
            self._failed.append(row)
            return
        numbers = len(row.token_ids) + len(row.positions) * (3 + 2 * self._origin.top)
        if numbers >= _PART_NUMBERS:  # alone in its part, a huge document need not be copied
            self._flush(is_last=False)
        self._rows.append(row)
        self._numbers += numbers + _ROW_OVERHEAD
        is_due = self._numbers >= _PART_NUMBERS or time.monotonic() > self._since + _PART_SECONDS
        if is_due and row.index + 1 < self._corpus.documents:  # the last part is written on exit
            self._flush(is_last=False)

    def _flush(self, is_last: bool) -> None:
        origin, rows, self._rows = self._origin, self._rows, []
        if rows:
            # A resumed run goes on after the last row, so it tries later failures again.
            failed = [entry for entry in self._failed if is_last or entry.index < rows[-1].index]
            del self._failed[: len(failed)]
            path, footer = self._folder.part(self._folder.count), Footer(origin, is_last, failed)
            stored.write(path, rows, footer, self._corpus.has_integer_ids)
            self._folder.count += 1
        self._numbers, self._since = 0, time.monotonic()


@contextmanager
def locked(path: Path) -> Iterator[Folder]:
    """The folder to write to, locked against a second run."""
    try:
        path.mkdir(parents=True, exist_ok=True)
        descriptor = os.open(path, os.O_RDONLY)
    except OSError as error:
        raise CannotRun(f"cannot use {path} as a folder: {error.strerror}") from error
    try:
        with suppress(OSError):  # some network file systems cannot lock a folder
            try:
                fcntl.flock(descriptor, fcntl.LOCK_EX | fcntl.LOCK_NB)
            except BlockingIOError as error:
                raise CannotRun(f"another run is writing to {path}") from error
        folder = Folder(path)
        if not folder.count and any(not name.startswith(".") for name in os.listdir(path)):
            raise CannotRun(f"{path} holds other files; give a new or empty folder")
        if not folder.is_finished and not os.access(path, os.W_OK):
            raise CannotRun(f"cannot write to {path}")
        yield folder
    finally:
        os.close(descriptor)
