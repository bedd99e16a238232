"""Text files as people save them, and the built-in text."""

import gzip
import io
import json
import random
import zlib
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

from .errors import CannotRun, needs_extra

LONGEST = 32 * 2**20  # bytes of a text, or characters of a line: some 8 million tokens of English
TOO_LONG = f"is longer than {LONGEST // 2**20} MiB; split it into several documents"
LONGEST_ARRAY = 128 * 2**20  # bytes of a JSON array, which is held in memory whole
_GZIP, _ZSTANDARD = b"\x1f\x8b", b"\x28\xb5\x2f\xfd"


def built_in(copies: int = 1) -> str:
    """Later copies are shuffled, since a model predicts a repeat too well to show a fault."""
    parts = [read(Path(__file__).with_name("sample.txt"))]
    words = parts[0].split()
    parts += [" ".join(random.Random(seed).sample(words, len(words))) for seed in range(1, copies)]
    return "\n".join(parts)


def read(path: Path) -> str:
    """Drops a byte-order mark, and makes every line end a line feed. Nothing else changes."""
    with _opened(path) as file:
        data: bytes = file.read(LONGEST + 1)
    if len(data) > LONGEST:
        raise CannotRun(f"{path} {TOO_LONG}")
    encoding = json.detect_encoding(data)
    try:
        text = data.decode(encoding)
    except UnicodeDecodeError as error:
        raise CannotRun(
            f"{path} is not {error.encoding} text (at byte {error.start}); save it as UTF-8"
        ) from error
    # A name with a byte order was inferred from NUL bytes, which is certain only for JSON.
    if "\0" in text or encoding.endswith(("-le", "-be")):
        raise CannotRun(f"{path} holds NUL characters, so it is not plain text; save it as UTF-8")
    return text.removeprefix("\ufeff").replace("\r\n", "\n").replace("\r", "\n")


def lines(path: Path) -> Iterator[tuple[int, str]]:
    """Each line of a JSON Lines file with its number, read as it is needed."""
    with _opened(path) as file:
        encoding, number = json.detect_encoding(file.peek(4)), 1
        # The decoder reads ahead, so a bad byte is let through and then found in its own line.
        decoded = io.TextIOWrapper(file, encoding, errors="surrogateescape")
        try:
            while line := decoded.readline(LONGEST + 1):
                if len(line) > LONGEST:
                    raise CannotRun(f"{path}, line {number} {TOO_LONG}")
                line.encode()
                yield number, line.removeprefix("\ufeff")  # joined files have several marks
                number += 1
        except UnicodeError as error:
            name = encoding.removesuffix("-sig")
            place = f"line {number}{'' if name == 'utf-8' else ' or later'}"
            raise CannotRun(f"{path}, {place}: not {name} text; save it as UTF-8") from error


def array(path: Path) -> bytes:
    """A file that is one JSON array. `json.loads` finds its encoding."""
    with _opened(path) as file:
        data: bytes = file.read(LONGEST_ARRAY + 1)
    if len(data) > LONGEST_ARRAY:
        size = f"{LONGEST_ARRAY // 2**20} MiB"
        raise CannotRun(f"{path} is a JSON array of more than {size}; convert it to JSON Lines")
    return data


def head(path: Path) -> str:
    """The file's first characters. Bad bytes are left for the real reading to report."""
    with _opened(path) as file:
        data: bytes = file.read(4096)
    return data.decode(json.detect_encoding(data), errors="replace")


@contextmanager
def _opened(path: Path) -> Iterator[Any]:
    """The file's bytes, decompressed."""
    try:
        with path.open("rb") as file:
            if file.peek(4).startswith(_GZIP):
                yield gzip.GzipFile(fileobj=file)
            elif file.peek(4).startswith(_ZSTANDARD) or path.suffix.lower() == ".zst":
                with needs_extra("score"):
                    import pyarrow
                yield io.BufferedReader(pyarrow.CompressedInputStream(file, "zstd"))
            else:
                yield file
    except (OSError, EOFError, zlib.error) as error:
        reason = getattr(error, "strerror", None) or error
        raise CannotRun(f"cannot read {path}: {reason}") from error
