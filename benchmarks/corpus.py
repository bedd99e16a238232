"""What `score` costs the client: CPU time beside the server's, and memory at ten times the corpus.

Run it on the host of a running server that has the array route, with that server's process id:

    python benchmarks/corpus.py --url http://localhost:8000 --server-pid PID
"""

import argparse
import json
import os
import random
import subprocess
import sys
import tempfile
from pathlib import Path

import psutil

from vllm_gaudi_logprobs.cli import text


def write_corpus(path: Path, documents: int) -> None:
    """Random words, new at each call, so that the server's cache has nothing to reuse."""
    words = text.built_in().split()
    with path.open("w") as file:
        for number in range(documents):
            content = " ".join(random.choices(words, k=100 + number % 7 * 100))
            print(json.dumps({"id": number, "text": content}), file=file)


def cpu_seconds(server: psutil.Process) -> float:
    return sum(sum(p.cpu_times()[:2]) for p in [server, *server.children(recursive=True)])


def measure(server: psutil.Process, *arguments: object) -> dict[str, float]:
    command = [sys.executable, "-m", "vllm_gaudi_logprobs", "score", "--json", *map(str, arguments)]
    before = cpu_seconds(server)
    with subprocess.Popen(command, stdout=subprocess.PIPE) as client:
        output = client.stdout.read()
        _, status, usage = os.wait4(client.pid, 0)
    if status:
        raise SystemExit("score failed")
    return {
        "tokens": json.loads(output)["tokens"],
        "client_peak_mib": usage.ru_maxrss / 1024,
        "client_cpu_seconds": usage.ru_utime + usage.ru_stime,
        "server_cpu_seconds": cpu_seconds(server) - before,
    }


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.partition("\n")[0])
    parser.add_argument("--url", required=True)
    parser.add_argument("--server-pid", type=int, required=True, help="of `vllm serve`")
    parser.add_argument("--documents", type=int, default=200, help="in the smaller corpus")
    parser.add_argument("--times", type=int, nargs="+", default=[1, 10], help="sizes to run")
    options = parser.parse_args()
    server = psutil.Process(options.server_pid)
    for times in options.times:
        with tempfile.TemporaryDirectory() as folder:
            corpus, saved = Path(folder, "docs.jsonl"), Path(folder, "saved")
            write_corpus(corpus, options.documents * times)
            for flag in ("--output", "--against"):
                figures = measure(server, corpus, "--url", options.url, flag, saved)
                rounded = {name: round(value, 2) for name, value in figures.items()}
                print(json.dumps({"run": flag, "times": times, **rounded}), flush=True)


if __name__ == "__main__":
    main()
