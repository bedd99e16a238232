"""Under async scheduling, a cache reset that meets a token in flight stops the engine.

vllm-gaudi's scheduler reads a flag that vLLM has dropped, and bypasses the counter of tokens to
discard that replaced it. vLLM 0.28 has neither, and needs nothing of this.
"""

from typing import Any

from ..hooks import Original, after_init, around


def patch(module: Any) -> None:
    @after_init(module.Scheduler)
    def start(scheduler: Any) -> None:
        # On the instance, so that it comes before the method of vllm-gaudi's subclass.
        around(scheduler, "_update_request_with_output")(_discard)


def _discard(update: Original, request: Any, *args: Any, **kwargs: Any) -> Any:
    if getattr(request, "async_tokens_to_discard", 0) > 0:
        request.async_tokens_to_discard -= 1
        return [], False
    vars(request).setdefault("discard_latest_async_tokens", False)
    return update(request, *args, **kwargs)
