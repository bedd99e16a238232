"""docs/models.md says what the sweep's table and the faults' own files say."""

from tests.runner.environment import ROOT
from tests.runner.families import FAMILIES, MODEL_FAULTS


def rows_under(heading):
    section = (ROOT / "docs/models.md").read_text().split(f"\n## {heading}\n")[1].split("\n## ")[0]
    return [line[2:-2].split(" | ") for line in section.splitlines() if line.startswith("| ")][1:]


def test_the_families():
    listed = [(name, *row[1:]) for row in rows_under("Families") for name in row[0].split("; ")]
    assert sorted(name for name, *_ in listed) == sorted(FAMILIES)
    for name, scores, reuses in listed:
        fault = FAMILIES[name].refusal[0]
        assert f"`{fault}`" in scores if fault else scores == "right", name
        assert reuses == ("yes" if FAMILIES[name].reuses else "no"), name


def test_the_mended_faults():
    mended = [it for it in MODEL_FAULTS.values() if it.patches]
    wanted = [[f"`{it.name}`", "reproduced" if it.is_reproduced else "reported"] for it in mended]
    assert sorted(row[:2] for row in rows_under("Mended faults")) == sorted(wanted)


def test_a_fault_without_a_mend_is_listed_as_refused():
    listed = {row[0] for row in rows_under("Known faults")}
    assert listed >= {f"`{name}`" for name, it in MODEL_FAULTS.items() if not it.patches}


def test_each_fault_has_a_test():
    tests = (ROOT / "tests/runner/test_known_faults.py").read_text()
    assert [name for name in MODEL_FAULTS if f'"{name}"' not in tests] == []
