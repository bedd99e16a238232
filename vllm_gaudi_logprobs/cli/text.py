"""Text files as people save them, and the built-in text."""

import io
import json
import random
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import TextIO

from .errors import CannotRun
from .packing import opened

LONGEST = 32 * 2**20  # bytes of a text, or characters of a row: some 8 million tokens of English
TOO_LONG = f"is longer than {LONGEST // 2**20} MiB; split it into several documents"
HAS_NUL = "holds NUL characters, so it is not plain text; save it as UTF-8"


def built_in(copies: int = 1) -> str:
    """Later copies are shuffled, since a model predicts a repeat too well to show a fault."""
    parts = [read(Path(__file__).with_name("sample.txt"))]
    words = parts[0].split()
    parts += [" ".join(random.Random(seed).sample(words, len(words))) for seed in range(1, copies)]
    return "\n".join(parts)


def read(path: Path) -> str:
    """Drops a byte-order mark, and makes every line end a line feed. Nothing else changes."""
    with opened(path) as file:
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
        raise CannotRun(f"{path} {HAS_NUL}")
    return text.removeprefix("\ufeff").replace("\r\n", "\n").replace("\r", "\n")


@contextmanager
def characters(path: Path, newline: str | None = None) -> Iterator[TextIO]:
    """The decoder reads ahead, so it lets a bad byte through, for `check_bytes` to locate."""
    with opened(path) as file:
        encoding = json.detect_encoding(file.peek(4)[:4])
        try:
            yield io.TextIOWrapper(file, encoding, "surrogateescape", newline)
        except UnicodeError as error:
            raise CannotRun(f"{path}: not {encoding} text; save it as UTF-8") from error


def check_bytes(part: str, path: Path, line: int) -> None:
    """`part` is from `characters`, and begins in that line."""
    try:
        part.encode()
    except UnicodeEncodeError as error:
        line += part.count("\n", 0, error.start)
        raise CannotRun(f"{path}, line {line}: not utf-8 text; save it as UTF-8") from error


def head(path: Path) -> str:
    """The file's first characters. Bad bytes are left for the real reading to report."""
    with opened(path) as file:
        data: bytes = file.read(4096)
    return data.decode(json.detect_encoding(data), errors="replace")
