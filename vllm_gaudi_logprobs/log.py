"""The plugin's logger, and a way to report what may recur on every request."""

import atexit
import logging
import time

logger = logging.getLogger("vllm.gaudi_logprobs")  # a child of vLLM's, to share its handlers

_QUIET_SECONDS = 60.0
_quiet: dict[str, tuple[float, int]] = {}  # kind -> when it was logged, messages held back since


def report(kind: str, message: str) -> None:
    """Log an error. For a minute, more of its kind are only counted. The next one has the count."""
    logged_at, held_back = _quiet.get(kind, (-_QUIET_SECONDS, 0))
    if time.monotonic() - logged_at < _QUIET_SECONDS:
        _quiet[kind] = (logged_at, held_back + 1)
        return
    _end_quiet(kind)
    _quiet[kind] = (time.monotonic(), 0)
    logger.error("vllm-gaudi-logprobs: %s", message)


@atexit.register
def flush() -> None:
    """Log the counts now, and let the next message of each kind through."""
    for kind in list(_quiet):
        _end_quiet(kind)


def _end_quiet(kind: str) -> None:
    if held_back := _quiet.pop(kind, (0, 0))[1]:
        message = "vllm-gaudi-logprobs: %d more of the kind %r were not logged."
        logger.error(message, held_back, kind)
