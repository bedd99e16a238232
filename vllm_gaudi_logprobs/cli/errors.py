"""How a command says that it could not finish."""

import json
import os
import sys
from collections.abc import Iterator
from contextlib import contextmanager

from ..client.errors import CannotRun as CannotRun
from ..client.errors import Unscorable as Unscorable
from ..settings import SettingsError


def printable(text: str) -> str:
    """Documents, file names and servers' messages may hold a terminal's control sequences."""
    return "".join(c if c.isprintable() else ascii(c)[1:-1] for c in text)


def note(message: str) -> None:
    print(printable(message), file=sys.stderr, flush=True)


def describe(error: Exception) -> str:
    known = isinstance(error, CannotRun | SettingsError)
    return " ".join((str(error) if known else f"{type(error).__name__}: {error}").split())


def fail(error: Exception, as_json: bool) -> int:
    message = describe(error)
    note(f"error: {message}")
    print_if_possible(json.dumps({"ok": False, "error": message}) + "\n" if as_json else "")
    return 2


def print_if_possible(text: str) -> None:
    """The exit code must stand when standard output is a closed pipe or a full disk."""
    try:
        print(text, end="", flush=True)
    except OSError:  # Python would flush once more at exit
        os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())


@contextmanager
def needs_extra(extra: str) -> Iterator[None]:
    """Goes around the import of a package that a plain install lacks."""
    try:
        yield
    except ModuleNotFoundError as error:
        remedy = f'run `pip install ".[{extra}]"` in a clone of vllm-gaudi-logprobs'
        raise CannotRun(f"{error.name} is not installed; {remedy}") from error
