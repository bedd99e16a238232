"""Classes that vLLM loads by name into every server of the benchmark, stock included."""

import ctypes
import gc
import re
import time
from pathlib import Path
from typing import Any

from starlette.responses import JSONResponse
from starlette.types import ASGIApp, Receive, Scope, Send


class TokenMeter:
    """A worker extension. It counts the tokens that are scheduled, and those in the forwards."""

    model_runner: Any

    def install_token_meter(self) -> None:
        runner = self.model_runner
        execute, forward = runner.execute_model, runner._execute_model_generic
        self._token_counts = counts = {"tokens": 0, "padded_tokens": 0}

        def counted_execute(scheduler_output: Any, *args: Any, **kwargs: Any) -> Any:
            counts["tokens"] += scheduler_output.total_num_scheduled_tokens
            return execute(scheduler_output, *args, **kwargs)

        def counted_forward(token_ids: Any, *args: Any, **kwargs: Any) -> Any:
            counts["padded_tokens"] += token_ids.numel()
            return forward(token_ids, *args, **kwargs)

        runner.execute_model, runner._execute_model_generic = counted_execute, counted_forward

    def read_token_meter(self) -> dict[str, int]:
        return dict(self._token_counts)


class ProcessMeter:
    """Middleware that reports the API server's CPU time and peak memory. Seen from outside, CPU
    time moves in ticks of 10 ms, which is too coarse for one request."""

    def __init__(self, app: ASGIApp) -> None:
        self.app = app

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        path = scope.get("path")
        if path not in ("/meter/start", "/meter/read"):
            return await self.app(scope, receive, send)
        if path == "/meter/start":
            _reset_peak_memory()
        reading = {"api_cpu_seconds": time.process_time(), "api_extra_bytes": _peak_memory()}
        await JSONResponse(reading)(scope, receive, send)


def _reset_peak_memory() -> None:
    """Free heap goes back to the system first, or a request could fill it and seem to need none."""
    gc.collect()
    ctypes.CDLL(None).malloc_trim(0)
    Path("/proc/self/clear_refs").write_text("5")


def _peak_memory() -> int:
    (kib,) = re.findall(r"VmHWM:\s+(\d+)", Path("/proc/self/status").read_text())
    return int(kib) * 1024
