"""What `verify` prints and draws."""

import json
import math
from collections.abc import Sequence
from pathlib import Path
from typing import Any

from .verdict import Case

_PROBLEMS_SHOWN = 12


def summarise(subject: dict[str, Any], cases: Sequence[Case]) -> dict[str, Any]:
    """The figures are the whole text's, except the largest error, which is over all cases."""
    whole = cases[0]
    worst = max(cases, key=lambda case: max(case.errors, default=0))
    largest = None
    if worst.errors:
        index = max(range(len(worst.errors)), key=worst.errors.__getitem__) + 1
        largest = {"nats": _finite(worst.errors[index - 1]), "case": worst.name}
        largest |= {"position": index, "token_id": worst.prompt[index]}
    return {
        "ok": not any(case.problems for case in cases),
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
    print(f"reference       {summary['reference']}")
    print(f"tokens          {summary['tokens']}")
    for name in ("log_likelihood", "perplexity"):
        ours, theirs = _number(summary[name], ".3f"), _number(summary[f"reference_{name}"], ".3f")
        print(f"{name.replace('_', '-'):15} {ours} (reference {theirs})")
    if error := summary["largest_error"]:
        place = f"position {error['position']}, token id {error['token_id']} ({error['case']})"
        print(f"largest error   {_number(error['nats'], '.2g')} nats at {place}")
    failed = [case for case in summary["cases"] if case["problems"]]
    for case in failed[:_PROBLEMS_SHOWN]:
        print(f"- {case['name']}: {'; '.join(case['problems'])}")
    total = len(summary["cases"])
    verdict = (
        f"FAIL: {len(failed)} of {total} differ from"
        if failed
        else f"PASS: {total} of {total} agree with"
    )
    print(f"{verdict} the reference (tolerance {summary['tolerance']} nats)")


def plot(cases: Sequence[Case], tolerance: float, path: Path) -> None:
    from matplotlib.figure import Figure

    figure = Figure(figsize=(9, 4), layout="constrained")
    axes = figure.subplots()
    for failed, colour, label in ((False, "tab:blue", "agree"), (True, "tab:red", "differ")):
        points = [p for c in cases if bool(c.problems) == failed for p in enumerate(c.errors, 1)]
        if points:
            places, errors = zip(*points, strict=True)
            axes.scatter(places, errors, s=4, color=colour, label=f"prompts that {label}")
    axes.axhline(tolerance, color="grey", linestyle="--", label="limit on the mean of 16 positions")
    axes.set(xlabel="position in the prompt", ylabel="error in the logprob (nats)")
    figure.legend(loc="outside upper center", ncols=3)
    with path.open("wb") as file:  # given a name without a suffix, matplotlib would add one
        figure.savefig(file, format=path.suffix[1:] or "png")


def _finite(value: float) -> float | None:
    return value if math.isfinite(value) else None


def _perplexity(log_likelihood: float, case: Case) -> float | None:
    mean = -log_likelihood / (len(case.prompt) - 1)
    return math.exp(mean) if mean < 700 else None


def _number(value: float | None, form: str) -> str:
    return "not finite" if value is None else format(value, form)
