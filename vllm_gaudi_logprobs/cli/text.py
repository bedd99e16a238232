"""Text files as people save them, and the built-in text."""

import codecs
import gzip
import io
import random
import zlib
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

from .errors import CannotRun

_MARKS = (  # UTF-32's first, since one of them starts with one of UTF-16's
    (codecs.BOM_UTF32_LE, "utf-32"),
    (codecs.BOM_UTF32_BE, "utf-32"),
    (codecs.BOM_UTF16_LE, "utf-16"),
    (codecs.BOM_UTF16_BE, "utf-16"),
)
_HEAD = 65536  # the bytes that decide the encoding


def built_in(copies: int = 1) -> str:
    """Later copies are shuffled, since a model predicts a repeat too well to show a fault."""
    parts = [read(Path(__file__).with_name("sample.txt"))]
    words = parts[0].split()
    parts += [" ".join(random.Random(seed).sample(words, len(words))) for seed in range(1, copies)]
    return "\n".join(parts)


def read(path: Path) -> str:
    """Drops a byte-order mark, and makes every line end a line feed. Nothing else changes."""
    with _opened(path) as file:
        data = file.read()
    try:
        text = data.decode(_encoding(data[:_HEAD]))
    except UnicodeDecodeError as error:
        raise CannotRun(
            f"{path} is not {error.encoding} text (at byte {error.start}); save it as UTF-8"
        ) from error
    if "\0" in text:
        raise CannotRun(f"{path} holds NUL characters, so it is not plain text; save it as UTF-8")
    return text.removeprefix("\ufeff").replace("\r\n", "\n").replace("\r", "\n")


def lines(path: Path) -> Iterator[tuple[int, str]]:
    """Each line with its number, read as it is needed."""
    with _opened(path) as file:
        encoding, number = _encoding(file.read(_HEAD)), 0
        file.seek(0)
        try:
            # The decoder reads ahead, so a bad byte is let through and then found in its own line.
            for line in io.TextIOWrapper(file, encoding, errors="surrogateescape"):
                line.encode()
                number += 1
                yield number, line.removeprefix("\ufeff")  # joined files have several marks
        except UnicodeError as error:
            place = f"line {number + 1}{'' if encoding == 'utf-8' else ' or later'}"
            raise CannotRun(f"{path}, {place}: not {encoding} text; save it as UTF-8") from error


@contextmanager
def _opened(path: Path) -> Iterator[io.BufferedReader | gzip.GzipFile]:
    try:
        with path.open("rb") as file:
            yield gzip.GzipFile(fileobj=file) if file.peek(2).startswith(b"\x1f\x8b") else file
    except (OSError, EOFError, zlib.error) as error:
        reason = getattr(error, "strerror", None) or error
        raise CannotRun(f"cannot read {path}: {reason}") from error


def _encoding(head: bytes) -> str:
    for mark, name in _MARKS:
        if head.startswith(mark):
            return name
    little, big = head[1::2].count(0), head[::2].count(0)
    if max(little, big) > len(head) // 40:  # UTF-16 without a mark: spaces show the byte order
        return "utf-16-le" if little > big else "utf-16-be"
    return "utf-8"
