"""Every environment variable of the plugin."""

import functools
import os
from collections.abc import Mapping
from dataclasses import dataclass

from .log import logger
from .shapes import ROW_STEP

ROWS = "VLLM_HPU_PROMPT_LOGPROBS_ROWS"
MAX_HOST_MB = "VLLM_HPU_PROMPT_LOGPROBS_MAX_HOST_MB"
SCORER = "VLLM_HPU_PROMPT_LOGPROBS_SCORER"
NAMES = (ROWS, MAX_HOST_MB, SCORER)


class SettingsError(ValueError):
    pass


@dataclass(frozen=True)
class Settings:
    rows: int = 512
    max_host_mb: int = 16384
    scorer: str = "auto"


@functools.cache
def load() -> Settings:
    return parse(os.environ)


def parse(environ: Mapping[str, str]) -> Settings:
    asked = _positive_integer(environ, ROWS, Settings.rows)
    rows = max(ROW_STEP, asked // ROW_STEP * ROW_STEP)
    if rows != asked:
        logger.warning("%s=%d is not a multiple of %d; using %d.", ROWS, asked, ROW_STEP, rows)
    scorer = environ.get(SCORER, "").strip().lower() or Settings.scorer
    if scorer not in ("auto", "plain", "stock"):
        raise SettingsError(f"{SCORER} must be auto, plain or stock, not {environ[SCORER]!r}.")
    return Settings(rows, _positive_integer(environ, MAX_HOST_MB, Settings.max_host_mb), scorer)


def _positive_integer(environ: Mapping[str, str], name: str, default: int) -> int:
    text = environ.get(name, "").strip() or str(default)
    if not (text.isascii() and text.isdigit() and int(text) > 0):
        raise SettingsError(f"{name} must be a positive integer, not {environ[name]!r}.")
    return int(text)
