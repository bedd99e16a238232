"""The plugin's logger, and a way to report what may recur on every request."""

import atexit
import logging
import threading

logger = logging.getLogger("vllm.gaudi_logprobs")  # a child of vLLM's, to share its handlers

_QUIET_SECONDS = 60.0
_lock = threading.Lock()
_quiet: dict[str, tuple[threading.Timer, int]] = {}  # kind -> its timer, messages held back


def report(kind: str, message: str) -> None:
    """Log an error. For a minute, more of its kind are only counted; then the count is logged."""
    with _lock:
        if kind in _quiet:
            timer, held_back = _quiet[kind]
            _quiet[kind] = (timer, held_back + 1)
            return
        timer = threading.Timer(_QUIET_SECONDS, _end_quiet, [kind])
        timer.daemon = True
        _quiet[kind] = (timer, 0)
    logger.error("vllm-gaudi-logprobs: %s", message)
    timer.start()


@atexit.register
def flush() -> None:
    """Log the counts now, and let the next message of each kind through."""
    for kind in list(_quiet):
        _end_quiet(kind)


def _end_quiet(kind: str) -> None:
    with _lock:
        timer, held_back = _quiet.pop(kind, (None, 0))
    if timer:
        timer.cancel()
    if held_back:
        logger.error(
            "vllm-gaudi-logprobs: %d more of the kind %r were not logged.", held_back, kind
        )
