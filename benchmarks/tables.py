"""The scoring benchmark's report as text and as a plot."""

from typing import Any

from spread import spread, text

_COLUMNS = {
    "seconds": "{} s",
    "seconds_after_matmul": "{} s after the matmul",
    "peak_bytes": "{:,} bytes at peak",
    "shapes": "{} head shapes for 40 lengths",
    "bytes_sent": "{:,} bytes sent at TP 2",
}


def show(report: dict[str, Any]) -> str:
    tables = {f"One long prompt, k = {k}": rows for k, rows in report["long"].items()}
    count = report["conditions"]["tokens"] // 64
    tables |= {
        f"{count} prompts of 31 tokens, k = {k}": rows for k, rows in report["short"].items()
    }
    tables |= {f"{n} rows, k = 20": rows for n, rows in report["lengths"].items()}
    tables |= {"Counts, k = 20": report["counts"], "Tile sizes, k = 20": report["tile_sizes"]}
    lines = [", ".join(f"{name} {value}" for name, value in report["conditions"].items())]
    for title, rows in tables.items():
        lines += ["", title] if rows else []
        for name, row in rows.items():
            cells = [f"{_cell(row, field):>34}" for field in _COLUMNS if field in row]
            lines.append(f"  {name:20}{' '.join(cells)}")
    lines += ["", *(f"{name:22}{text(figure)}" for name, figure in report["ranges"].items())]
    return "\n".join(lines)


def _cell(row: dict[str, Any], field: str) -> str:
    runs = row.get(f"{field}_runs")
    return _COLUMNS[field].format(text(spread(runs)) if runs else row[field])


def plot(report: dict[str, Any], path: str) -> None:
    from matplotlib.figure import Figure

    figure = Figure(figsize=(9, 3.6), layout="constrained")
    lengths, conditions = report["lengths"], report["conditions"]
    panels = [("seconds", 1, "time (s)"), ("peak_bytes", 2**20, "peak scoring memory (MiB)")]
    for axes, (field, unit, label) in zip(figure.subplots(1, 2), panels, strict=True):
        for name in next(iter(lengths.values())):
            points = {int(n): run[name][field] / unit for n, run in lengths.items() if name in run}
            axes.loglog(list(points), list(points.values()), "o-", label=name)
        axes.set(xlabel="prompt length (tokens)", ylabel=label)
        axes.grid(alpha=0.3, which="both")
        axes.legend()
    device, tokens = conditions["device"].upper(), conditions["tokens"]
    figure.suptitle(f"Measured on a {device}: k = 20, steps of up to {tokens} tokens")
    figure.savefig(path)
