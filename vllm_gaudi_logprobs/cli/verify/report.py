"""What `verify` prints and draws."""

import json
import math
from collections.abc import Sequence
from pathlib import Path
from typing import Any

from ...plugin.wire.reuse_state import ReuseState
from .. import plots
from .verdict import Case

_PROBLEMS_SHOWN = 12
_NOT_CHECKED = {
    "server": "any server: without --url, only the scorer runs",
    "tile_edges": "lengths around some or all tile edges: the text is too short",
    "reuse": "reuse: the server was not seen to reuse a score, or the text is too short",
    "array_route": "the array route: it is off",
    "decoding": "decoding: `score --against` checks it",
    "quantization": (
        "what a quantization loses: `verify` compares a server with its own checkpoint, within "
        "a wide tolerance; `score --against` measures that"
    ),
}


def summarise(
    subject: dict[str, Any], cases: Sequence[Case], require_plugin: bool
) -> dict[str, Any]:
    """The figures are the whole text's, except the largest error, which is over all cases."""
    whole = cases[0]
    worst = max(cases, key=lambda case: max(case.errors, default=0))
    largest = None
    if worst.errors:
        index = worst.start + worst.errors.index(max(worst.errors)) + 1
        largest = {"nats": _finite(max(worst.errors)), "case": worst.name}
        largest |= {"position": index, "token_id": worst.prompt[index]}
    lacks_plugin = require_plugin and not (subject["plugin"] and subject["plugin"]["active"])
    return {
        "ok": not lacks_plugin and not any(case.problems for case in cases),
        **subject,
        "tokens": len(whole.prompt),
        "log_likelihood": _finite(whole.log_likelihood),
        "reference_log_likelihood": _finite(whole.reference_log_likelihood),
        "perplexity": _perplexity(whole.log_likelihood, whole),
        "reference_perplexity": _perplexity(whole.reference_log_likelihood, whole),
        "largest_error": largest,
        "cases": [{"name": case.name, "problems": list(case.problems)} for case in cases],
    }


def show(summary: dict[str, Any], as_json: bool) -> None:
    if as_json:
        print(json.dumps(summary, indent=2))
        return
    print(f"model           {summary['model']} on {summary['target']}")
    if summary["array_route"] is None:  # no server was asked
        print(f"scorer          {summary['plugin']['scorer']}")
    else:
        print(f"plugin          {_plugin(summary['plugin'])}")
        if reuse := summary["reuse"]:
            meanings = {state.label: state.value for state in ReuseState}
            print(f"reuse           {meanings.get(reuse['reason'], reuse['reason'])}")
        print(f"array route     {'checked' if summary['array_route'] else 'off'}")
    if summary["quantized"]:
        print(f"quantized       {', '.join(summary['quantized'])}")
    for check in summary["attention_checks"] or ():
        print(f"attention check {check['kind']}: {check['result']}")
    if summary["known_faults"] is None:
        print("known faults    unknown")
    for fault in summary["known_faults"] or ():
        print(f"KNOWN FAULT     {fault['fault']}: {fault['effect']}")
    print(f"reference       {summary['reference']}")
    print(f"tokens          {summary['tokens']}")
    for name in ("log_likelihood", "perplexity"):
        ours, theirs = _number(summary[name], ".3f"), _number(summary[f"reference_{name}"], ".3f")
        print(f"{name.replace('_', '-'):15} {ours} (reference {theirs})")
    if error := summary["largest_error"]:
        place = f"position {error['position']}, token id {error['token_id']} ({error['case']})"
        print(f"largest error   {_number(error['nats'], '.2g')} nats at {place}")
    for number, name in enumerate(summary["not_checked"]):
        print(f"{'' if number else 'not checked':15} {_NOT_CHECKED[name]}")
    failed = [case for case in summary["cases"] if case["problems"]]
    for case in failed[:_PROBLEMS_SHOWN]:
        print(f"- {case['name']}: {'; '.join(case['problems'])}")
    total = len(summary["cases"])
    if failed:
        verdict = f"FAIL: {len(failed)} of {total} differ from"
    elif summary["ok"]:
        verdict = f"PASS: {total} of {total} agree with"
    else:
        verdict = f"FAIL: the plugin is not active, although {total} of {total} agree with"
    print(f"{verdict} the reference (tolerance {summary['tolerance']} nats on average)")


def plot(cases: Sequence[Case], tolerance: float, path: Path) -> None:
    with plots.axes(path) as axes:
        for failed, colour, label in ((False, "tab:blue", "agree"), (True, "tab:red", "differ")):
            drawn = [case for case in cases if bool(case.problems) == failed]
            if points := [p for case in drawn for p in enumerate(case.errors, case.start + 1)]:
                places, errors = zip(*points, strict=True)
                axes.scatter(places, errors, s=4, color=colour, label=f"prompts that {label}")
        limit = "limit on the mean of 16 positions"
        axes.axhline(tolerance, color="grey", linestyle="--", label=limit)
        axes.set(xlabel="position in the prompt", ylabel="error in the logprob (nats)")


def _plugin(plugin: dict[str, Any] | None) -> str:
    if plugin is None:
        return "unknown: the server's /metrics does not tell"
    if not plugin["active"]:
        return "NOT active: the server's own code gave these numbers"
    return f"active, {plugin['scorer']} scorer, {plugin['rows_reused']} rows reused"


def _finite(value: float) -> float | None:
    return value if math.isfinite(value) else None


def _perplexity(log_likelihood: float, case: Case) -> float | None:
    mean = -log_likelihood / (len(case.prompt) - 1)
    return math.exp(mean) if mean < 700 else None


def _number(value: float | None, form: str) -> str:
    return "not finite" if value is None else format(value, form)
