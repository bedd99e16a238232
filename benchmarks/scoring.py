"""Compares the plugin's scorers with stock's method and with the bare matmul, in one run.

    matmul              The projection alone, whole or in tiles. The faster of the two is the limit.
    stock               A whole chunk at once: fp32 log-softmax, `topk`, compare and sum.
    padded per request  The same in 512-row chunks, padded to 128 rows for each request.
    plugin              The plugin's whole pipeline, with the plain or the fused scorer.

Methods take turns. Every time includes the copies to the host, and the run stops if two disagree.
Peak memory is the most that torch's allocator held, less the inputs. On a CPU, nearly half of
stock's eager peak is an int64 copy of its comparison, which a card may not make. Bytes sent are one
rank's. The fused scorer's are counted at its collectives; the others' are the rows that they
project times a shard's width.
"""

import argparse
import functools
import itertools
import json
import os
import platform
import sys
from collections.abc import Callable
from typing import Any

import measure
import methods
import torch
from methods import Method, Workload
from spread import Spread, ratio, spread
from tables import plot, show

from vllm_gaudi_logprobs.hpu import hpu_execution
from vllm_gaudi_logprobs.scoring import reductions
from vllm_gaudi_logprobs.scoring.device import Execution
from vllm_gaudi_logprobs.scoring.scorer import Head
from vllm_gaudi_logprobs.scoring.shapes import Shapes

KS = (1, 20)
ROWS = 512
STOCK, COMPILED, PADDED = "stock, eager", "stock, compiled", "padded per request"
PLAIN, FUSED, BARE = "plugin, plain", "plugin, fused", "fused, without temperature"
EXTRAS, WHOLE, TILED = "fused, with extras", "matmul, whole", "matmul, tiled"


