"""What vLLM's own JSON routes cost the API server, with stock and with the plugin."""

import argparse
import collections
import functools
import json
import os
import platform
import random
import sys
import tempfile
from collections.abc import Iterator
from importlib import metadata
from pathlib import Path
from typing import Any

import requests

sys.path.insert(0, str(Path(__file__).resolve().parents[1]))  # the servers are the test suite's

from benchmarks.job import memory, texts
from benchmarks.job.arrays import slowest_health
from benchmarks.job.servers import PLUGIN, STOCK, VARIANTS, MeteredServer, progress
from benchmarks.spread import Spread, headline, ratio, spread, spreads, table, text
from benchmarks.whole_job import positive, print_report

PATH = "/v1/completions"
FIXED, ECHO, WIDE = "unscored", "k = 20 with echo", "k = 100"
NARROW, SPLIT = "k = 1 with echo", "k = 20 with echo, split characters"
ASKS = {
    FIXED: {},
    ECHO: {"echo": True, "logprobs": 20},
    WIDE: {"prompt_logprobs": 100},
    NARROW: {"echo": True, "logprobs": 1},
    SPLIT: {"echo": True, "logprobs": 20},
}
# Stock's runner is right only for a prompt that it computes in one chunk.
_FLAGS = ("--max-logprobs", "100", "--max-model-len", "2048", "--max-num-batched-tokens", "32768")
_KANA = [chr(code) for code in range(0x3041, 0x3094)]
_KANJI = [chr(code) for code in range(0x4E00, 0x9FA0, 10)]
_MIB = 2**20
_MEANINGS = {
    "echo_cpu_saving": f"API server's CPU time, stock / plugin: {ECHO}",
    "wide_cpu_saving": f"The same: {WIDE}",
    "narrow_cpu_saving": f"The same, less that of an unscored request: {NARROW}",
    "split_cpu_saving": f"The same, less that of an unscored request: {SPLIT}",
    "stock_us_per_entry": f"Stock's µs for an entry, less an unscored request's time: {WIDE}",
    "us_per_entry": "The plugin's",
}


def parse() -> argparse.Namespace:
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.ArgumentDefaultsHelpFormatter
    )
    option = parser.add_argument
    option("--model", help="with a context of 2,048; by default a tiny random one")
    option("--json", action="store_true", help="print the report as JSON")
    option("--all-on-stock", action="store_true", help="also give stock the large batch, once")
    sizes = {
        "--tokens": (1000, "in a prompt; an idle client's has twice as many"),
        "--prompts": (8, "in a request whose CPU time is measured"),
        "--batch": (42, "prompts in the large batch"),
        "--clients": (60, "that never read their answers"),
        "--repeats": (3, "turns of each request"),
        "--vocabulary": (8192, "how many of GPT-2's tokens the tiny model has"),
    }
    for flag, (default, meaning) in sizes.items():
        option(flag, type=positive, default=default, help=meaning)
    return parser.parse_args()


def tiny_model(path: str, vocab_size: int) -> str:
    """The API server's work does not depend on the model's size, but it does on what is predicted.

    As in a real model, a piece of a character is most likely followed by another.
    """
    import tokenizers
    import torch
    import transformers

    from tests.support.models import Checkpoint

    gpt2 = transformers.AutoTokenizer.from_pretrained("distilbert/distilgpt2")
    spec = json.loads(gpt2.backend_tokenizer.to_str()) | {"added_tokens": []}
    bpe = spec["model"]
    bpe["vocab"] = {piece: token for piece, token in bpe["vocab"].items() if token < vocab_size}
    bpe["merges"] = bpe["merges"][: vocab_size - 256]
    backend = tokenizers.Tokenizer.from_str(json.dumps(spec))
    model = Checkpoint.random(path, vocab_size=vocab_size).model
    signs = [1.0 if "\ufffd" in backend.decode([token]) else -1.0 for token in range(vocab_size)]
    for layer, size in ((model.get_input_embeddings(), 2.0), (model.get_output_embeddings(), 0.5)):
        layer.weight.data[:, 0] = size * torch.tensor(signs)
    model.to(torch.bfloat16).save_pretrained(path)
    transformers.PreTrainedTokenizerFast(tokenizer_object=backend).save_pretrained(path)
    return path


def prompts(tokenizer: Any, count: int, length: int, seed: str) -> Iterator[list[int]]:
    for number in range(count):
        if SPLIT in seed:
            draw = random.Random(f"{seed} {number}")
            made_up = "".join(draw.choice(draw.choice([_KANA, _KANJI])) for _ in range(length))
            yield (tokenizer.encode(made_up, add_special_tokens=False) * 2)[:length]
        else:
            yield texts.token_ids(tokenizer, length, f"{seed} {number}")


def download(server: MeteredServer, batch: list[list[int]], ask: dict[str, Any]) -> int:
    body = {"prompt": batch, "max_tokens": 1, "temperature": 0, **ask}
    with requests.post(server.url + PATH, json=body, stream=True, timeout=900) as answer:
        if not answer.ok:
            raise RuntimeError(f"{answer.url} answered {answer.status_code}: {answer.text[:500]}")
        return sum(map(len, answer.iter_content(_MIB)))


def large_batch(server: MeteredServer, batch: list[list[int]]) -> dict[str, float]:
    found = {}

    def polled() -> None:
        request = functools.partial(download, server, batch, ASKS[WIDE])
        found["slowest_health_seconds"] = slowest_health(server.url, request)

    cost, stall = server.measure(functools.partial(server.longest_stall, polled))
    return found | {"longest_stall_seconds": stall, "batch_mib": cost["api_extra_bytes"] / _MIB}


