"""Decides which features apply to the installed upstream, and why the others do not."""

from collections.abc import Collection, Iterable
from dataclasses import dataclass, field
from enum import Enum

from ... import settings
from . import drift
from .fault import Fault
from .feature import Feature

REMEDY = (
    "Upgrade vllm-gaudi-logprobs, or use a vllm-gaudi release that it lists, or set "
    f"{settings.SCORER}=stock to accept the stock runner."
)


class State(Enum):
    ON = "on"
    NOT_NEEDED = "not needed here"
    SWITCHED_OFF = "switched off"
    DRIFTED = "drifted"


@dataclass(frozen=True)
class Verdict:
    state: State
    reasons: list[str] = field(default_factory=list)  # how upstream has drifted

    def describe_drift(self, feature: Feature) -> str:
        return f"{feature.title} is off ({'; '.join(self.reasons)}), so {feature.without}"


applied: dict[Feature, Verdict] = {}  # what `install` has done in this process


def is_on(feature: Feature) -> bool:
    return feature in applied and applied[feature].state is State.ON


def faults_among(features: Iterable[Feature]) -> dict[str, Fault]:
    return {feature.name: feature for feature in features if isinstance(feature, Fault)}


def workarounds_among(features: Iterable[Feature]) -> dict[str, Fault]:
    return {name: fault for name, fault in faults_among(features).items() if fault.patches}


def check_names(features: Collection[Feature], values: settings.Settings) -> None:
    for setting, text, kind, known in (
        (
            settings.WORKAROUNDS_OFF,
            values.workarounds_off,
            "workaround",
            workarounds_among(features),
        ),
        (settings.ACCEPT_FAULTS, values.accept_faults, "fault", faults_among(features)),
    ):
        if unknown := set(text.split(",")) - {"", "all", *known}:
            raise settings.SettingsError(
                f"{setting} names no {kind} with {', '.join(sorted(unknown))}. "
                f"It takes all, or any of: {', '.join(known)}."
            )


def decide(features: Collection[Feature], values: settings.Settings) -> dict[Feature, Verdict]:
    """A feature that needs another is switched off, or drifts, along with it."""
    verdicts: dict[Feature, Verdict] = {}
    workarounds = workarounds_among(features)
    for feature in features:
        needs = {other.title: verdicts[other].state for other in feature.needs}
        is_named = feature.name in workarounds and settings.lists(
            values.workarounds_off, feature.name
        )
        if not _is_needed(feature):
            verdicts[feature] = Verdict(State.NOT_NEEDED)
        elif is_named or State.SWITCHED_OFF in needs.values():
            verdicts[feature] = Verdict(State.SWITCHED_OFF)
        else:
            reasons = [reason for seams in feature.all_seams() for reason in drift.check(seams)]
            reasons += [f"it needs {title}" for title in needs if needs[title] is State.DRIFTED]
            state = State.DRIFTED if reasons else State.ON
            verdicts[feature] = Verdict(state, list(dict.fromkeys(reasons)))
    return verdicts


def _is_needed(feature: Feature) -> bool:
    try:
        return feature.is_needed()
    except drift.UNREADABLE:
        return True  # the check of its seams names the file
