"""POST /v1/prompt_logprobs against /v1/completions, on one server, one request at a time."""

import argparse
import base64
import collections
import functools
import io
import time
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from typing import Any

import numpy as np
import requests

from tests.runner import environment

from ..spread import Spread, ratio, spread, spreads
from . import texts
from .servers import MeteredServer, progress

K = 100
OBJECTS, ARRAYS = f"/v1/completions, k = {K}", f"arrays, k = {K}"
TENTH, LARGE = "arrays, a tenth of the large result", "arrays, the large result"
_FIELDS = ("logprobs", "ranks", "top_token_ids", "top_logprobs")


def run(options: argparse.Namespace, tokenizer: Any) -> dict[str, Any]:
    rows = options.rows
    width = -(-options.entries // (10 * rows))  # of the tenth; a row has k + 1 entries
    cases = {
        OBJECTS: (_ask_for_objects, K),
        ARRAYS: (_ask_for_arrays, K),
        TENTH: (_ask_for_arrays, width - 1),
        LARGE: (_ask_for_arrays, 10 * width - 1),
    }
    flags = ["--max-logprobs", "-1", *options.server_flags]
    costs = collections.defaultdict(list)
    progress("arrays: starting and warming a server")
    with MeteredServer(options.model, flags, environment.ARRAYS) as server:
        server.prepare(with_plugin=True)
        for ask, k in cases.values():
            # Python keeps some memory from a long answer of objects, and would use it again unseen.
            length = 16 if ask is _ask_for_objects else rows + 1
            ask(server, texts.token_ids(tokenizer, length, "warm-up"), k)
        for turn in range(options.array_repeats):
            prompt, answers = texts.token_ids(tokenizer, rows + 1, f"turn {turn}"), {}
            for name, (ask, k) in cases.items():
                request = functools.partial(ask, server, prompt, k)
                cost, answers[name] = server.measure(request)
                progress(f"{name}: {cost['seconds']:.1f} s")
                cost |= {"entries": rows * (k + 1), "wire_bytes": len(answers[name].content)}
                if name != OBJECTS:
                    cost["array_bytes"] = sum(a.nbytes for a in _decode(answers[name]).values())
                if name == LARGE:  # in a run of its own, since polling costs the server CPU time
                    polled = functools.partial(slowest_health, server.url, request)
                    cost["slowest_health_seconds"] = server.measure(polled)[1]
                costs[name].append(cost)
            _check_agreement(answers[OBJECTS], answers[ARRAYS], prompt)
    return {name: spreads(found) for name, found in costs.items()}


def ratios(report: dict[str, Any]) -> dict[str, Spread]:
    objects, arrays, tenth, large = (report[name] for name in (OBJECTS, ARRAYS, TENTH, LARGE))
    cpu, memory = "api_cpu_seconds", "api_extra_bytes"
    seconds_per_entry = ratio(objects[cpu], objects["entries"])["runs"]
    return {
        "array_cpu_saving": ratio(objects[cpu], arrays[cpu]),
        "array_byte_saving": ratio(objects["wire_bytes"], arrays["wire_bytes"]),
        "memory_over_arrays": ratio(arrays[memory], arrays["array_bytes"]),
        "memory_over_large_arrays": ratio(large[memory], large["array_bytes"]),
        "slowest_health_seconds": spread([large["slowest_health_seconds"]["max"]]),
        "time_at_10x_entries": ratio(large["seconds"], tenth["seconds"]),
        "api_cpu_at_10x_entries": ratio(large[cpu], tenth[cpu]),
        "memory_at_10x_entries": ratio(large[memory], tenth[memory]),
        "object_cpu_us_per_entry": spread(1e6 * seconds for seconds in seconds_per_entry),
        "object_memory_per_entry": ratio(objects[memory], objects["entries"]),
        "object_wire_bytes_per_entry": ratio(objects["wire_bytes"], objects["entries"]),
    }


def slowest_health(url: str, request: Callable[[], object]) -> float:
    """The longest wait for /health, asked again and again until `request` has returned."""
    waits: list[float] = []
    with ThreadPoolExecutor(1) as thread:
        pending = thread.submit(request)
        while not waits or not pending.done():
            start = time.perf_counter()
            requests.get(f"{url}/health", timeout=600).raise_for_status()
            waits.append(time.perf_counter() - start)
            time.sleep(0.01)
        pending.result()
    return max(waits)


def _ask_for_objects(server: MeteredServer, prompt: list[int], k: int) -> requests.Response:
    return _checked(server.post(prompt=prompt, prompt_logprobs=k))


def _ask_for_arrays(server: MeteredServer, prompt: list[int], k: int) -> requests.Response:
    body = {"prompt": prompt, "prompt_logprobs": k}
    return _checked(requests.post(f"{server.url}/v1/prompt_logprobs", json=body, timeout=600))


def _checked(answer: requests.Response) -> requests.Response:
    if not answer.ok:
        raise RuntimeError(f"{answer.url} answered {answer.status_code}: {answer.text}")
    return answer


def _decode(answer: requests.Response) -> dict[str, np.ndarray]:
    body = answer.json()
    return {field: np.load(io.BytesIO(base64.b64decode(body[field]))) for field in _FIELDS}


def _check_agreement(
    objects: requests.Response, arrays: requests.Response, prompt: list[int]
) -> None:
    positions = objects.json()["choices"][0]["prompt_logprobs"][1:]
    scores = [row[str(token)]["logprob"] for row, token in zip(positions, prompt[1:], strict=True)]
    if not np.allclose(_decode(arrays)["logprobs"], scores, rtol=0, atol=1e-3):
        raise RuntimeError("the two routes do not give the same scores")
