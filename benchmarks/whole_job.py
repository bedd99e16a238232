"""Whole jobs against `vllm serve`: unmodified lm-eval with stock and with the plugin; the array
route against /v1/completions; and that route's bounds on memory."""

import argparse
import importlib
import json
import os
import platform
import shlex
import signal
import sys
from collections.abc import Callable
from importlib import metadata
from pathlib import Path
from typing import Any

sys.path.insert(0, str(Path(__file__).resolve().parents[1]))  # the servers are the test suite's

from benchmarks.job import servers, tables
from tests.runner.environment import ON_A_CARD

PARTS = {
    "lm-eval": "benchmarks.job.evaluation",
    "hybrid": "benchmarks.job.hybrid",
    "arrays": "benchmarks.job.arrays",
    "memory": "benchmarks.job.memory",
}


def positive(text: str) -> int:
    if int(text) <= 0:
        raise argparse.ArgumentTypeError(f"{text} is not positive")
    return int(text)


def parse() -> argparse.Namespace:
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.ArgumentDefaultsHelpFormatter
    )
    option = parser.add_argument
    option("--model", default="distilbert/distilgpt2", help="with a context of at least 1,024")
    option("--only", choices=PARTS, help="run one part")
    option("--json", action="store_true", help="print the report as JSON")
    option(
        "--server-flags",
        type=shlex.split,
        default=[],
        help='more for `vllm serve`, as in --server-flags="--tensor-parallel-size 2"',
    )
    option = parser.add_argument_group("lm-eval and hybrid").add_argument
    option("--concurrency", type=positive, nargs="+", default=[1, 16], help="requests in flight")
    sizes = {
        "--questions": (8, "questions in each multiple-choice task"),
        "--windows": (8, "requests in the perplexity task"),
        "--window": (256, "tokens in each of them"),
        "--repeats": (5, "turns of the perplexity task for the plugin, with and without reuse"),
        "--long-repeats": (3, "turns of everything else"),
        "--warm-up": (1, "questions, with four windows each, that a new server answers first"),
        "--servers": (1 if ON_A_CARD else 5, "servers alive at once; each needs its own cards"),
    }
    for flag, (default, meaning) in sizes.items():
        option(flag, type=positive, default=default, help=meaning)
    option = parser.add_argument_group("arrays").add_argument
    option("--rows", type=positive, default=1000, help="scored tokens in a request")
    option("--entries", type=positive, default=4_000_000, help="entries in the large result")
    option("--array-repeats", type=positive, default=3, help="turns of each request")
    option = parser.add_argument_group("memory (it also takes --array-repeats)").add_argument
    option("--clients", type=positive, default=1000, help="that do not read their 8 MiB answers")
    option("--budget-mb", type=positive, default=256, help="the server's MAX_PENDING_MB")
    option("--result-mb", type=positive, default=268, help="the large result's size")
    options = parser.parse_args()
    options.repeats = max(options.repeats, options.long_repeats)
    if options.window < 3:
        parser.error("--window must be at least 3")
    if os.path.exists(options.model):  # a server runs in a folder of its own
        options.model = os.path.abspath(options.model)
    return options


def measure(options: argparse.Namespace) -> dict[str, Any]:
    from transformers import AutoTokenizer

    tokenizer = AutoTokenizer.from_pretrained(options.model)
    names = [options.only] if options.only else list(PARTS)
    parts = {name: importlib.import_module(PARTS[name]) for name in names}
    packages = [
        "torch",
        "vllm",
        "vllm-gaudi",
        *(["lm-eval"] if parts.keys() & {"lm-eval", "hybrid"} else []),
    ]
    conditions = {
        **{name: value for name, value in vars(options).items() if name not in ("only", "json")},
        "server_flags": shlex.join([*servers.FLAGS, *options.server_flags]),
        "device": "hpu" if ON_A_CARD else "cpu, on a stand-in for the bridge",
        "host": f"{platform.machine()}, {os.cpu_count()} cores",
        "OMP_NUM_THREADS": os.environ.get("OMP_NUM_THREADS"),
        **{package: metadata.version(package) for package in packages},
    }
    report, ranges = {"conditions": conditions}, {}
    for name, part in parts.items():
        report[name] = part.run(options, tokenizer)
        ranges |= part.ratios(report[name])
    headline = {name: figure["median"] for name, figure in ranges.items()}
    return report | {"ranges": ranges, "headline": headline}


def print_report(
    options: argparse.Namespace,
    measure: Callable[[argparse.Namespace], dict[str, Any]],
    show: Callable[[dict[str, Any]], str],
) -> None:
    signal.signal(signal.SIGTERM, signal.default_int_handler)  # so that the servers are stopped
    os.environ.setdefault("TQDM_DISABLE", "1")
    with open(os.dup(1), "w") as output:
        os.dup2(2, 1)  # what a library or a child process prints must not spoil the JSON
        report = measure(options)
        print(json.dumps(report, indent=2) if options.json else show(report), file=output)


if __name__ == "__main__":
    print_report(parse(), measure, tables.show)
