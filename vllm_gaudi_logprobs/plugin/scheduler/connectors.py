"""Declines a KV connector's hit on a scored prompt, since it would leave rows uncomputed."""

from typing import Any

from ..hooks import Original, after_init, around
from ..seams import Request, Scheduler
from .jobs import job_of


def patch(module: Any) -> None:
    @after_init(module.Scheduler)
    def start(scheduler: Scheduler) -> None:
        if scheduler.connector is None:
            return

        @around(scheduler.connector, "get_num_new_matched_tokens")
        def match(match: Original, request: Request, computed: int, *args: Any, **kw: Any) -> Any:
            # Connectors keep state from being asked. Being asked and then given no tokens to load
            # is what they also meet inside vLLM's `MultiConnector`.
            matched, is_async = match(request, computed, *args, **kw)
            job = job_of(scheduler, request)
            if job and matched and computed + matched > job.ask.start and not _is_remote(request):
                return 0, False
            return matched, is_async


def _is_remote(request: Request) -> bool:
    """The runner takes a request that another server prefilled for a decode, even if declined."""
    params = request.kv_transfer_params  # a client can make it anything
    return isinstance(params, dict) and any(
        map(params.get, ("do_remote_prefill", "remote_block_ids"))
    )
