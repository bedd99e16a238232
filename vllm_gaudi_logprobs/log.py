"""The plugin's logger, and a way to report what may recur on every request."""

import logging
import time

logger = logging.getLogger("vllm.gaudi_logprobs")  # a child of vLLM's, to share its handlers

_QUIET_SECONDS = 60
_kinds: dict[str, tuple[float, int]] = {}  # kind -> (quiet until, messages held back)


def report(kind: str, message: str, *, traceback: bool = False) -> None:
    """Log an error, at most once a minute for each kind."""
    now = time.monotonic()
    quiet_until, held_back = _kinds.get(kind, (now, 0))
    if now < quiet_until:
        _kinds[kind] = (quiet_until, held_back + 1)
        return
    _kinds[kind] = (now + _QUIET_SECONDS, 0)
    more = f" ({held_back} more like this were not logged.)" if held_back else ""
    logger.error("vllm-gaudi-logprobs: %s%s", message, more, exc_info=traceback)
