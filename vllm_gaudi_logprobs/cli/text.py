"""The text to score."""

import codecs
import random
from pathlib import Path

from .errors import CannotVerify

_MARKS = (  # UTF-32's first, since one of them starts with one of UTF-16's
    (codecs.BOM_UTF32_LE, "utf-32"),
    (codecs.BOM_UTF32_BE, "utf-32"),
    (codecs.BOM_UTF16_LE, "utf-16"),
    (codecs.BOM_UTF16_BE, "utf-16"),
)


def built_in(copies: int = 1) -> str:
    """Later copies are shuffled, since a model predicts a repeat too well to show a fault."""
    parts = [read(Path(__file__).with_name("sample.txt"))]
    words = parts[0].split()
    parts += [" ".join(random.Random(seed).sample(words, len(words))) for seed in range(1, copies)]
    return "\n".join(parts)


def read(path: Path) -> str:
    """Drops a byte-order mark, and makes every line end a line feed. Nothing else changes."""
    try:
        data = path.read_bytes()
    except OSError as error:
        raise CannotVerify(f"cannot read {path}: {error.strerror}") from error
    encoding = next((name for mark, name in _MARKS if data.startswith(mark)), None)
    if encoding is None and b"\0" in data:  # UTF-16 without a mark: spaces show the byte order
        units = [data[i : i + 2] for i in range(0, len(data), 2)]
        little, big = (sum(u[side:][:1] == b"\0" for u in units) for side in (1, 0))
        if max(little, big) > len(units) // 20:  # more than a stray NUL
            encoding = "utf-16-le" if little > big else "utf-16-be"
    try:
        text = data.decode(encoding or "utf-8")
    except UnicodeDecodeError as error:
        raise CannotVerify(
            f"{path} is not {error.encoding} text (at byte {error.start}); save it as UTF-8"
        ) from error
    if "\0" in text:
        raise CannotVerify(
            f"{path} holds NUL characters, so it is not plain text; save it as UTF-8"
        )
    text = text.removeprefix("\ufeff").replace("\r\n", "\n").replace("\r", "\n")
    if not text.strip():
        raise CannotVerify(f"{path} holds no text")
    return text
