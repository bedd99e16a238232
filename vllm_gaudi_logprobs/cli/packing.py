"""Opens a file that may be compressed, or be the one file of an archive."""

import io
import os
import re
import tarfile
import zipfile
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from importlib.util import find_spec
from itertools import islice
from pathlib import Path, PurePosixPath
from typing import Any

from .errors import CannotRun, needs_extra

SUFFIXES = "gz|gzip|bz2|xz|zstd?|lz4|zip|tar|tgz"  # as a regular expression
_ARCHIVE = re.compile(rf"\.(zip|tgz|tar(\.({SUFFIXES}))?)$", re.I)


@contextmanager
def opened(path: Path) -> Iterator[Any]:
    """The file's bytes, unpacked as they are read."""
    with _reading(path), ExitStack() as stack:
        if not _ARCHIVE.search(path.name):
            yield _decompressed(path, stack)
        elif member := next(_members(path, stack), None):
            yield member[1]
        else:
            raise CannotRun(f"{path} holds no file")


def inner_name(path: Path) -> str:
    """The name of an archive's one file. For any other file, it is empty."""
    if not _ARCHIVE.search(path.name):
        return ""
    with _reading(path), ExitStack() as stack:
        names = [name for name, _ in islice(_members(path, stack), 2)]
    if len(names) != 1:
        held = f"several files, such as {' and '.join(names)}" if names else "no file"
        raise CannotRun(f"{path} holds {held}; unpack it")
    return names[0]


def _decompressed(path: Path, stack: ExitStack) -> Any:
    # Opened by its descriptor, the file has no name, so xopen goes by its content. A browser may
    # have decompressed a download and kept the name.
    file = stack.enter_context(open(os.open(path, os.O_RDONLY), "rb"))  # noqa: SIM115
    if not (find_spec("xopen") or re.search(rf"\.({SUFFIXES})$", path.name, re.I)):
        return file  # `verify` reads its text on a plain install too
    with needs_extra("score"):
        from xopen import xopen

        if path.suffix.lower() == ".lz4":
            import pyarrow

            return io.BufferedReader(pyarrow.CompressedInputStream(file, "lz4"))
    is_zstandard = path.suffix.lower() in (".zst", ".zstd")  # its first frame may be of any kind
    return stack.enter_context(xopen(file, "rb", threads=0, format="zst" if is_zstandard else None))


def _members(path: Path, stack: ExitStack) -> Iterator[tuple[str, Any]]:
    """The name and the bytes of each file, but for the hidden ones that macOS adds."""

    def is_visible(name: str) -> bool:
        return not PurePosixPath(name).name.startswith(".")

    if path.suffix.lower() == ".zip":
        archive = stack.enter_context(zipfile.ZipFile(path))
        for entry in archive.infolist():
            if not entry.is_dir() and is_visible(entry.filename):
                yield entry.filename, stack.enter_context(archive.open(entry))
    else:
        tar = stack.enter_context(tarfile.TarFile(fileobj=(file := _decompressed(path, stack))))
        for member in tar:
            if member.isfile() and is_visible(member.name):
                yield member.name, tar.extractfile(member)
        while file.read(2**20):  # the compression's checksum lies beyond the archive's padding
            pass


@contextmanager
def _reading(path: Path) -> Iterator[None]:
    try:
        yield
    except CannotRun:
        raise
    except Exception as error:  # each decompressor has errors of its own
        reason = getattr(error, "strerror", None) or error
        raise CannotRun(f"cannot read {path}: {reason}") from error
