"""What the plugin adds to start-up, and to a step of unscored decoding, beside stock.

    python benchmarks/overhead.py

It needs vllm-gaudi. The plugin adds only host work to such a step, which is the same for any model.
So a tiny random model serves by default, where that work stands out; --model takes a real one.
"""

import argparse
import gc
import json
import statistics
import subprocess
import sys
import tempfile
import time
from contextlib import ExitStack, redirect_stdout
from pathlib import Path
from types import SimpleNamespace
from typing import Any

sys.path.insert(0, str(Path(__file__).resolve().parents[1]))  # the engines are the test suite's

from benchmarks import spread
from tests.runner import events
from tests.runner.environment import STOCK, environment
from tests.runner.harness import DEFAULTS, Engine
from tests.support.models import Checkpoint, prompt_of

STEPS = 24
SIDES = {"stock": STOCK, "plugin": {}}
START = """
import json, sys, time
from vllm import LLM
started = time.process_time()
LLM(**json.loads(sys.argv[1]))
print("seconds:", time.process_time() - started)
"""


def start_up(model: str, env: dict[str, str]) -> float:
    """CPU seconds for an engine in a new process, after vLLM's import and without warm-up."""
    command = [
        sys.executable,
        "-c",
        START,
        json.dumps({"model": model, **DEFAULTS, "max_model_len": 128}),
    ]
    variables = environment(VLLM_ENABLE_V1_MULTIPROCESSING="0", **env)
    printed = subprocess.run(command, env=variables, capture_output=True, text=True, check=True)
    return float(printed.stdout.rpartition("seconds:")[2].split()[0])


def decoding_step(llm: Any, batch: int) -> float:
    """The median step, in milliseconds of CPU time. It runs in the engine's process."""
    names, times = [str(number) for number in range(batch)], []
    for name in names:
        events.add(name, prompt_of(4, name), None, max_tokens=100)(llm, None)
    events.until_decoding(names[-1])(llm, events.Done())
    gc.collect()
    for _ in range(STEPS):
        started = time.process_time()
        llm.llm_engine.step()
        times.append(1000 * (time.process_time() - started))
    llm.llm_engine.abort_request(names)
    events.play(llm, [])
    return statistics.median(times)


def compare(runs: list[dict[str, float]]) -> dict[str, spread.Spread]:
    return spread.spreads([run | {"added": run["plugin"] - run["stock"]} for run in runs])


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--model", help="default: a tiny random one")
    parser.add_argument("--batches", type=int, nargs="+", default=[1, 32, 256])
    parser.add_argument("--repeats", type=int, default=5, help="of each batch")
    parser.add_argument("--starts", type=int, default=3, help="start-ups of each side")
    parser.add_argument("--json", action="store_true")
    options, figures = parser.parse_args(), {}
    seats = max(options.batches)
    sizes = {"max_num_seqs": seats, "num_gpu_blocks_override": seats + 2, "max_model_len": 128}
    with ExitStack() as stack, redirect_stdout(sys.stderr):
        path = (
            options.model
            or Checkpoint.random(stack.enter_context(tempfile.TemporaryDirectory())).path
        )
        if runs := [
            {side: start_up(path, env) for side, env in SIDES.items()}
            for _ in range(options.starts)
        ]:
            figures["Start-up, in seconds"] = compare(runs)
        model = SimpleNamespace(path=path)
        engines = {
            side: stack.enter_context(Engine(model, env, **sizes)) for side, env in SIDES.items()
        }
        for batch in options.batches:
            runs = [
                {side: it.run(decoding_step, batch) for side, it in engines.items()}
                for _ in range(options.repeats)
            ]
            figures[f"A step of {batch} decodes, in ms"] = compare(runs)
    rows = ([name, *map(spread.text, row.values())] for name, row in figures.items())
    table = spread.table("CPU time", ["", "Stock", "Plugin", "Added"], rows)
    print(json.dumps(figures) if options.json else "\n".join(table))


if __name__ == "__main__":
    main()
