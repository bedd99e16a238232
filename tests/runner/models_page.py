"""The tables of docs/models.md. The sweep writes the first."""

import collections
import re

from tests.runner.environment import ROOT

PAGE, RELEASE = ROOT / "docs/models.md", (0, 26)
_HEADER = "| Result | Cause | Model types |\n|---|---|---|\n"
_ORDER = ["right", "refused", "does not run", "not checked"]


def rows_under(heading):
    section = PAGE.read_text().split(f"\n## {heading}\n")[1].split("\n## ")[0]
    return [line[2:-2].split(" | ") for line in section.splitlines() if line.startswith("| ")][1:]


def read():
    """The result and the cause for each name."""
    rows = rows_under("Architectures")
    return {name: (result, cause) for result, cause, names in rows for name in names.split("; ")}


def write(results):
    groups = collections.defaultdict(list)
    for name, key in sorted(results.items()):
        groups[key].append(name)
    keys = sorted(groups, key=lambda key: (_ORDER.index(key[0]), key[1]))
    rows = "".join(f"| {' | '.join(key)} | {'; '.join(groups[key])} |\n" for key in keys)
    table = re.escape(_HEADER) + r"(\|.*\n)*"
    PAGE.write_text(re.sub(table, lambda match: _HEADER + rows, PAGE.read_text(), count=1))
