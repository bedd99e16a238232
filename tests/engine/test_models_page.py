"""docs/models.md says what the sweep's table and the table of known faults say."""

from tests.runner.environment import ROOT
from tests.runner.families import FAMILIES
from vllm_gaudi_logprobs.plugin.patching import order

FAULTS = [
    order.FAULTS[path.stem]
    for path in sorted(ROOT.glob("vllm*/plugin/faults/model/*.py"))
    if path.stem in order.FAULTS
]


def rows_under(heading):
    section = (ROOT / "docs/models.md").read_text().split(f"\n## {heading}\n")[1].split("\n## ")[0]
    return [line[2:-2].split(" | ") for line in section.splitlines() if line.startswith("| ")][1:]


def verdict(family):
    if family.fault:
        return f"known fault `{family.fault}`"
    return " with ".join(["right", *(f"`{name}={value}`" for name, value in family.env.items())])


def test_the_families():
    wanted = [[name, verdict(it), "yes" if it.reuses else "no"] for name, it in FAMILIES.items()]
    assert sorted(row[:3] for row in rows_under("Families")) == sorted(wanted)


def test_the_known_faults():
    wanted = [[f"`{it.name}`", "reproduced" if it.is_reproduced else "reported"] for it in FAULTS]
    assert sorted(row[:2] for row in rows_under("Known faults")) == wanted


def test_each_known_fault_has_a_test():
    in_the_sweep = {family.fault for family in FAMILIES.values()}
    others = (ROOT / "tests/runner/test_known_faults.py").read_text()
    assert [x.name for x in FAULTS if x.name not in in_the_sweep and x.name not in others] == []
