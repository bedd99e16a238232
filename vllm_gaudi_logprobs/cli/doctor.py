"""`doctor`. It imports none of torch, vLLM and the bridge, so it cannot take the card."""

import importlib.metadata
import importlib.util
import json
import os
import shlex
from collections import Counter
from collections.abc import Iterator
from dataclasses import astuple
from typing import Any

from .. import settings
from ..plugin.arrays.feature import ARRAYS
from ..plugin.core.feature import CORE
from ..plugin.install import FEATURES, WORKAROUNDS
from ..plugin.patching import plan
from ..plugin.patching.plan import State
from ..plugin.wire import array_route
from ..version import __version__
from .errors import print_if_possible

_DISTRIBUTIONS = ("vllm", "vllm-gaudi", "torch", "habana-torch-plugin")
_MODULES = {
    "vllm": "vLLM",
    "vllm_gaudi": "vllm-gaudi",
    "habana_frameworks": "Intel's PyTorch bridge",
}
_GUIDE = "https://github.com/vllm-project/vllm-gaudi"
_RUST = (
    "VLLM_USE_RUST_FRONTEND is set. Prompts are still scored by the plugin, but that front end has "
    f"no limit on entries ({settings.MAX_ENTRIES}), none of the plugin's metrics and no array "
    "route, and only the log names a failure's cause. Unset it to have them"
)


def run(as_json: bool, is_verbose: bool) -> int:
    report: dict[str, Any] = {"versions": {}, "mode": None, "settings": None}
    report |= {"problems": [], "drift": [], "warnings": [], "array_route": None}
    report |= {"workarounds": [], "patches": []}
    try:
        _examine(report)
    except Exception as error:  # a broken installation is what this command is for
        report["problems"].append(f"The installation cannot be read ({error!r}). Reinstall it.")
    code = 1 if report["problems"] else 2 if report["drift"] else 0
    report = {"active": code == 0, **report}
    text = json.dumps(report, indent=2) if as_json else "\n".join(_lines(report, is_verbose))
    print_if_possible(f"{text}\n")
    return code


def _examine(report: dict[str, Any]) -> None:
    lazy = os.environ.get("PT_HPU_LAZY_MODE", "").strip() not in ("", "0")
    report["mode"] = "lazy" if lazy else "eager"
    report["versions"] = {"vllm-gaudi-logprobs": __version__}
    report["versions"] |= {name: _version(name) for name in _DISTRIBUTIONS}
    report["warnings"] += settings.misspelt(os.environ)
    problems, values = report["problems"], settings.Settings()
    try:
        values = settings.parse(os.environ)
        report["settings"] = dict(zip(settings.NAMES, astuple(values), strict=True))
        plan.check_names(FEATURES, values)
        if values.scorer == "stock":
            problems.append(f"{settings.SCORER} is stock. Unset it.")
    except settings.SettingsError as error:
        problems.append(f"{error} Correct or unset it.")

    missing = [name for module, name in _MODULES.items() if not importlib.util.find_spec(module)]
    problems += [f"{name} is not installed in this Python. Follow {_GUIDE}." for name in missing]
    _examine_entry_points(report)
    verdicts = {} if missing else plan.decide(FEATURES, values)
    report["drift"] = verdicts[CORE].reasons if verdicts else []
    if problems or report["drift"]:
        verdicts = {}  # nothing is patched
    for feature, verdict in verdicts.items():
        if verdict.state is State.DRIFTED:
            report["warnings"].append(verdict.describe_drift(feature))
    states = {it: verdicts[it].state.value if verdicts else "the plugin is off" for it in FEATURES}
    in_use = [it for it in FEATURES if states[it] == State.ON.value]
    for name, it in WORKAROUNDS.items():
        facts = {"symptom": it.without, "releases": it.releases, "upstream": it.upstream}
        report["workarounds"].append(
            {"name": name, "on": it in in_use, "state": states[it], **facts}
        )
    report["patches"] = [
        {"target": f"{patch.place}.{patch.attribute}", "by": it.name, "purpose": patch.purpose}
        for it in in_use
        for patch in it.patches
    ]
    if array_route.uses_rust_front_end():
        report["warnings"].append(_RUST)
    if report["array_route"] and (ARRAYS not in in_use or array_route.uses_rust_front_end()):
        report["array_route"]["on"] = False


