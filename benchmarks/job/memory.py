"""What the array route's bounds hold a server to: a large result, a bad body and idle clients."""

import argparse
import collections
import http.client
import json
import re
import resource
import socket
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from functools import partial
from typing import Any

import requests

from tests.runner import environment
from vllm_gaudi_logprobs import settings
from vllm_gaudi_logprobs.scoring.params import ScoringParams

from ..spread import Spread, ratio, spreads
from . import texts
from .servers import MeteredServer, progress

LARGE, BAD, IDLE = "a large result", "a bad body", "idle clients"
_PATH, _JSON = "/v1/prompt_logprobs", {"Content-Type": "application/json"}
_MIB = 2**20
_FLAGS = (
    *("--max-logprobs", "-1"),
    # A large result is usually a long prompt's, so a step holds only a part of it.
    *("--max-num-batched-tokens", "128"),
)


def run(options: argparse.Namespace, tokenizer: Any) -> dict[str, Any]:
    _, most_files = resource.getrlimit(resource.RLIMIT_NOFILE)
    resource.setrlimit(resource.RLIMIT_NOFILE, (most_files, most_files))  # a socket for each client
    env = environment.ARRAYS | {settings.MAX_PENDING_MB: str(options.budget_mb)}
    costs = collections.defaultdict(list)
    progress("memory: starting a server")
    with MeteredServer(options.model, [*_FLAGS, *options.server_flags], env) as server:
        server.prepare(with_plugin=True)
        _download(server, _body(texts.token_ids(tokenizer, 129, "warm-up"), 1)[0])
        for turn in range(options.array_repeats):
            prompt = texts.token_ids(tokenizer, 1001, f"turn {turn}")
            large, large_bytes = _body(prompt, options.result_mb)
            ids = [[1] * 2500] * 999 + [[1] * 2499 + [-2]]  # only the very last is wrong
            bad = json.dumps({"prompt": prompt, "prompt_logprob_token_ids": ids}, separators=",:")
            budget = options.budget_mb * _MIB
            cases = {
                LARGE: (partial(_download, server, large), large_bytes),
                BAD: (partial(_download, server, bad, status=400), len(bad)),
                # One block's worth, so that all clients but the first reuse its scores.
                IDLE: (
                    partial(_idle, server, options.clients, *_body(prompt[:129], 8), budget),
                    budget,
                ),
            }
            for name, (case, size) in cases.items():
                cost = server.measure_memory(case)
                progress(f"{name}: {cost['api_extra_bytes'] / _MIB:.0f} MiB in the API server")
                costs[name].append(cost | {"size_bytes": size})
    return {name: spreads(found) for name, found in costs.items()}


def ratios(report: dict[str, Any]) -> dict[str, Spread]:
    def over_size(case: str, process: str = "api") -> Spread:
        return ratio(report[case][f"{process}_extra_bytes"], report[case]["size_bytes"])

    return {
        "memory_over_budget": over_size(IDLE),
        "memory_over_result": over_size(LARGE),
        "worker_memory_over_result": over_size(LARGE, "worker"),
        "memory_over_bad_body": over_size(BAD),
    }


def _body(prompt: list[int], megabytes: int) -> tuple[str, int]:
    """A request for a result of about this size, and the exact size."""
    k = megabytes * _MIB // (8 * (len(prompt) - 1)) - 2
    return json.dumps({"prompt": prompt, "prompt_logprobs": k}), ScoringParams(k).nbytes(
        len(prompt)
    )


def _download(server: MeteredServer, body: str, status: int = 200) -> None:
    with requests.post(server.url + _PATH, body, headers=_JSON, stream=True, timeout=900) as answer:
        if answer.status_code != status:
            raise RuntimeError(f"{answer.url} answered {answer.status_code}: {answer.text[:500]}")
        collections.deque(answer.iter_content(_MIB), maxlen=0)


def _idle(server: MeteredServer, clients: int, body: str, result_bytes: int, budget: int) -> None:
    """Every client sends a request and reads nothing. All leave once the budget is full."""
    admitted = min(clients, max(1, budget // result_bytes))
    scored = _metric(server, "requests_total") + admitted
    with unread(server, _PATH, body, clients):
        _wait_until(lambda: _metric(server, "requests_total") >= scored)
        # This is refused at the last check before the queue, so the others have passed theirs.
        _download(server, json.dumps({"prompt": [1], "prompt_logprob_start": 1}), status=400)
        if _metric(server, "pending_bytes") != admitted * result_bytes:
            raise RuntimeError("the bytes pending are not those of a full budget")


@contextmanager
def unread(
    server: MeteredServer, path: str, body: str, clients: int
) -> Iterator[list[http.client.HTTPConnection]]:
    """Clients that have sent this request. Once they have left, nothing may be pending."""
    connections = [
        http.client.HTTPConnection("127.0.0.1", server.port, timeout=900) for _ in range(clients)
    ]
    try:
        for client in connections:
            client.connect()
            # Otherwise the kernel's buffers would take much of an answer off the server.
            client.sock.setsockopt(socket.SOL_SOCKET, socket.SO_RCVBUF, 4096)
            client.request("POST", path, body, _JSON)
        yield connections
    finally:
        for client in connections:
            client.close()
    _wait_until(lambda: _metric(server, "pending_bytes") == 0)


def _metric(server: MeteredServer, name: str) -> float:
    page = requests.get(f"{server.url}/metrics", timeout=900).text
    return sum(map(float, re.findall(rf"^gaudi_logprobs_{name} (\S+)$", page, re.MULTILINE)))


def _wait_until(condition: Callable[[], bool]) -> None:
    deadline = time.monotonic() + 900
    while not condition():
        if time.monotonic() > deadline:
            raise RuntimeError("the server did not get there in 15 minutes")
        time.sleep(0.5)
