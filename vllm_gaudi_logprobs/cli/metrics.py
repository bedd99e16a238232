"""Reads a server's /metrics page. A plain install lacks prometheus_client, which could too."""

import re
from dataclasses import dataclass

_SAMPLE = re.compile(r"^([\w:]+)(?:\{(.*)\})? +(-?\d+\.?\d*(?:e[+-]?\d+)?)(?: -?\d+)?$", re.M)
_LABEL = re.compile(r'(\w+)="((?:[^"\\]|\\.)*)"')


@dataclass(frozen=True)
class Sample:
    name: str
    labels: dict[str, str]
    value: float


def samples(page: str) -> list[Sample]:
    """The samples whose value is finite."""
    return [
        Sample(name, {key: _unescaped(text) for key, text in _LABEL.findall(labels)}, float(value))
        for name, labels, value in _SAMPLE.findall(page)
    ]


def _unescaped(label: str) -> str:
    return re.sub(r"\\(.)", lambda found: "\n" if found[1] == "n" else found[1], label)
