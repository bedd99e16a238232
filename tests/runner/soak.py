"""Many clients at once against `vllm serve`, on loopback: python -m tests.runner.soak

Sixteen clients send 1,200 mixed requests to a small server. The run fails on a wrong score, a
failed request, or 5% growth in the worker's memory after the third of ten rounds.
"""

import argparse
import collections
import json
import random
import re
import tempfile
import time
from concurrent.futures import ThreadPoolExecutor

import requests

from tests.runner.environment import LAZY
from tests.runner.server import Server
from tests.support.checks import BF16, assert_positions
from tests.support.models import Checkpoint, prompt_of

KINDS = ("prompt_logprobs",) * 4 + ("echo", "streamed echo", "generation", "dropped")
ROUNDS = 10
SMALL_CACHE = {
    "VLLM_HPU_PROMPT_LOGPROBS_CACHE_MB": "2"
}  # it is full early, and evicts from then on
FLAGS = (
    "--max-num-seqs",
    "16",
    "--num-gpu-blocks-override",
    "16",
    "--no-scheduler-reserve-full-isl",
)


def one_request(server, model, number):
    """Returns what became of it."""
    choose = random.Random(number)
    kind, k = choose.choice(KINDS), choose.choice([0, 1, 5, 20])
    prompt = prompt_of(choose.randint(2, choose.choice([40, 260, 700])), number)
    shared = prompt_of(400, choose.randrange(3))[: choose.choice([0, 128, 129, 400])]
    prompt = (shared + prompt)[:700]
    body = {"prompt": prompt, "max_tokens": choose.choice([1, 1, 1, 4, 24]), "ignore_eos": True}
    try:
        if kind == "dropped":
            server.post(
                timeout=choose.uniform(0.01, 2), **body | {"max_tokens": 300}, prompt_logprobs=k
            )
        elif kind == "generation":
            assert server.post(**body).json()["usage"]["completion_tokens"] == body["max_tokens"]
        elif kind == "prompt_logprobs":
            (choice,) = server.post(**body, prompt_logprobs=k).json()["choices"]
            assert_positions(choice["prompt_logprobs"], prompt, model.reference(prompt), k)
        else:
            answer = server.post(stream=kind != "echo", **body, echo=True, logprobs=k)
            parts = [
                json.loads(line.removeprefix(b"data: "))
                for line in answer.iter_lines()
                if b"{" in line
            ]
            scores = [s for part in parts for s in part["choices"][0]["logprobs"]["token_logprobs"]]
            expected = model.reference(prompt)[range(len(prompt) - 1), prompt[1:]].tolist()
            assert len(scores) == len(prompt) + body["max_tokens"]
            assert all(abs(a - b) < BF16 for a, b in zip(scores[1:], expected, strict=False))
    except requests.Timeout:
        return "dropped" if kind == "dropped" else "failed"
    except (AssertionError, LookupError, OSError, ValueError) as error:
        print(f"request {number} ({kind}): {error!r}")
        return "wrong" if isinstance(error, AssertionError) else "failed"
    return "finished before it was dropped" if kind == "dropped" else kind


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--requests", type=int, default=1200)
    parser.add_argument("--clients", type=int, default=16)
    parser.add_argument("--minutes", type=float, default=30, help="start no round after this")
    options = parser.parse_args()

    outcomes, memory = collections.Counter(), []
    with tempfile.TemporaryDirectory() as folder:
        model = Checkpoint.random(folder)
        with (
            Server(model.path, *FLAGS, env=LAZY | SMALL_CACHE, fresh=True) as server,
            ThreadPoolExecutor(options.clients) as pool,
        ):
            (worker,) = [
                p for p in server.process.children() if "EngineCore" in " ".join(p.cmdline())
            ]
            start = time.monotonic()
            for turn in range(ROUNDS):
                if time.monotonic() - start > 60 * options.minutes or not server.is_healthy():
                    break
                numbers = range(turn, options.requests, ROUNDS)
                outcomes.update(pool.map(lambda n: one_request(server, model, n), numbers))
                memory.append(worker.memory_info().rss // 2**20)
            seconds, alive = round(time.monotonic() - start), server.is_healthy()
            metrics = requests.get(f"{server.url}/metrics", timeout=30).text if alive else ""

    preemptions, reused = (
        int(sum(map(float, re.findall(rf"^{name}(?:{{.*}})? (\S+)", metrics, re.MULTILINE))))
        for name in ("vllm:num_preemptions_total", "gaudi_logprobs_rows_reused_total")
    )
    figures = {"outcomes": outcomes, "preemptions": preemptions, "rows_reused": reused}
    figures["engine_alive"] = alive
    print(json.dumps(figures | {"seconds": seconds, "worker_mib_by_round": memory}))
    is_flat = len(memory) == ROUNDS and memory[-1] <= 1.05 * memory[2]
    is_right = not outcomes["wrong"] + outcomes["failed"]
    was_varied = preemptions and reused and outcomes["dropped"]
    return 0 if alive and is_right and is_flat and was_varied else 1


if __name__ == "__main__":
    raise SystemExit(main())
