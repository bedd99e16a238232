"""Every environment variable of the plugin."""

import difflib
import functools
import os
from collections.abc import Mapping
from dataclasses import dataclass

from .log import logger

ROW_STEP = 128  # a tile has a multiple of this many rows

PREFIX = "VLLM_HPU_PROMPT_LOGPROBS_"
ROWS = f"{PREFIX}ROWS"
MAX_HOST_MB = f"{PREFIX}MAX_HOST_MB"
SCORER = f"{PREFIX}SCORER"
MAX_ENTRIES = f"{PREFIX}MAX_ENTRIES"
CACHE_MB = f"{PREFIX}CACHE_MB"
WORKAROUNDS_OFF = f"{PREFIX}WORKAROUNDS_OFF"
MAX_PENDING_MB = f"{PREFIX}MAX_PENDING_MB"
ACCEPT_FAULTS = f"{PREFIX}ACCEPT_FAULTS"
# In the order of `Settings`.
NAMES = (
    ROWS,
    MAX_HOST_MB,
    SCORER,
    MAX_ENTRIES,
    CACHE_MB,
    MAX_PENDING_MB,
    WORKAROUNDS_OFF,
    ACCEPT_FAULTS,
)


class SettingsError(ValueError):
    pass


@dataclass(frozen=True)
class Settings:
    rows: int = 512
    max_host_mb: int = 16384
    scorer: str = "auto"
    max_entries: int = 2**25
    cache_mb: int = 1024
    max_pending_mb: int = 4096
    workarounds_off: str = ""  # names with commas between them
    accept_faults: str = ""  # likewise


def lists(names: str, name: str) -> bool:
    return not {name, "all"}.isdisjoint(names.split(","))


@functools.cache
def load() -> Settings:
    return parse(os.environ)


def max_object_entries() -> int:
    """The limit where vLLM makes a Python object of each entry, at 100 times the memory."""
    return _integer(os.environ, MAX_ENTRIES, 2**22)


def misspelt(environ: Mapping[str, str]) -> list[str]:
    """A warning for each variable that has our prefix and is no setting."""
    warnings, known = [], [name.removeprefix(PREFIX) for name in NAMES]
    for name in sorted(environ):
        if name.upper().startswith(PREFIX.rstrip("_")) and name not in NAMES:
            nearest = difflib.get_close_matches(name.upper()[len(PREFIX) :], known, 1)
            hint = f"the nearest is {PREFIX}{nearest[0]}" if nearest else "unset it"
            warnings.append(f"{name} is no setting, so it does nothing; {hint}")
    return warnings


def parse(environ: Mapping[str, str]) -> Settings:
    asked = _integer(environ, ROWS, Settings.rows)
    rows = max(ROW_STEP, asked // ROW_STEP * ROW_STEP)
    if rows != asked:
        logger.warning("%s=%d is not a multiple of %d; using %d.", ROWS, asked, ROW_STEP, rows)
    scorer = environ.get(SCORER, "").strip().lower() or Settings.scorer
    if scorer not in ("auto", "plain", "stock"):
        raise SettingsError(f"{SCORER} must be auto, plain or stock, not {environ[SCORER]!r}.")
    return Settings(
        rows,
        _integer(environ, MAX_HOST_MB, Settings.max_host_mb),
        scorer,
        _integer(environ, MAX_ENTRIES, Settings.max_entries),
        _integer(environ, CACHE_MB, Settings.cache_mb, least=0),
        _integer(environ, MAX_PENDING_MB, Settings.max_pending_mb),
        "".join(environ.get(WORKAROUNDS_OFF, "").lower().split()),
        "".join(environ.get(ACCEPT_FAULTS, "").lower().split()),
    )


def _integer(environ: Mapping[str, str], name: str, default: int, least: int = 1) -> int:
    text = environ.get(name, "").strip() or str(default)
    if not (text.isascii() and text.isdigit() and int(text) >= least):
        kind = "a positive integer" if least else "0 or a positive integer"
        raise SettingsError(f"{name} must be {kind}, not {environ[name]!r}.")
    return int(text)
