"""Under async scheduling, a cache reset that meets a token in flight stops the engine.

vllm-gaudi's scheduler reads a flag that vLLM has dropped, and bypasses the counter of tokens to
discard that replaced it. vLLM 0.28 has neither, and needs nothing of this.
"""

from typing import Any

from ...patching import compat
from ...patching.hooks import Call
from ...patching.seams import SCHEDULER, Request, Scheduler
from .. import PULLS, Fault

FAULT = Fault(
    "reset_with_a_token_in_flight",
    "a cache reset, a pause or a sleep may stop an engine that has running requests",
    is_needed=lambda: compat.is_before(0, 28),
    releases="v0.24.0 and v0.26.0",
    upstream=f"{PULLS}1794",
)


@FAULT.around(SCHEDULER, "_update_request_with_output")
def discard(call: Call, scheduler: Scheduler, request: Request) -> Any:
    """Drops a token that was in flight at a cache reset, as vLLM's own scheduler does."""
    fields = request.__dict__
    if fields.get("async_tokens_to_discard", 0) > 0:
        fields["async_tokens_to_discard"] -= 1
        return [], False
    fields.setdefault("discard_latest_async_tokens", False)
    return call()
