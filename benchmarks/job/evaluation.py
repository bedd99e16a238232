"""lm-eval against stock, the plugin without reuse, and the plugin."""

import argparse
import collections
import itertools
from typing import Any

from ..spread import Spread, ratio, spread, spreads
from . import agreement, tasks
from .servers import NO_REUSE, PLUGIN, STOCK, VARIANTS, MeteredServer, Pool, progress
from .tasks import CHOICES, PERPLEXITY


def run(options: argparse.Namespace, tokenizer: Any) -> dict[str, Any]:
    exam = tasks.multiple_choice(options.questions, "measured")
    prose = tasks.perplexity(tokenizer, options.windows, options.window, "measured")
    rehearsals = [
        tasks.multiple_choice(options.warm_up, "warm-up"),
        tasks.perplexity(tokenizer, 4 * options.warm_up, options.window, "warm-up"),
    ]

    def warm(server: MeteredServer) -> None:
        for task in rehearsals:
            task.run(server, max(options.concurrency))

    def due(variant: str, turn: int) -> list[tasks.Task]:
        """Only the two that should be level on perplexity need many turns to tell them apart."""
        prose_turns = options.long_repeats if variant == STOCK else options.repeats
        return [prose] * (turn < prose_turns) + [exam] * (turn < options.long_repeats)

    costs, answers = collections.defaultdict(list), collections.defaultdict(list)
    with Pool(options.model, options.server_flags, options.servers, warm) as pool:
        for turn in range(options.repeats):
            order = list(VARIANTS)[:: -1 if turn % 2 else 1]  # so that none is always the first
            runs = [(v, t, c) for v in order for t in due(v, turn) for c in options.concurrency]
            if options.servers >= len(VARIANTS):
                # Where no restart is needed, the runs that are compared follow each other.
                runs.sort(key=lambda run: (run[1].name, run[2]))
            for variant, task, concurrency in runs:
                cost, answer = task.run(pool.get(variant), concurrency)
                progress(f"{variant}: {task.name} at {concurrency}, {cost['seconds']:.1f} s")
                costs[task.name, concurrency, variant].append(cost)
                answers[task.name, concurrency, variant].append(answer)

    report: dict[str, Any] = {CHOICES: {}, PERPLEXITY: {}}
    for name, concurrency, variant in itertools.product(report, options.concurrency, VARIANTS):
        compare = agreement.of_choices if name == CHOICES else agreement.of_perplexity
        expected = answers[name, concurrency, STOCK][0]
        checks = [compare(answer, expected) for answer in answers[name, concurrency, variant]]
        row = spreads(costs[name, concurrency, variant]) | spreads(checks)
        report[name].setdefault(concurrency, {})[variant] = row
    return report


def ratios(report: dict[str, Any]) -> dict[str, Spread]:
    """Each figure is that of the concurrency at which the plugin does worst."""
    exams, prose = report[CHOICES].values(), report[PERPLEXITY].values()

    def saving(field: str) -> Spread:
        found = (ratio(rows[STOCK][field], rows[PLUGIN][field]) for rows in exams)
        return min(found, key=lambda figure: figure["median"])

    overheads = (ratio(rows[PLUGIN]["seconds"], rows[NO_REUSE]["seconds"]) for rows in prose)
    changed = (row["changed_beyond_near_ties"]["max"] for rows in exams for row in rows.values())
    return {
        "token_saving": saving("tokens"),
        "padded_token_saving": saving("padded_tokens"),
        "job_speedup": saving("seconds"),
        "unshared_time_ratio": max(overheads, key=lambda figure: figure["median"]),
        "choices_changed": spread([max(changed)]),
    }
