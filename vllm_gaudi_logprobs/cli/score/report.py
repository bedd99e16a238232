"""What `score` prints and draws."""

import json
import math
import textwrap
from argparse import Namespace
from collections.abc import Iterator
from typing import Any

import numpy as np

from .. import plots
from ..errors import printable
from .outcomes import Array
from .totals import EDGES

_BINS_TO_A_BAR = 25
_FAILURES_SHOWN = 5


def show(summary: dict[str, Any], max_kl: float | None, as_json: bool) -> None:
    if as_json:
        print(json.dumps(_finite(summary), indent=2))
        return
    for name, value in _lines(summary):
        print(printable(f"{name:16} {value}"))
    if max_kl is not None:
        print(_verdict(summary, max_kl))


def _verdict(summary: dict[str, Any], max_kl: float) -> str:
    if lost := summary["lost_documents"]:
        return f"FAIL: this model gave no scores for {lost:,} document(s) that the reference scored"
    verdict = "PASS: the mean KL is within" if summary["ok"] else "FAIL: the mean KL is above"
    return f"{verdict} {max_kl:g} nats, over {_coverage(summary)}"


def _coverage(summary: dict[str, Any]) -> str:
    mass = f"{summary['covered_mass']:.1%} of the reference's mass"
    return f"the saved top {summary['reference_top']}, which cover {mass}"


def _lines(summary: dict[str, Any]) -> Iterator[tuple[str, str]]:
    yield "model", f"{summary['model']} ({summary['route']})"
    for fault in summary["known_faults"]:
        yield "KNOWN FAULT", f"{fault['fault']}: {fault['effect']}"
    yield "window", f"{summary['window']:,} tokens, stride {summary['stride']:,}"
    skipped, failed = summary["skipped_documents"], summary["failed_documents"]
    counts = f"{summary['documents']:,} scored, {skipped:,} skipped with nothing to score"
    yield "documents", counts + (f", {len(failed):,} failed" if failed else "")
    for place, document in enumerate(failed[:_FAILURES_SHOWN]):
        yield "" if place else "failed documents", f"{document['id']}: {document['error']}"
    if len(failed) > _FAILURES_SHOWN:
        yield "", "and more, which --json lists"
    yield "tokens", f"{summary['tokens']:,}"
    yield "log-likelihood", f"{summary['log_likelihood']:,.3f}"
    yield "perplexity", _with_error(summary, "perplexity")
    if summary["bits_per_byte"] is not None:
        yield "bits per byte", f"{summary['bits_per_byte']:.4f}"
    if "kl" not in summary:
        return
    yield "reference", f"{summary['reference']}, perplexity {summary['reference_perplexity']:.4f}"
    for fault in summary["reference_known_faults"] or ():
        yield "REFERENCE FAULT", f"{fault['fault']}: {fault['effect']}"
    yield "perplexity ratio", _with_error(summary, "perplexity_ratio")
    error = f" +/- {summary['kl_standard_error']:.2g}" if summary["kl_standard_error"] else ""
    yield "mean KL", f"{summary['kl']:.4g}{error} nats, a lower bound from {_coverage(summary)}"
    percentiles = summary["kl_percentiles"].items()
    yield "KL percentiles", ", ".join(f"{name}%: {value:.3g}" for name, value in percentiles)
    yield "top-1 agreement", f"{summary['top1_agreement']:.2%}"
    for place, worst in enumerate(summary["worst_documents"]):
        line = f"{worst['id']}: KL {worst['kl']:.3g} over {worst['tokens']:,} tokens: "
        yield "" if place else "worst documents", line + worst["text"]
    for place, worst in enumerate(summary["worst_tokens"]):
        line = f"{worst['id']}, token {worst['position']:,}: KL {worst['kl']:.3g}: "
        line += f"{worst['context']}[[{worst['token']}]]{worst['after']}"
        yield "" if place else "worst tokens", line


def _with_error(summary: dict[str, Any], name: str) -> str:
    error = summary[f"{name}_standard_error"]
    return f"{summary[name]:.4f}" + (f" +/- {error:.4f}" if error else "")


def plot(counts: Array, summary: dict[str, Any], options: Namespace) -> None:
    bars = counts[1:-1].reshape(-1, _BINS_TO_A_BAR).sum(-1)
    bars[[0, -1]] += counts[[0, -1]]
    edges, (used,) = EDGES[::_BINS_TO_A_BAR], np.nonzero(bars)
    shown = [edges[used[0]], edges[used[-1] + 1]]
    # A quantized model is often served under its original's name, so the folder is named too.
    title = f"{summary['model']} against {summary['reference']} (saved in {options.against})"
    with plots.axes(options.plot) as axes:
        axes.stairs(bars, edges, fill=True)
        for name, value, colour, style in (
            ("mean", summary["kl"], "black", "--"),
            ("99th percentile", summary["kl_percentiles"]["99"], "black", ":"),
            ("limit on the mean (--max-kl)", options.max_kl, "tab:red", "-"),
        ):
            if value is not None:
                shown += [value] * (0 < value < math.inf)
                axes.axvline(value, color=colour, linestyle=style, label=f"{name}: {value:.3g}")
        axes.set(xscale="log", xlim=(min(shown) / 2, max(shown) * 2))
        axes.set(xlabel="KL divergence at a token (nats)", ylabel="Number of tokens")
        axes.set_title(textwrap.fill(printable(title), 100), fontsize="medium", parse_math=False)


def _finite(value: Any) -> Any:
    """JSON has no infinity."""
    if isinstance(value, dict):
        return {name: _finite(item) for name, item in value.items()}
    if isinstance(value, list):
        return [_finite(item) for item in value]
    return None if isinstance(value, float) and not math.isfinite(value) else value
