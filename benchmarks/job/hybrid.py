"""The six-shot exam on a tiny random Granite 4-H, whose KV blocks have 256 tokens."""

import argparse
import tempfile
from typing import Any

from tests.support.models import Checkpoint

from ..spread import Spread, ratio, spreads
from . import tasks
from .servers import PLUGIN, STOCK, MeteredServer, Pool

TASK = f"{tasks.CHOICES}, hybrid model"
_GRANITE = {
    "layer_types": ["mamba", "attention"],
    "mamba_n_heads": 4,
    "mamba_d_state": 16,
    "num_local_experts": 0,
    "shared_intermediate_size": 128,
}


def run(options: argparse.Namespace, tokenizer: Any) -> dict[str, Any]:
    exam = tasks.multiple_choice(options.questions, "measured")
    report: dict[int, dict[str, Any]] = {concurrency: {} for concurrency in options.concurrency}

    def warm(server: MeteredServer) -> None:
        tasks.multiple_choice(options.warm_up, "warm-up").run(server, max(options.concurrency))

    with tempfile.TemporaryDirectory() as model:
        Checkpoint.random(model, "granitemoehybrid", len(tokenizer), **_GRANITE)
        tokenizer.save_pretrained(model)
        with Pool(model, options.server_flags, 1, warm) as pool:
            for variant in (STOCK, PLUGIN):
                for concurrency, rows in report.items():
                    turns = range(options.long_repeats)
                    costs = [exam.run(pool.get(variant), concurrency)[0] for _ in turns]
                    rows[variant] = spreads(costs)
    return {TASK: report}


def ratios(report: dict[str, Any]) -> dict[str, Spread]:
    """At the concurrency at which the plugin does worst."""
    savings = (ratio(it[STOCK]["tokens"], it[PLUGIN]["tokens"]) for it in report[TASK].values())
    return {"hybrid_token_saving": min(savings, key=lambda figure: figure["median"])}
