"""The whole-job benchmark's report as Markdown."""

from typing import Any

from ..spread import Spread, headline, ratio, spread, table, text
from .servers import PLUGIN, PLUGIN_WITH_RECIPE, STOCK, STOCK_WITH_RECIPE

_BASELINES = {PLUGIN: STOCK, PLUGIN_WITH_RECIPE: STOCK_WITH_RECIPE}
_COUNTS = {
    "distinct_tokens": "Distinct tokens",
    "tokens": "Computed",
    "padded_tokens": "After padding",
    "forwards": "Forwards",
}
_MEBIBYTES = {
    "size_bytes": "Its size, MiB",
    "api_extra_bytes": "API server, MiB",
    "worker_extra_bytes": "Engine and worker, MiB",
}
_EXAMS = {
    "": "Six-shot",
    "recipe_": "Six-shot with the recipe",
    "zero_shot_": "Zero-shot",
    "zero_shot_recipe_": "Zero-shot with the recipe",
}
_OF_AN_EXAM = {
    "token_saving": "tokens computed: stock / plugin",
    "padded_token_saving": "tokens after padding: stock / plugin",
    "padded_over_distinct": "the plugin's tokens: after padding / distinct",
    "job_speedup": "wall time: stock / plugin",
}
_MEANINGS = {
    **{
        prefix + key: f"{exam}, {meaning}"
        for prefix, exam in _EXAMS.items()
        for key, meaning in _OF_AN_EXAM.items()
    },
    "hybrid_token_saving": "Six-shot on a hybrid model, tokens computed: stock / plugin",
    "unshared_time_ratio": "Perplexity, wall time: with reuse / without",
    "choices_changed": "Choices that differ from stock's, beyond near-ties",
    "array_cpu_saving": "API server's CPU time: `/v1/completions` / arrays",
    "array_byte_saving": "Bytes on the wire: `/v1/completions` / arrays",
    "memory_over_arrays": "API server's memory / the arrays' size",
    "memory_over_large_arrays": "The same, for the large result",
    "slowest_health_seconds": "Seconds for the slowest `/health` while the large result goes out",
    "time_at_10x_entries": "Time: the large result / a tenth of it",
    "api_cpu_at_10x_entries": "The same, for the API server's CPU time",
    "memory_at_10x_entries": "The same, for the API server's memory",
    "object_cpu_us_per_entry": "One entry on `/v1/completions`: µs of the API server's CPU time",
    "object_memory_per_entry": "One entry on `/v1/completions`: bytes of the API server's memory",
    "object_wire_bytes_per_entry": "One entry on `/v1/completions`: bytes on the wire",
    "memory_over_budget": "API server's memory with idle clients / the budget",
    "memory_over_result": "API server's memory / a large result's size",
    "worker_memory_over_result": "The same, for the engine and worker",
    "memory_over_bad_body": "API server's memory / a bad body's size",
}


def show(report: dict[str, Any]) -> str:
    lines = [", ".join(f"{name} {value}" for name, value in report["conditions"].items())]
    if tasks := report.get("lm-eval", {}) | report.get("hybrid", {}):
        lines += _jobs(tasks, report["conditions"]["concurrency"])
    lines += _arrays(report.get("arrays", {})) + _memory(report.get("memory", {}))
    return "\n".join(lines + headline(report["ranges"], _MEANINGS))


def _jobs(tasks: dict[str, Any], concurrencies: list[int]) -> list[str]:
    counts, times = [], []
    for task, runs in tasks.items():
        for server in next(iter(runs.values())):
            rows = [servers[server] for servers in runs.values()]  # one for each concurrency
            merged = (spread(n for row in rows for n in row[field]["runs"]) for field in _COUNTS)
            counts.append([task, server, *map(_count, merged)])
            times.append([task, server, *(text(row["seconds"]) for row in rows)])
            if stock := _BASELINES.get(server):
                ratios = (ratio(r[stock]["seconds"], r[server]["seconds"]) for r in runs.values())
                times.append([task, "*stock / plugin*", *map(text, ratios)])
    columns = [f"Concurrency {concurrency}" for concurrency in concurrencies]
    return [
        *table("Counts, over all runs", ["Task", "Server", *_COUNTS.values()], counts),
        *table("Wall time in seconds", ["Task", "Server", *columns], times),
    ]


def _count(figure: Spread) -> str:
    low, high = figure["min"], figure["max"]
    return f"{low:,}" if low == high else f"{low:,} to {high:,}"


def _arrays(cases: dict[str, Any]) -> list[str]:
    header = ["Request", "Seconds", "API server's CPU, s", "API server, MiB", "On the wire, MiB"]
    rows = (
        [
            case,
            *(text(row[field]) for field in ("seconds", "api_cpu_seconds")),
            *(_mebibytes(row[field]) for field in ("api_extra_bytes", "wire_bytes")),
        ]
        for case, row in cases.items()
    )
    return table("Arrays", header, rows)


def _memory(cases: dict[str, Any]) -> list[str]:
    rows = ([case, *(_mebibytes(row[f]) for f in _MEBIBYTES)] for case, row in cases.items())
    return table("Rise in peak memory", ["Case", *_MEBIBYTES.values()], rows)


def _mebibytes(figure: Spread) -> str:
    return text(spread(run / 2**20 for run in figure["runs"]))