def wait_until_quiet(server: MeteredServer) -> None:
    """The API server writes each answer until the kernel's buffers are full."""
    while server.process.cpu_percent(interval=1) > 5:
        pass


def idle_clients(server: MeteredServer, clients: int, prompt: list[int]) -> dict[str, float]:
    body = json.dumps({"prompt": prompt, "max_tokens": 1, **ASKS[WIDE]})
    size, before = download(server, [prompt], ASKS[WIDE]), server.live_bytes()

    def stay_idle() -> None:
        with memory.unread(server, PATH, body, clients) as connections:
            if {connection.getresponse().status for connection in connections} != {200}:
                raise RuntimeError("an idle client's request has failed")
            wait_until_quiet(server)

    cost, _ = server.measure(stay_idle)
    kept = server.live_bytes() - before
    sizes = {"idle_answer": size, "idle": cost["api_extra_bytes"], "idle_kept": kept}
    return {f"{name}_mib": nbytes / _MIB for name, nbytes in sizes.items()}


def run_on(variant: str, model: str, options: argparse.Namespace) -> dict[str, Spread]:
    from transformers import AutoTokenizer

    draw = functools.partial(prompts, AutoTokenizer.from_pretrained(model))
    turns: dict[int, dict[str, float]] = collections.defaultdict(dict)
    progress(f"{variant}: starting and warming a server")
    with MeteredServer(model, _FLAGS, VARIANTS[variant].env) as server:
        server.prepare(with_plugin=variant == PLUGIN)
        download(server, list(draw(1, 16, "warm-up")), ASKS[ECHO])
        for turn in range(options.repeats):
            for name, ask in ASKS.items():
                batch = list(draw(options.prompts, options.tokens, f"{name} {turn}"))
                cost, _ = server.measure(functools.partial(download, server, batch, ask))
                turns[turn][name] = cost["api_cpu_seconds"]
                progress(f"{variant}, {name}: {cost['api_cpu_seconds']:.3f} s of CPU")
        found = spreads(list(turns.values()))
        # The prompts are all the same, so that the plugin's engine is done quickly.
        batch = list(draw(1, options.tokens, "batch")) * options.batch
        if variant == PLUGIN:
            (prompt,) = draw(1, 2 * options.tokens, "idle")
            found |= spreads([large_batch(server, batch) for _ in turns])
            found |= spreads([idle_clients(server, options.clients, prompt) for _ in turns])
        elif options.all_on_stock:
            found |= spreads([large_batch(server, batch)])
    return found


def ratios(stock: dict[str, Spread], plugin: dict[str, Spread], rows: int) -> dict[str, Spread]:
    def net(found: dict[str, Spread], name: str, scale: float = 1.0) -> Spread:
        return spread(scale * (run - found[FIXED]["median"]) for run in found[name]["runs"])

    per_entry = 1e6 / (rows * 101)
    return {
        "echo_cpu_saving": ratio(stock[ECHO], plugin[ECHO]),
        "wide_cpu_saving": ratio(stock[WIDE], plugin[WIDE]),
        "narrow_cpu_saving": ratio(net(stock, NARROW), net(plugin, NARROW)),
        "split_cpu_saving": ratio(net(stock, SPLIT), net(plugin, SPLIT)),
        "stock_us_per_entry": net(stock, WIDE, per_entry),
        "us_per_entry": net(plugin, WIDE, per_entry),
    }


def show(report: dict[str, Any]) -> str:
    labels = {name: f"CPU seconds: {name}" for name in ASKS} | {
        "batch_mib": "The large batch: rise in memory, MiB",
        "slowest_health_seconds": "The slowest `/health` meanwhile, s",
        "longest_stall_seconds": "The event loop's longest stall meanwhile, s",
        "idle_answer_mib": "An idle client's answer, MiB",
        "idle_mib": "Idle clients: rise in memory, MiB",
        "idle_kept_mib": "Of that, kept once they have left, MiB",
    }
    rows = (
        [label, *(text(report[v][key]) if key in report[v] else "not run" for v in (STOCK, PLUGIN))]
        for key, label in labels.items()
    )
    lines = [", ".join(f"{name} {value}" for name, value in report["conditions"].items())]
    lines += table("The API server", ["Measure", "Stock", "Plugin"], rows)
    return "\n".join(lines + headline(report["ranges"], _MEANINGS))


def measure(options: argparse.Namespace) -> dict[str, Any]:
    conditions = {name: value for name, value in vars(options).items() if name != "json"}
    conditions |= {"host": f"{platform.machine()}, {os.cpu_count()} cores"}
    conditions |= {package: metadata.version(package) for package in ("vllm", "vllm-gaudi")}
    with tempfile.TemporaryDirectory() as folder:
        model = options.model or tiny_model(folder, options.vocabulary)
        model = os.path.abspath(model) if os.path.exists(model) else model
        found = {variant: run_on(variant, model, options) for variant in (STOCK, PLUGIN)}
    ranges = ratios(found[STOCK], found[PLUGIN], options.prompts * (options.tokens - 1))
    medians = {name: figure["median"] for name, figure in ranges.items()}
    return {"conditions": conditions, **found, "ranges": ranges, "headline": medians}


if __name__ == "__main__":
    print_report(parse(), measure, show)
