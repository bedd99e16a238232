"""The slowest scheduler step under a long queue of prompts that share a prefix, beside stock.

    python benchmarks/scheduling.py

It needs vllm-gaudi. Only the scheduler is timed, so a tiny random model serves.
"""

import argparse
import gc
import json
import sys
import tempfile
import time
from contextlib import redirect_stdout
from pathlib import Path
from typing import Any

sys.path.insert(0, str(Path(__file__).resolve().parents[1]))  # the engines are the test suite's

from benchmarks import spread
from tests.runner import events
from tests.runner.environment import STOCK
from tests.runner.harness import Engine
from tests.support.models import Checkpoint, prompt_of

STEPS, SHARED, OWN = 3, 384, 40


def slowest_step(llm: Any, waiting: int, turn: int) -> float:
    """In milliseconds of CPU time. It runs in the engine's process."""
    scheduler, prefix, times = events.scheduler_of(llm), prompt_of(SHARED, f"{waiting} {turn}"), []
    schedule = scheduler.schedule

    def timed(*args: Any) -> Any:
        started = time.thread_time()
        step = schedule(*args)
        times.append(1000 * (time.thread_time() - started))
        return step

    names = [str(number) for number in range(waiting)]
    for name in names:
        events.add(name, prefix + prompt_of(OWN, name), 1, max_tokens=1)(llm, None)
    gc.freeze()  # or a collection of the whole queue falls into some step, on stock too
    scheduler.schedule = timed
    events.steps(STEPS)(llm, events.Done())
    scheduler.schedule = schedule
    llm.llm_engine.abort_request(names)
    events.play(llm, [])
    gc.unfreeze()
    return max(times)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--waiting", type=int, nargs="+", default=[1000, 10_000])
    parser.add_argument("--seats", type=int, default=256, help="the engine's --max-num-seqs")
    parser.add_argument("--turns", type=int, default=3)
    parser.add_argument("--json", action="store_true")
    options = parser.parse_args()
    sizes = {"max_num_seqs": options.seats, "max_num_batched_tokens": 2048}
    figures: dict[int, dict[str, spread.Spread]] = {count: {} for count in options.waiting}
    with tempfile.TemporaryDirectory() as folder, redirect_stdout(sys.stderr):
        model = Checkpoint.random(folder)
        for name, env in (("stock", STOCK), ("plugin", {})):
            with Engine(model, env, num_gpu_blocks_override=1024, **sizes) as engine:
                for count in options.waiting:
                    runs = (engine.run(slowest_step, count, n) for n in range(options.turns))
                    figures[count][name] = spread.spread(runs)
    rows = ([f"{count:,}", *map(spread.text, row.values())] for count, row in figures.items())
    table = spread.table("Slowest step, in ms", ["Waiting", "Stock", "Plugin"], rows)
    print(json.dumps(figures) if options.json else "\n".join(table))


if __name__ == "__main__":
    main()
