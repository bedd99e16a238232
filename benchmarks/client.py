"""What clients cost: `Client`'s CPU for an entry, and the API server's for `score`'s conversations.

Run it on the host of a server that has the array route, a chat template and --max-logprobs 100:

    python -m benchmarks.client --url http://localhost:8000 --server-pid PID
"""

import argparse
import json
import random
import statistics
import subprocess
import sys
import tempfile
import time
from collections.abc import Callable
from pathlib import Path

import psutil
import requests

from vllm_gaudi_logprobs import Client
from vllm_gaudi_logprobs.cli import text

K = 100
WORDS = text.built_in().split()


def words(count: int) -> str:
    """New at each call, so that the server's cache has nothing to reuse."""
    return " ".join(random.choices(WORDS, k=count))


def entries(url: str, tokens: int, repeats: int) -> dict[str, float]:
    """The CPU time of this process, from the request to the parsed answer."""
    client, session = Client(url), requests.Session()
    prompt = client.score(words(tokens // 2)).prompt_token_ids.tolist()
    prompt = (prompt * 3)[:tokens]
    body = {"prompt": prompt, "prompt_logprobs": K, "max_tokens": 1}

    def nanoseconds(request: Callable[[], object]) -> float:
        start = time.process_time_ns()
        answer = request()
        spent = time.process_time_ns() - start
        del answer  # freeing it is not timed
        return spent / ((tokens - 1) * (K + 1))

    def as_json() -> object:
        return session.post(f"{url}/v1/completions", json=body, timeout=600).json()["choices"]

    def as_arrays() -> object:
        return client.score(prompt, prompt_logprobs=K)

    runs = [(nanoseconds(as_json), nanoseconds(as_arrays)) for _ in range(repeats + 1)][1:]
    theirs, ours = map(statistics.median, zip(*runs, strict=True))
    return {"tokens": tokens, "json_ns": theirs, "client_ns": ours, "saving": theirs / ours}


def conversations(url: str, server: psutil.Process, documents: int) -> dict[str, float]:
    """Ten questions with their answers, against texts of as many tokens."""
    session = requests.Session()

    def cpu_seconds() -> float:
        return sum(server.cpu_times()[:2])  # without its child, the engine

    def tokens(**body: object) -> list[int]:
        return session.post(f"{url}/tokenize", json=body, timeout=60).json()["tokens"]

    def text_of(length: int) -> str:
        body = {"tokens": tokens(prompt=words(length))[:length]}
        return session.post(f"{url}/detokenize", json=body, timeout=60).json()["prompt"]

    def milliseconds(rows: list[dict]) -> float:
        with tempfile.TemporaryDirectory() as folder:
            (corpus := Path(folder, "rows.jsonl")).write_text("\n".join(map(json.dumps, rows)))
            command = [sys.executable, "-m", "vllm_gaudi_logprobs", "score", corpus, "--url", url]
            before = cpu_seconds()
            subprocess.run(command, check=True, stdout=subprocess.DEVNULL)
        return 1000 * (cpu_seconds() - before) / len(rows)

    roles = ["user", "assistant"] * 10
    chats = [
        [{"role": role, "content": f"{words(random.randint(5, 30))}."} for role in roles]
        for _ in range(documents)
    ]
    texts = [text_of(len(tokens(messages=chat, add_generation_prompt=False))) for chat in chats]
    plain = milliseconds([{"text": it} for it in texts])
    chat = milliseconds([{"messages": it} for it in chats])
    # What no client can save: the server must render each conversation once.
    before = cpu_seconds()
    for it in texts:
        tokens(prompt=it)
    between = cpu_seconds()
    for it in chats:
        tokens(messages=it)
    rendering = 1000 * (cpu_seconds() - between - (between - before)) / documents
    figures = {"documents": documents, "text_ms": plain, "chat_ms": chat, "ratio": chat / plain}
    return figures | {"least_ratio": 1 + rendering / plain}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.partition("\n")[0])
    parser.add_argument("--url", required=True)
    parser.add_argument("--server-pid", type=int, required=True, help="of `vllm serve`")
    parser.add_argument("--tokens", type=int, nargs="*", default=[100, 1000], help="of a prompt")
    parser.add_argument("--repeats", type=int, default=5, help="of each prompt")
    parser.add_argument("--documents", type=int, nargs="*", default=[20, 200])
    options = parser.parse_args()
    server = psutil.Process(options.server_pid)

    def show(figures: dict[str, float]) -> None:
        print(json.dumps({name: round(it, 2) for name, it in figures.items()}), flush=True)

    for tokens in options.tokens:
        show(entries(options.url, tokens, options.repeats))
    for documents in options.documents:
        show(conversations(options.url, server, documents))


if __name__ == "__main__":
    main()
