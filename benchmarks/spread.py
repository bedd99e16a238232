"""Repeated measurements, as a median with its range."""

import statistics
from collections.abc import Iterable, Sequence
from typing import TypedDict


class Spread(TypedDict):
    median: float
    min: float
    max: float
    runs: list[float]


def spread(values: Iterable[float]) -> Spread:
    runs = list(values)
    return Spread(median=statistics.median(runs), min=min(runs), max=max(runs), runs=runs)


def spreads(rows: Sequence[dict[str, float]]) -> dict[str, Spread]:
    return {field: spread(row[field] for row in rows) for field in rows[0]}


def ratio(above: Spread, below: Spread) -> Spread:
    """Divides the runs of one turn by each other, so that a drift in the host's speed cancels."""
    return spread(a / b for a, b in zip(above["runs"], below["runs"], strict=True))


def text(figure: Spread) -> str:
    median, low, high = (_number(figure[name]) for name in ("median", "min", "max"))
    return median if low == high else f"{median} ({low} to {high})"


def _number(value: float) -> str:
    return f"{value:,.0f}" if value >= 1000 else f"{value:.4g}"
