"""`doctor`. It imports none of torch, vLLM and the bridge, so it cannot take the card."""

import importlib.metadata
import importlib.util
import json
import os
import sys
from collections.abc import Iterator
from typing import Any

from .. import settings
from ..plugin import compat

_DISTRIBUTIONS = ("vllm-gaudi-logprobs", "vllm", "vllm-gaudi", "torch", "habana-torch-plugin")
_MODULES = {
    "vllm": "vLLM",
    "vllm_gaudi": "vllm-gaudi",
    "habana_frameworks": "Intel's PyTorch bridge",
}
_GUIDE = "https://github.com/vllm-project/vllm-gaudi"


def run(as_json: bool) -> int:
    report: dict[str, Any] = {"versions": {}, "mode": None, "settings": None}
    report |= {"problems": [], "drift": []}
    try:
        _examine(report)
    except Exception as error:  # a broken installation is what this command is for
        report["problems"].append(f"The installation cannot be read ({error!r}). Reinstall it.")
    code = 1 if report["problems"] else 2 if report["drift"] else 0
    report = {"active": code == 0, **report}
    try:
        print(json.dumps(report, indent=2) if as_json else "\n".join(_lines(report)), flush=True)
    except BrokenPipeError:  # as with `| head`; Python would flush once more at exit
        os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())
    return code


def _examine(report: dict[str, Any]) -> None:
    lazy = os.environ.get("PT_HPU_LAZY_MODE", "").strip() not in ("", "0")
    report["mode"] = "lazy" if lazy else "eager"
    report["versions"] = {name: _version(name) for name in _DISTRIBUTIONS}
    problems = report["problems"]
    try:
        values = settings.parse(os.environ)
        in_force = (values.rows, values.max_host_mb, values.scorer)
        report["settings"] = dict(zip(settings.NAMES, in_force, strict=True))
        if values.scorer == "stock":
            problems.append(f"{settings.SCORER} is stock. Unset it.")
    except settings.SettingsError as error:
        problems.append(f"{error} Correct or unset it.")

    missing = [name for module, name in _MODULES.items() if not importlib.util.find_spec(module)]
    problems += [f"{name} is not installed in this Python. Follow {_GUIDE}." for name in missing]
    problems += _entry_point_problems()
    if not missing:
        report["drift"] = compat.drift()


def _entry_point_problems() -> Iterator[str]:
    def names(group: str, package: str) -> list[str]:
        points = importlib.metadata.entry_points(group=group)
        return [point.name for point in points if point.module == package]

    ours = names("vllm.general_plugins", "vllm_gaudi_logprobs")
    if not ours:
        yield "vLLM has no entry point for the plugin. Install the plugin with pip in this Python."
    allowed = os.environ.get("VLLM_PLUGINS")
    platform = names("vllm.platform_plugins", "vllm_gaudi")
    if not platform and importlib.util.find_spec("vllm_gaudi"):
        yield "vLLM has no entry point for vllm-gaudi. Install vllm-gaudi with pip in this Python."
    needed = platform + ours
    # vLLM splits the list at commas and keeps any spaces.
    if allowed is not None and (absent := [n for n in needed if n not in allowed.split(",")]):
        yield f"VLLM_PLUGINS leaves out {','.join(absent)}. Add that with no spaces, or unset it."


def _version(distribution: str) -> str | None:
    try:
        return importlib.metadata.version(distribution)
    except importlib.metadata.PackageNotFoundError:
        return None


def _lines(report: dict[str, Any]) -> Iterator[str]:
    facts = {**report["versions"], "execution mode": report["mode"], **(report["settings"] or {})}
    for name, value in facts.items():
        yield f"{name:38} {value or 'not installed'}"
    yield f"\n`vllm serve` would {'' if report['active'] else 'NOT '}use the plugin."
    for problem in report["problems"]:
        yield f"- {problem}"
    for seam in report["drift"]:
        yield f"- Drifted: {seam}."
    if report["drift"]:
        yield compat.REMEDY
