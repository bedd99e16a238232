"""Servers with meters in them, and one measured run on such a server."""

import contextlib
import io
import sys
import time
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple, TypeVar

import requests

from tests.runner import environment
from tests.runner.server import Server

T = TypeVar("T")


class Variant(NamedTuple):
    env: dict[str, str]
    flags: Sequence[str] = ()


STOCK, NO_REUSE, PLUGIN = "stock", "plugin without reuse", "plugin"
STOCK_WITH_RECIPE, PLUGIN_WITH_RECIPE = "stock with the recipe", "plugin with the recipe"
_RECIPE_FLAGS = ("--block-size", str(environment.RECIPE_BLOCK_SIZE))
VARIANTS = {
    STOCK: Variant(environment.STOCK),
    NO_REUSE: Variant({"VLLM_HPU_PROMPT_LOGPROBS_CACHE_MB": "0"}),
    PLUGIN: Variant({}),
    STOCK_WITH_RECIPE: Variant(environment.STOCK, _RECIPE_FLAGS),
    PLUGIN_WITH_RECIPE: Variant({}, _RECIPE_FLAGS),
}
FLAGS = (
    *("--max-model-len", "1024", "--max-num-batched-tokens", "2048", "--max-num-seqs", "16"),
    "--enable-prefix-caching",
    # The stand-in has no compiler, so tracing there would only add to the start-up time.
    *(() if environment.ON_A_CARD else ("--enforce-eager",)),
)
_METERS = (
    *("--worker-extension-cls", "benchmarks.job.meters.WorkerMeter"),
    *("--middleware", "benchmarks.job.meters.ProcessMeter"),
)
_ENV = {
    "VLLM_SERVER_DEV_MODE": "1",  # adds /collective_rpc and /reset_prefix_cache
    "PT_HPU_LAZY_MODE": "0",  # in lazy mode with graphs, stock's numbers are wrong
    **(environment.WARM_UP if environment.ON_A_CARD else {}),
}


def progress(message: str) -> None:
    print(f"{time.strftime('%X')} {message}", file=sys.stderr, flush=True)


class MeteredServer(Server):
    def __init__(self, model: str, flags: Sequence[str], env: dict[str, str]) -> None:
        super().__init__(model, *FLAGS, *_METERS, *flags, env=_ENV | env)

    def __exit__(self, kind: type | None = RuntimeError, *error: object) -> None:
        """The base class prints the log, which is of use only after a failure."""
        with contextlib.redirect_stderr(sys.stderr if kind else io.StringIO()):
            super().__exit__()

    def prepare(self, with_plugin: bool) -> None:
        if ("vllm-gaudi-logprobs: active" in self.log) != with_plugin:
            raise RuntimeError(f"the plugin should be {'on' if with_plugin else 'off'}, but is not")
        self._ask_the_worker("install_token_meter")

    def measure(self, run: Callable[[], T]) -> tuple[dict[str, float], T]:
        """What `run` costs from an empty prefix cache, and what it returns."""
        self._empty_the_cache()
        self._ask_the_worker("take_token_counts")
        before = self._call("/meter/start").json()
        start = time.perf_counter()
        result = run()
        seconds = time.perf_counter() - start
        after = self._call("/meter/read").json()
        cost = {name: after[name] - before[name] for name in before} | {"seconds": seconds}
        return self._ask_the_worker("take_token_counts") | cost, result

    def measure_memory(self, run: Callable[[], object]) -> dict[str, float]:
        """The rise in peak memory. With one card, the worker's process is also the engine's."""
        self._empty_the_cache()
        before = self._ask_the_worker("start_memory_meter")["peak"]
        cost, _ = self.measure(run)
        worker = self._ask_the_worker("read_memory_meter")["peak"] - before
        return {"api_extra_bytes": cost["api_extra_bytes"], "worker_extra_bytes": worker}

    def longest_stall(self, run: Callable[[], object]) -> float:
        """The longest that the API server's event loop is held up during `run`, in seconds."""
        self._call("/meter/stalls")
        run()
        return float(self._call("/meter/stalls").json())

    def live_bytes(self) -> int:
        """The API server's memory, once it has handed its free heap back."""
        return int(self._call("/meter/start").json()["api_extra_bytes"])

    def _empty_the_cache(self) -> None:
        for _ in range(50):  # the last request's blocks may be held for one more step
            answer = self._call("/reset_prefix_cache")
            if not answer.content or answer.json()["success"]:  # older releases send no body
                return
            time.sleep(0.1)
        raise RuntimeError("the server did not empty its prefix cache")

    def _ask_the_worker(self, method: str) -> Any:
        return self._call("/collective_rpc", method=method).json()["results"][0]

    def _call(self, path: str, **body: Any) -> requests.Response:
        answer = requests.post(f"{self.url}{path}", json=body, timeout=600)
        answer.raise_for_status()
        return answer


class Pool:
    """Keeps up to `size` variants running. A card holds one, so there they take turns."""

    def __init__(
        self, model: str, flags: Sequence[str], size: int, warm: Callable[[MeteredServer], None]
    ) -> None:
        self._model, self._flags, self._size, self._warm = model, flags, size, warm
        self._running: dict[str, MeteredServer] = {}

    def __enter__(self) -> "Pool":
        return self

    def __exit__(self, *error: Any) -> None:
        for server in self._running.values():
            server.__exit__(*error)

    def get(self, variant: str) -> MeteredServer:
        if variant not in self._running:
            if len(self._running) == self._size:
                self._running.pop(next(iter(self._running))).__exit__(None)
            progress(f"{variant}: starting and warming a server")
            env, flags = VARIANTS[variant]
            server = MeteredServer(self._model, [*flags, *self._flags], env).__enter__()
            self._running[variant] = server
            server.prepare(with_plugin=variant not in (STOCK, STOCK_WITH_RECIPE))
            self._warm(server)
        return self._running[variant]
