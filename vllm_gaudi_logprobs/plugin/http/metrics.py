"""The `gaudi_logprobs_*` metrics.

Each API server counts the requests that it serves, so no rank or engine is counted twice. With
several API servers, prometheus_client adds their counts up.
"""

import asyncio
import functools
import weakref
from collections import defaultdict
from contextlib import suppress
from typing import Any

from prometheus_client import Counter, Gauge

from ...log import report
from ...scoring.failure import Failure
from ...version import __version__
from ..core.refusal import Refusal
from ..patching.hooks import Call
from ..wire.reuse_state import ReuseState
from ..wire.status import STATUS_METHOD, EngineStatus

_Series = tuple[Gauge, tuple[str, ...]]  # with its labels after the engine

_SCORERS = ("fused", "plain")
_SCRAPE_WAIT_SECONDS = 2  # an engine answers between steps; a busy one shows its last answer


class _Metrics:
    def __init__(self) -> None:
        counter = functools.partial(Counter, namespace="gaudi_logprobs")
        gauge = functools.partial(Gauge, namespace="gaudi_logprobs", multiprocess_mode="mostrecent")
        self.active = gauge("active", "1 if the plugin serves.", ["engine", "scorer", "version"])
        self.cache_bytes = gauge("cache_bytes", "The score cache's size.", ["engine"])
        self.reuse_enabled = gauge("reuse_enabled", "1 if scores are reused.", ["engine", "reason"])
        self.known_fault = gauge(
            "known_fault", "1 if the model has this fault.", ["engine", "fault", "effect"]
        )
        self.attention_check = gauge(
            "attention_check", "1 for a start-up check's result.", ["engine", "kind", "result"]
        )
        self.quantized = gauge("quantized", "1 if the model uses this.", ["engine", "method"])
        self.pending_bytes = gauge(
            "pending_bytes", "Results admitted and not yet sent.", multiprocess_mode="livesum"
        )
        self.requests = counter("requests", "Prompts that got their scores.")
        self.rows = counter("rows", "Prompt positions that got their scores, reused ones included.")
        self.rows_reused = counter("rows_reused", "Positions that came from the score cache.")
        self.failures = counter("failures", "Prompts that could not be scored.", ["cause"])
        self.refusals = counter("refusals", "Requests that were refused.", ["cause"])
        # An alert sees an increase only if the series was there before.
        for cause in (*(failure.label for failure in Failure), "unknown"):
            self.failures.labels(cause)
        for cause in Refusal.CAUSES:
            self.refusals.labels(cause)


# Made on first use, so that only an API server has them.
metrics = functools.cache(_Metrics)


def counted(refusal: Refusal) -> Refusal:
    metrics().refusals.labels(refusal.cause).inc()
    # The message about an invalid request may quote its body, which must stay out of the log.
    why = "Its answer says why." if refusal.cause == "invalid" else str(refusal)
    report(f"refused ({refusal.cause})", f"a request is refused ({refusal.cause}). {why}")
    return refusal


class Gauges:
    """Those that only an engine knows."""

    def __init__(self, engine: Any) -> None:
        self._engine = weakref.proxy(engine)
        self._polling: asyncio.Future[Any] | None = None
        self._series: defaultdict[str, set[_Series]] = defaultdict(set)  # each engine's so far

    async def refresh(self) -> None:
        metrics()
        if self._polling is None or self._polling.done():
            with suppress(ReferenceError):
                self._polling = asyncio.gather(
                    *map(self._poll, self._engine.engine_core.core_engines)
                )
        if self._polling:
            await asyncio.wait([self._polling], timeout=_SCRAPE_WAIT_SECONDS)

    async def _poll(self, identity: bytes) -> None:
        status: EngineStatus | None = None
        engine = str(int.from_bytes(identity, "little"))
        with suppress(Exception):  # the engine is dead, or lacks the plugin
            call = self._engine.engine_core._call_utility_async
            status = await call(STATUS_METHOD, engine=identity)
        scorer = status and status["scorer"]
        for name in _SCORERS:
            metrics().active.labels(engine, name, __version__).set(name == scorer)
        metrics().cache_bytes.labels(engine).set(status["cache_bytes"] if status else 0)
        if status:
            self._describe_the_model(engine, status)

    def _describe_the_model(self, engine: str, status: EngineStatus) -> None:
        gauges = metrics()
        now: dict[_Series, bool] = {
            (gauges.reuse_enabled, (status["reuse"],)): status["reuse"] == ReuseState.ON.label,
            **{(gauges.known_fault, pair): True for pair in status["known_faults"].items()},
            **{(gauges.attention_check, pair): True for pair in status["attention_checks"].items()},
            **{(gauges.quantized, (method,)): True for method in status["quantization"]},
        }
        for gauge, labels in self._series[engine] - now.keys():  # the model was swapped
            gauge.labels(engine, *labels).set(0)
            if gauge is gauges.reuse_enabled:  # there, 0 would still name a reason
                gauge.remove(engine, *labels)
        for (gauge, labels), value in now.items():
            gauge.labels(engine, *labels).set(value)
        self._series[engine] = set(now)


_gauges: list[Gauges] = []  # those of the latest engine


def refresh_at_each_scrape(call: Call, engine: Any) -> Any:
    """Asks the engines for their gauges whenever /metrics is read."""
    result = call()
    _gauges[:] = [Gauges(engine)]
    return result


async def before_scrape() -> None:
    for gauges in _gauges:
        await gauges.refresh()
