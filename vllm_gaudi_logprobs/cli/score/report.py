"""What `score` prints and draws."""

import json
import math
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import numpy as np

from .. import plots
from ..errors import printable
from .scores import Array
from .totals import EDGES

_BINS_TO_A_BAR = 25


def show(summary: dict[str, Any], max_kl: float | None, as_json: bool) -> None:
    if as_json:
        print(json.dumps(_finite(summary), indent=2))
        return
    for name, value in _lines(summary):
        print(printable(f"{name:16} {value}"))
    if max_kl is not None:
        verdict = "PASS: the mean KL is within" if summary["ok"] else "FAIL: the mean KL is above"
        print(f"{verdict} {max_kl:g} nats")


def _lines(summary: dict[str, Any]) -> Iterator[tuple[str, str]]:
    skipped, error = summary["skipped_documents"], summary["perplexity_standard_error"]
    yield "model", f"{summary['model']} ({summary['route']})"
    yield "window", f"{summary['window']:,} tokens, stride {summary['stride']:,}"
    yield "documents", f"{summary['documents']:,} scored, {skipped:,} skipped as empty or one token"
    yield "tokens", f"{summary['tokens']:,}"
    yield "log-likelihood", f"{summary['log_likelihood']:,.3f}"
    yield "perplexity", f"{summary['perplexity']:.4f}" + (f" +/- {error:.4f}" if error else "")
    yield "bits per byte", f"{summary['bits_per_byte']:.4f}"
    if "kl" not in summary:
        return
    yield "reference", f"{summary['reference']}, perplexity {summary['reference_perplexity']:.4f}"
    yield "perplexity ratio", f"{summary['perplexity_ratio']:.4f}"
    covered = f"the saved ids cover {summary['covered_mass']:.1%} of the reference's mass"
    yield "mean KL", f"{summary['kl']:.4g} nats, a lower bound: {covered}"
    percentiles = summary["kl_percentiles"].items()
    yield "KL percentiles", ", ".join(f"{name}%: {value:.3g}" for name, value in percentiles)
    yield "top-1 agreement", f"{summary['top1_agreement']:.2%}"
    for place, worst in enumerate(summary["worst_documents"]):
        line = f"KL {worst['kl']:.3g} in {worst['tokens']:,} tokens of {worst['id']}: "
        yield "" if place else "worst documents", line + worst["text"]


def plot(counts: Array, summary: dict[str, Any], path: Path) -> None:
    bars = counts[1:-1].reshape(-1, _BINS_TO_A_BAR).sum(-1)
    bars[[0, -1]] += counts[[0, -1]]
    edges, (used,) = EDGES[::_BINS_TO_A_BAR], np.nonzero(bars)
    with plots.axes(path) as axes:
        axes.stairs(bars, edges, fill=True, label="tokens")
        marks = ("mean", summary["kl"], "--"), ("99%", summary["kl_percentiles"]["99"], ":")
        for name, value, style in marks:
            if 0 < value < math.inf:
                axes.axvline(value, color="black", linestyle=style, label=f"{name}: {value:.3g}")
        axes.set(xscale="log", xlim=(edges[used[0]] / 2, edges[used[-1] + 1] * 2), ylabel="tokens")
        axes.set_xlabel(
            "KL from the reference at a token (nats, a lower bound; 1e-8 stands for less too)"
        )


def _finite(value: Any) -> Any:
    """JSON has no infinity."""
    if isinstance(value, dict):
        return {name: _finite(item) for name, item in value.items()}
    if isinstance(value, list):
        return [_finite(item) for item in value]
    return None if isinstance(value, float) and not math.isfinite(value) else value