def _examine_entry_points(report: dict[str, Any]) -> None:
    installed = importlib.metadata.entry_points()
    points = [
        point
        for group in sorted(installed.groups)
        if group.startswith("vllm.")
        for point in installed.select(group=group)
    ]

    def names(package: str, *kinds: str) -> list[str]:
        return [
            point.name
            for kind in kinds
            for point in points
            if (point.group, point.module.split(".")[0]) == (f"vllm.{kind}_plugins", package)
        ]

    problems, ours = report["problems"], names("vllm_gaudi_logprobs", "general")
    if not ours:
        problems.append(
            "vLLM has no entry point for the plugin. Install the plugin with pip in this Python."
        )
    platform = names("vllm_gaudi", "platform")
    if not platform and importlib.util.find_spec("vllm_gaudi"):
        problems.append(
            "vLLM has no entry point for vllm-gaudi. Install vllm-gaudi with pip in this Python."
        )

    # Unset, the variable allows every plugin but those that add routes.
    allowed = [point.name for point in points if point.group != "vllm.endpoint_plugins"]
    if os.environ.get("VLLM_LORA_RESOLVER_HF_REPO_LIST"):  # naming this one allows its downloads
        allowed = [name for name in allowed if name != "lora_hf_hub_resolver"]
    if (listed := os.environ.get("VLLM_PLUGINS")) is not None:
        chosen = listed.split(",")  # vLLM keeps any spaces
        remedy = "Add that with no spaces, or unset it"
        if absent := [name for name in platform + ours if name not in chosen]:
            problems.append(f"VLLM_PLUGINS leaves out {','.join(absent)}. {remedy}.")
        if absent := [name for name in names("vllm_gaudi", "general") if name not in chosen]:
            report["warnings"].append(
                f"VLLM_PLUGINS leaves out vllm-gaudi's own {','.join(absent)}, so its ops and "
                f"models may be missing or wrong. {remedy}"
            )
        allowed += [point.name for point in points if point.name in chosen]
    route = names("vllm_gaudi_logprobs", "endpoint")
    if route and array_route.can_be_loaded():
        value = ",".join(dict.fromkeys(allowed + route))
        report["array_route"] = {"on": route[0] in allowed, "VLLM_PLUGINS": value}


def _version(distribution: str) -> str | None:
    try:
        return importlib.metadata.version(distribution)
    except importlib.metadata.PackageNotFoundError:
        return None


def _lines(report: dict[str, Any], is_verbose: bool) -> Iterator[str]:
    yield f"`vllm serve` would {'' if report['active'] else 'NOT '}use the plugin."
    yield from (f"- {problem}" for problem in report["problems"])
    yield from (f"- Drifted: {seam}." for seam in report["drift"])
    if report["drift"]:
        yield f"Scored requests would be refused. {plan.REMEDY}"
    yield from (f"- Warning: {warning}." for warning in report["warnings"])
    yield "This is about this shell's environment. For a running server, use `verify --url`."
    yield from _route_lines(report)
    yield ""
    defaults = dict(zip(settings.NAMES, astuple(settings.Settings()), strict=True))
    shown = {
        name: value
        for name, value in (report["settings"] or {}).items()
        if is_verbose or value != defaults[name]
    }
    for name, value in {**report["versions"], "execution mode": report["mode"], **shown}.items():
        yield f"{name:41} {'not installed' if value is None else value}"
    if report["active"]:
        yield from _workaround_lines(report["workarounds"], is_verbose)
    if is_verbose and report["patches"]:
        yield "\nPatched attributes. Under each, a later line wraps an earlier one:"
        for target in sorted({it["target"] for it in report["patches"]}):
            yield target
            patches = (it for it in report["patches"] if it["target"] == target)
            yield from (f"    {it['by']}: {it['purpose']}" for it in patches)


def _workaround_lines(workarounds: list[dict[str, Any]], is_verbose: bool) -> Iterator[str]:
    counts = Counter(it["state"] for it in workarounds)
    summary = ", ".join(f"{counts[it.value]} {it.value}" for it in State if counts[it.value])
    yield f"\nWorkarounds: {summary}.{'' if is_verbose else ' --verbose lists them all.'}"
    for it in workarounds:
        if is_verbose or it["state"] == State.SWITCHED_OFF.value:  # a drifted one has a warning
            yield f"- {it['name']} ({it['state']}). Without it: {it['symptom']}."


def _route_lines(report: dict[str, Any]) -> Iterator[str]:
    route = report["array_route"]
    is_named = array_route.ENTRY_POINT in os.environ.get("VLLM_PLUGINS", "").split(",")
    if route is None:
        yield "\nPOST /v1/prompt_logprobs is off. It needs vLLM 0.26 or later, and the plugin."
    elif route["on"]:
        yield "\nVLLM_PLUGINS turns POST /v1/prompt_logprobs on."
    elif is_named or array_route.uses_rust_front_end():
        yield "\nPOST /v1/prompt_logprobs is off for the reasons above."
    else:
        yield "\nPOST /v1/prompt_logprobs is off. To turn it on and keep every other plugin:"
        yield f"export VLLM_PLUGINS={shlex.quote(route['VLLM_PLUGINS'])}"
