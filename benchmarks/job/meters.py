"""Classes that vLLM loads by name into every server of the benchmark, stock included."""

import asyncio
import ctypes
import gc
import itertools
import operator
import re
import time
from pathlib import Path
from typing import Any

from starlette.responses import JSONResponse
from starlette.types import ASGIApp, Receive, Scope, Send


class WorkerMeter:
    """A worker extension. It counts the tokens on their way to the model, and watches memory."""

    model_runner: Any

    def install_token_meter(self) -> None:
        runner = self.model_runner
        execute, forward = runner.execute_model, runner._execute_model_generic
        self._token_counts = counts = {"tokens": 0, "padded_tokens": 0, "forwards": 0}
        self._metered_prompts: list[list[int]] = []

        def counted_execute(scheduler_output: Any, *args: Any, **kwargs: Any) -> Any:
            counts["tokens"] += scheduler_output.total_num_scheduled_tokens
            self._metered_prompts += [
                r.prompt_token_ids for r in scheduler_output.scheduled_new_reqs
            ]
            return execute(scheduler_output, *args, **kwargs)

        def counted_forward(token_ids: Any, *args: Any, **kwargs: Any) -> Any:
            counts["padded_tokens"] += token_ids.numel()
            counts["forwards"] += 1
            return forward(token_ids, *args, **kwargs)

        runner.execute_model, runner._execute_model_generic = counted_execute, counted_forward

    def take_token_counts(self) -> dict[str, int]:
        """Since the last call."""
        counts = {"distinct_tokens": _distinct_tokens(self._metered_prompts), **self._token_counts}
        self._metered_prompts.clear()
        self._token_counts.update(dict.fromkeys(self._token_counts, 0))
        return counts

    def start_memory_meter(self) -> dict[str, int]:
        _reset_peak_memory()
        return self.read_memory_meter()

    def read_memory_meter(self) -> dict[str, int]:
        return {"peak": _peak_memory()}  # /collective_rpc would turn a bare number into text


def _distinct_tokens(prompts: list[list[int]]) -> int:
    """What perfect reuse would compute: a prefix that several prompts share counts once."""
    neighbours = itertools.pairwise(sorted(prompts))
    return sum(map(len, prompts)) - sum(itertools.starmap(_shared_length, neighbours))


def _shared_length(first: list[int], second: list[int]) -> int:
    return sum(itertools.takewhile(bool, map(operator.eq, first, second)))


class ProcessMeter:
    """Middleware that reports the API server's CPU time and peak memory. Seen from outside, CPU
    time moves in ticks of 10 ms, which is too coarse for one request."""

    def __init__(self, app: ASGIApp) -> None:
        self.app = app
        self._watching: asyncio.Task[None] | None = None
        self._longest_stall = 0.0

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        path = scope.get("path")
        if path == "/meter/stalls":  # one call starts the watch, and the next one ends it
            return await JSONResponse(self._switch_the_watch())(scope, receive, send)
        if path not in ("/meter/start", "/meter/read"):
            return await self.app(scope, receive, send)
        if path == "/meter/start":
            _reset_peak_memory()
        reading = {"api_cpu_seconds": time.process_time(), "api_extra_bytes": _peak_memory()}
        await JSONResponse(reading)(scope, receive, send)

    def _switch_the_watch(self) -> float:
        if self._watching and self._watching.cancel():
            self._watching = None
        else:
            self._longest_stall, self._watching = 0.0, asyncio.create_task(self._watch())
        return self._longest_stall

    async def _watch(self) -> None:
        """This task is kept waiting for as long as a stream's next token would be."""
        while True:
            start = time.perf_counter()
            await asyncio.sleep(0.005)
            self._longest_stall = max(self._longest_stall, time.perf_counter() - start)


def _reset_peak_memory() -> None:
    """Free heap goes back to the system first, or a request could fill it and seem to need none."""
    gc.collect()
    ctypes.CDLL(None).malloc_trim(0)
    Path("/proc/self/clear_refs").write_text("5")


def _peak_memory() -> int:
    (kib,) = re.findall(r"VmHWM:\s+(\d+)", Path("/proc/self/status").read_text())
    return int(kib) * 1024
