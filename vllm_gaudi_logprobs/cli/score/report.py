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
from . import verdict
from .outcomes import Array
from .totals import EDGES

_BINS_TO_A_BAR = 25
_FAILURES_SHOWN = 5


def show(summary: dict[str, Any], as_json: bool) -> None:
    if as_json:
        print(json.dumps(finite(summary), indent=2))
        return
    for name, value in _lines(summary):
        print(printable(f"{name:16} {value}"))
    if summary.get("max_kl") or summary.get("max_document_kl"):
        print(printable(_verdict(summary)))


def _verdict(summary: dict[str, Any]) -> str:
    max_kl, max_document_kl = summary["max_kl"], summary["max_document_kl"]
    passed = []
    if max_kl:
        decoding = "is" if summary["decoding_kl"] is None else "and the decoding KL are"
        passed.append(f"the mean KL {decoding} within {max_kl:g} nats")
    if max_document_kl:
        passed.append(f"each document's KL is within {max_document_kl:g} nats")
    word, reasons = ("PASS", passed) if summary["ok"] else ("FAIL", list(verdict.failures(summary)))
    line = f"{word}: {', and '.join(reasons)}, over {_coverage(summary)}"
    if max_kl and abs(summary["kl"] - max_kl) < 2 * (summary["kl_standard_error"] or 0):
        line += "; the limit is within two standard errors of the mean, so score more documents"
    if "anything" in summary["not_checked"]:
        line += "; but the server was compared with itself"
    return line


def _what_ran(summary: dict[str, Any]) -> Iterator[tuple[str, str]]:
    """For the report and for the plot's caption."""
    yield "model", f"{_model(summary, summary['model'])} ({summary['route']})"
    if "reference" in summary:
        saved = f", saved {summary['reference_date']}" if summary["reference_date"] else ""
        yield "reference", _model(summary, summary["reference"], "reference_") + saved
    versions = summary["versions"] or {}
    software = f"plugin {versions.get('plugin') or 'of unknown version'}"
    if summary["url"]:
        state = {True: "active", False: "NOT active", None: "unknown whether it is active"}
        software += f", {state[summary['plugin_active']]}"
        software = f"vLLM {versions.get('vllm') or 'of unknown version'}; {software}"
    yield "versions", software
    yield "date", summary["date"] or "unknown"
    part = f"at most the first {summary['limit']:,} documents, " if summary["limit"] else ""
    yield "corpus", f"{part}sha256 {summary['corpus_sha256']}"


def _model(summary: dict[str, Any], name: str, prefix: str = "") -> str:
    checkpoint, url = summary[f"{prefix}checkpoint"], summary[f"{prefix}url"]
    source = "" if checkpoint == name else f", from {checkpoint}"
    return name + source + (f", on {url}" if url else "")


def _faults(label: str, faults: list[dict[str, str]] | None) -> Iterator[tuple[str, str]]:
    if faults is None:
        yield f"{label.lower()}s", "unknown"
    for fault in faults or ():
        yield label, f"{fault['fault']}: {fault['effect']}"


def _coverage(summary: dict[str, Any]) -> str:
    mass = f"{summary['covered_mass']:.1%} of the reference's mass"
    return f"the saved top {summary['reference_top']}, which cover {mass}"


def _lines(summary: dict[str, Any]) -> Iterator[tuple[str, str]]:
    yield from _what_ran(summary)
    yield from _faults("KNOWN FAULT", summary["known_faults"])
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
    yield from _faults("REFERENCE FAULT", summary["reference_known_faults"])
    ratio, saved = _with_error(summary, "perplexity_ratio"), summary["reference_perplexity"]
    yield "perplexity ratio", f"{ratio}, to the reference's {saved:.4f}"
    error = f" +/- {summary['kl_standard_error']:.2g}" if summary["kl_standard_error"] else ""
    yield "mean KL", f"{summary['kl']:.4g}{error} nats, a lower bound from {_coverage(summary)}"
    percentiles = summary["kl_percentiles"].items()
    yield "KL percentiles", ", ".join(f"{name}%: {value:.3g}" for name, value in percentiles)
    yield "top-1 agreement", f"{summary['top1_agreement']:.2%}"
    if worst := summary["worst_decoding"]:
        prefixes = f"after prefixes of up to {summary['longest_prefix']:,} tokens"
        yield "decoding KL", f"{summary['decoding_kl']:.4g} nats, {prefixes}"
        case = f"{worst['id']}, after {worst['prefix_tokens']:,} tokens"
        case += ", among others" if worst["together"] else ", alone"
        yield "worst decoding", f"{case}: {worst['error'] or format(worst['kl'], '.3g')}"
    if other := summary["template_difference"]:
        texts = f"{other['text']!r}, where the reference has {other['reference_text']!r}"
        yield (
            "OTHER TEMPLATE",
            f"{'a question' if other['id'] is None else other['id']} has {texts}",
        )
    for place, worst in enumerate(summary["worst_documents"]):
        line = f"{worst['id']}: KL {worst['kl']:.3g} over {worst['tokens']:,} tokens: "
        yield "" if place else "worst documents", line + worst["text"]
    for place, worst in enumerate(summary["worst_tokens"]):
        line = f"{worst['id']}, token {worst['position']:,}: KL {worst['kl']:.3g}: "
        line += f"{worst['context']}[[{worst['token']}]]{worst['after']}"
        yield "" if place else "worst tokens", line
    for place, name in enumerate(summary["not_checked"]):
        yield "" if place else "NOT CHECKED", verdict.NOT_CHECKED[name]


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
    caption = [f"{name}: {value}" for name, value in _what_ran(summary)]
    if summary["decoding_kl"] is not None:
        caption.append(f"decoding KL: {summary['decoding_kl']:.3g}")
    if summary["not_checked"]:
        caption.append(f"not checked: {', '.join(summary['not_checked'])}")
    with plots.axes(options.plot, caption) as axes:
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


def finite(value: Any) -> Any:
    """JSON has no infinity."""
    if isinstance(value, dict):
        return {name: finite(item) for name, item in value.items()}
    if isinstance(value, list):
        return [finite(item) for item in value]
    return None if isinstance(value, float) and not math.isfinite(value) else value