class Bench:
    def __init__(self, options: argparse.Namespace) -> None:
        self.device = torch.device(options.device)
        self.execution = Execution(compile_backend="inductor")
        if self.device.type == "hpu":
            self.execution = hpu_execution(may_compile=True)
        self.dtype = torch.float32 if self.device.type == "cpu" else torch.bfloat16
        self.tokens, self.turns = options.tokens, options.turns or (3 if options.quick else 5)
        self.few_turns = min(3, self.turns)  # for the comparisons with a wide margin
        random = torch.Generator().manual_seed(0)
        weight = torch.randn(options.vocab, options.hidden, generator=random)
        self.weight = (weight * 2 / options.hidden**0.5).to(self.dtype).to(self.device)
        self.head = self.head_of(lambda hidden: torch.nn.functional.linear(hidden, self.weight))
        backend = self.execution.compile_backend
        self.fused = reductions.compiled_fused(backend) if backend else reductions.fused

    def head_of(self, project: Callable) -> Head:
        return Head(lambda hidden, mask: project(hidden), len(self.weight))

    def work(self, lengths: list[int], k: int) -> Workload:
        return Workload(lengths, k, self.weight, self.tokens)

    def methods(self, compiled: bool = True) -> dict[str, Method]:
        stock, execution = methods.log_softmax_and_sort, self.execution
        backend = execution.compile_backend if compiled else None
        fast = torch.compile(stock, backend=backend, dynamic=False) if backend else stock
        return {
            STOCK: methods.per_request(stock, None, execution),
            COMPILED: methods.per_request(fast, None, execution),
            PADDED: methods.per_request(stock, ROWS, execution),
            PLAIN: methods.plugin(reductions.plain, ROWS, execution),
            FUSED: methods.plugin(self.fused if compiled else reductions.fused, ROWS, execution),
        }

    def race(self, title: str, work: Workload, entries: dict[str, Method], turns: int) -> dict:
        """One watched run each, for memory and agreement, then `turns` timed ones in rotation.
        The watched run may compile, so it is not timed."""
        print(f"{title} ...", file=sys.stderr, flush=True)
        runs = {name: functools.partial(run, work, self.head) for name, run in entries.items()}
        peaks, expected = {}, None
        for name, run in runs.items():
            peaks[name], results = measure.watch(run, self.device)
            if results:
                expected = expected or results
                measure.check_agreement(name, results, expected, self.dtype)
        # Beside the matmuls, the slow baselines feed no ratio of times, so a few turns do.
        slow = (STOCK, COMPILED, PADDED, PLAIN)
        counts = {name: self.few_turns if name in slow else turns for name in runs}
        times = measure.take_turns(runs, counts, self.device)
        return {name: {**timed("seconds", times[name]), "peak_bytes": peaks[name]} for name in runs}

    def long_prompt(self, k: int, baselines: bool) -> dict:
        work = self.work([self.tokens + 1], k)
        scorers = {name: run for name, run in self.methods().items() if baselines or name == FUSED}
        if backend := self.execution.compile_backend:
            bare = torch.compile(methods.fused_without_temperature, backend=backend, dynamic=False)
            scorers[BARE] = methods.plugin(bare, ROWS, self.execution)
        entries = {
            **scorers,
            EXTRAS: methods.plugin(self.fused, ROWS, self.execution, extras=True),
            TILED: methods.matmul(ROWS, self.execution),
            WHOLE: methods.matmul(None, self.execution),
        }
        found = self.race(f"{self.tokens} rows, k = {k}", work, entries, self.turns)
        if baselines:
            for name, times in self.after_matmul(work, entries).items():
                found[name] |= timed("seconds_after_matmul", times)
        return found

    def after_matmul(self, work: Workload, entries: dict[str, Method]) -> dict[str, list[float]]:
        """Timed on logits made beforehand: steadier than a difference of two long times."""
        logits, times = self.head.project(work.steps[0][0].output[0], None), {}
        for name in (STOCK, FUSED):
            parts = [logits] if name == STOCK else [part.clone() for part in logits.split(ROWS)]
            self.execution.settle()
            supply = itertools.cycle(parts)
            head = self.head_of(lambda hidden, supply=supply: next(supply))
            run = functools.partial(entries[name], work, head)
            times[name] = [measure.seconds(run, self.device) for _ in range(self.few_turns)]
        return times

    def short_prompts(self, k: int) -> dict:
        entries = {name: run for name, run in self.methods().items() if name in (PADDED, FUSED)}
        count = self.tokens // 64
        work = self.work([31] * count, k)
        return self.race(f"{count} short prompts, k = {k}", work, entries, self.few_turns)

    def counts(self) -> dict:
        """Neither count depends on the logits' values, so the head is a stub."""
        print("counting shapes and bytes ...", file=sys.stderr, flush=True)
        small, found = self.weight[:256], {}
        for name, run in self.methods(compiled=False).items():
            rows: list[int] = []

            def project(hidden: torch.Tensor, mask: None, rows: list[int] = rows) -> torch.Tensor:
                rows.append(len(hidden))
                return torch.nn.functional.linear(hidden, small)

            head = Head(project, len(small))
            for length in range(20, 1020, 25):
                run(Workload([length], 20, small, self.tokens), head)
            shapes = len(set(rows))
            rows.clear()
            run(Workload([self.tokens + 1], 20, small, self.tokens), head)
            shard_bytes = sum(rows) * (len(self.weight) // 2) * self.dtype.itemsize
            found[name] = {"shapes": shapes, "bytes_sent": shard_bytes}
            if name == FUSED:
                group = measure.CountingGroup()
                shard = Head(project, 2 * len(small), group, len(small))
                run(Workload([self.tokens + 1], 20, small, self.tokens), shard)
                found[name]["bytes_sent"] = group.sent
        return found

    def lengths(self) -> dict:
        """A prompt longer than a step comes in chunks, which bounds stock's memory too."""
        entries = {name: run for name, run in self.methods().items() if name in (STOCK, FUSED)}
        found = {}
        for rows in (self.tokens // 8, self.tokens // 4, self.tokens, self.tokens * 10):
            if rows > self.tokens:
                del entries[STOCK]  # it would take minutes to show the same slope
            work = self.work([rows + 1], 20)
            found[rows] = self.race(f"{rows} rows", work, entries, self.few_turns)
        return found

    def tile_sizes(self, sizes: list[int]) -> dict:
        entries = {str(n): methods.plugin(self.fused, n, self.execution) for n in sizes}
        return self.race("tile sizes", self.work([self.tokens + 1], 20), entries, self.turns)


def timed(field: str, times: list[float]) -> dict[str, Any]:
    return {field: spread(times)["median"], f"{field}_runs": times}


def ratios(report: dict[str, Any]) -> dict[str, Spread]:
    """Times are divided turn by turn. Each figure is that of the k with the worse median."""
    long, short, counts = report["long"].values(), report["short"].values(), report["counts"]

    def over(above: dict, below: dict, field: str = "seconds") -> Spread:
        return ratio(*(spread(row.get(f"{field}_runs", [row[field]])) for row in (above, below)))

    def median(figure: Spread) -> float:
        return figure["median"]

    def saving(runs: Any, baseline: str, field: str) -> Spread:
        return min((over(run[baseline], run[FUSED], field) for run in runs), key=median)

    def limit(run: dict) -> dict:
        return min(run[WHOLE], run[TILED], key=lambda row: row["seconds"])

    figures = {
        "time_over_matmul": max((over(run[FUSED], limit(run)) for run in long), key=median),
        "time_with_extras": max((over(run[EXTRAS], run[FUSED]) for run in long), key=median),
    }
    if all(BARE in run for run in long):
        overheads = (over(run[FUSED], run[BARE]) for run in long)
        figures["time_with_temperature"] = max(overheads, key=median)
    if counts:
        figures["reduce_speedup"] = saving(long, STOCK, "seconds_after_matmul")
        figures["memory_saving"] = saving(long, STOCK, "peak_bytes")
        figures["short_prompt_speedup"] = saving(short, PADDED, "seconds")
        figures["exchange_saving"] = saving([counts], STOCK, "bytes_sent")
    if report["lengths"]:
        *_, base, tenfold = (run[FUSED] for run in report["lengths"].values())
        figures["time_at_10x_length"] = over(tenfold, base)
        figures["memory_at_10x_length"] = over(tenfold, base, "peak_bytes")
    return figures


def multiple_of(step: int) -> Callable[[str], int]:
    def size(text: str) -> int:
        if int(text) <= 0 or int(text) % step:
            raise argparse.ArgumentTypeError(f"{text} is not a positive multiple of {step}")
        return int(text)

    return size


@torch.inference_mode()
def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.partition("\n")[0])
    option = parser.add_argument
    option("--device", default="cpu", help="cpu (fp32 head), or hpu or cuda (bf16 head)")
    option("--quick", action="store_true", help="1,024 rows, fewer runs, and no sweep of lengths")
    option(
        "--only", choices=["overhead"], help="just the matmuls, the fused scorer and its options"
    )
    option("--turns", type=multiple_of(1), help="timed runs of those (default: 5; 3 if --quick)")
    option("--json", action="store_true")
    option("--rows", type=multiple_of(128), nargs="+", help="also try these tile sizes")
    option("--plot", metavar="FILE", help="draw time and memory against prompt length")
    option("--tokens", type=multiple_of(ROWS), help="rows in a step (default: 4096 at most)")
    option("--hidden", type=int, default=896)
    option("--vocab", type=int, default=152064)
    options = parser.parse_args()
    if not options.tokens:
        options.tokens = 1024 if options.quick else 4096
        if options.device == "hpu":  # stock's fp32 log-softmax must stay under 2 GiB there
            options.tokens = Shapes.fit(options.tokens, 0, options.vocab).rows // ROWS * ROWS
    if options.plot and (options.quick or options.only):
        parser.error("--plot needs the sweep of lengths, which --quick and --only leave out")

    bench = Bench(options)
    report = {
        "conditions": {
            **{name: getattr(options, name) for name in ("device", "tokens", "hidden", "vocab")},
            "turns": bench.turns,
            "dtype": str(bench.dtype),
            "compiler": bench.execution.compile_backend or "lazy graph",
            "host": f"{platform.machine()}, {os.cpu_count()} cores",
            "torch": torch.__version__,
        },
        "long": {k: bench.long_prompt(k, baselines=not options.only) for k in KS},
        "short": {} if options.only else {k: bench.short_prompts(k) for k in KS},
        "counts": {} if options.only else bench.counts(),
        "lengths": {} if options.quick or options.only else bench.lengths(),
        "tile_sizes": bench.tile_sizes(options.rows) if options.rows else {},
    }
    report["ranges"] = ratios(report)
    report["headline"] = {name: figure["median"] for name, figure in report["ranges"].items()}
    print(json.dumps(report, indent=2) if options.json else show(report))
    if options.plot:
        plot(report, options.plot)


if __name__ == "__main__":
    main()
