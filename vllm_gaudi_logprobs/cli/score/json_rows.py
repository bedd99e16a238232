"""Reads the rows of a JSON file in any layout, with one row in memory at a time."""

import json
import re
from collections.abc import Iterator
from typing import Any, TextIO

from .. import text
from ..errors import CannotRun
from .files import File
from .rows import Row, RowReader

_BLANK = re.compile(r"[\s\ufeff]*")  # joined files have several byte-order marks
_LIST_OF_OBJECTS = re.compile(r"\[\s*\{")
_CHUNK = 2**16  # characters
_LONGEST_KEYS = 2**20  # characters, in all the keys of the outer object
_LONGEST_CUT = 16  # a number, a word or an escape that is cut off fails this near the cut
_DECODER = json.JSONDecoder()

Numbered = Iterator[tuple[str, int, Row]]  # the unit that is counted, the count, and the row


def rows(file: File, reader: RowReader) -> Numbered:
    key = _key_of_the_rows(file, reader)
    with text.characters(file.path) as stream:
        scanner = _Scanner(stream, file)
        if key is not None:
            for name in scanner.keys():  # noqa: SIM118
                if name != key:
                    scanner.skip()
                    continue
                for unit, number, row in _items(scanner):
                    yield unit, number, {key: row} | row  # so that `--field data.text` finds it
        elif scanner.peek() == "[":
            yield from _items(scanner)
            if scanner.peek():
                raise CannotRun(f"{scanner.place}: more follows a list; make each row an object")
        else:
            number = 0
            while scanner.peek():
                place, number = scanner.place, max(scanner.line, number + 1)
                yield "line", number, _row(scanner.value(), place)


def _items(scanner: "_Scanner") -> Numbered:
    for number, item in enumerate(scanner.items(), 1):
        yield "item", number, _row(item, f"{scanner.path}, item {number}")


def _row(value: Any, place: str) -> Row:
    if not isinstance(value, dict | str):
        raise CannotRun(f"{place}: not a JSON object or string")
    return value if isinstance(value, dict) else {"text": value}


def _key_of_the_rows(file: File, reader: RowReader) -> str | None:
    """If the file is one object around a list of rows, the key of that list."""
    is_row, lists = False, {}  # for each list of objects, whether its first has a field to score
    with text.characters(file.path) as stream:
        scanner, size = _Scanner(stream, file), 0
        if scanner.peek() != "{":
            return None
        for key in scanner.keys():  # noqa: SIM118
            if (size := size + len(key) + 1) > _LONGEST_KEYS:
                raise CannotRun(f"{file.path} has one object of very many keys; list its rows")
            if not reader.finds({key: None}) and scanner.is_at(_LIST_OF_OBJECTS):
                first = scanner.skip()
                lists[key] = reader.finds({key: first} | first)
            else:
                is_row |= reader.finds({key: scanner.value()})
        if scanner.peek():
            return None
    found = [key for key, has_rows in lists.items() if has_rows]
    if is_row:
        if found and not reader.field and file.suffix == ".json":
            raise CannotRun(
                f"{file.path} may be one row, or hold its rows in {found[0]!r}; choose with "
                f"--field, such as text or {found[0]}.text"
            )
        return None
    if len(found) > 1:
        raise CannotRun(
            f"{file.path} has rows in {', '.join(map(repr, found))}; choose one list with "
            f"--field, such as {found[0]}.{reader.field or 'text'}"
        )
    # The rows of an only list are read even so, for the message that names their fields.
    return next(iter(found or (lists if len(lists) == 1 else ())), None)


class _Scanner:
    """Steps through the outer list or object, and has `json` decode each value inside.

    A streaming parser such as ijson would not bound a value's size, and refuses Python's NaN.
    """

    def __init__(self, stream: TextIO, file: File) -> None:
        self.path, self.line = file.path, 1
        self._stream, self._buffer, self._at = stream, "", 0
        self._dropped = 0  # characters of the buffer's first line that lie before the buffer

    @property
    def place(self) -> str:
        return f"{self.path}, line {self.line}"

    def peek(self) -> str:
        """The next character that is not blank, or "" at the end."""
        while True:
            self._advance(_BLANK.match(self._buffer, self._at).end())  # type: ignore[union-attr]
            if self._at < len(self._buffer) or not self._read():
                return self._buffer[self._at : self._at + 1]

    def is_at(self, pattern: re.Pattern[str]) -> bool:
        if self.peek() and len(self._buffer) - self._at < _CHUNK // 2:
            self._read()
        return bool(pattern.match(self._buffer, self._at))

    def keys(self) -> Iterator[str]:
        """Of the object that comes next. The caller takes each key's value."""
        for _ in self._entries("{}"):
            self._expect('"')
            key = self.value()
            self._advance(self._expect(":") + 1)
            yield key

    def items(self) -> Iterator[Any]:
        return (self.value() for _ in self._entries("[]"))

    def skip(self) -> Any:
        """Passes a value, or a list of objects of any length, whose first item it returns."""
        if not self.is_at(_LIST_OF_OBJECTS):
            return self.value()
        first = next(items := self.items())
        for _ in items:
            pass
        return first

    def value(self) -> Any:
        self.peek()
        while True:
            try:
                value, end = _DECODER.raw_decode(self._buffer, self._at)
                if end + _LONGEST_CUT > len(self._buffer) and self._read():
                    continue  # a number may go on
                break
            except json.JSONDecodeError as error:
                is_open = error.msg.startswith("Unterminated string")
                if not ((is_open or error.pos + _LONGEST_CUT > len(self._buffer)) and self._read()):
                    raise self._not_json(error.msg, error.pos) from error
            except UnicodeError:
                raise
            except ValueError as error:
                raise CannotRun(f"{self.place}: a number has too many digits") from error
            except RecursionError as error:
                raise CannotRun(f"{self.place}: it is nested too deeply") from error
        if end - self._at > text.LONGEST:
            raise CannotRun(f"{self.place} {text.TOO_LONG}")
        text.check_bytes(self._buffer[self._at : end], self.path, self.line)
        self._advance(end)
        return value

    def _entries(self, brackets: str) -> Iterator[None]:
        self._advance(self._expect(brackets[0]) + 1)
        is_first = True
        while self.peek() != brackets[1]:
            if not is_first:
                self._advance(self._expect(",") + 1)
            is_first = False
            yield
        self._advance(self._at + 1)

    def _expect(self, character: str) -> int:
        if self.peek() != character:
            raise self._not_json(f"Expecting {character!r}", self._at)
        return self._at

    def _not_json(self, problem: str, position: int) -> CannotRun:
        line = self.line + self._buffer.count("\n", self._at, position)
        newline = self._buffer.rfind("\n", 0, position)
        column = position - newline + (self._dropped if newline < 0 else 0)
        where = f"line {line}, " * (line != self.line) + f"column {column}"
        return CannotRun(f"{self.place}: not JSON ({problem}: {where})")

    def _advance(self, position: int) -> None:
        self.line += self._buffer.count("\n", self._at, position)
        self._at = position

    def _read(self) -> bool:
        """Doubles what is in hand, so that a long value is decoded only a few times."""
        held = len(self._buffer) - self._at
        if (room := text.LONGEST + _CHUNK - held) <= 0:
            raise CannotRun(f"{self.place} {text.TOO_LONG}")
        if more := self._stream.read(min(max(held, _CHUNK), room)):
            newline = self._buffer.rfind("\n", 0, self._at)
            self._dropped = self._at - newline - 1 + (self._dropped if newline < 0 else 0)
            self._buffer, self._at = self._buffer[self._at :] + more, 0
        return bool(more)
