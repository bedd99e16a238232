"""Renames each member of a seam throughout a copy of its owner's source."""

import ast
import functools
import importlib.util
import re

from vllm_gaudi_logprobs.plugin import install
from vllm_gaudi_logprobs.plugin.patching import drift


def assert_each_renaming_is_noticed(package, folder, monkeypatch):
    copy = folder / "copy.py"
    seams = {
        seam
        for it in (*install.FEATURES, *install.IF_DRIFTED)
        for table in it.all_seams()
        for seam in table.items()
    }
    for place, declared in sorted(seam for seam in seams if seam[0].startswith(package)):
        assert list(drift.check({place: declared})) == []
        module, _, owner = place.partition(":")
        while isinstance(home := drift.scopes(drift.source_of(module).read_bytes())[owner], str):
            module = importlib.util.resolve_name(home, module.rpartition(".")[0])
        names = drift.members(declared)
        source = _parts_that_name(drift.source_of(module), owner, names)
        for name in names:
            # The old name stays on another object, where it must not count.
            copy.write_text(re.sub(rf"\b{name}\b", "renamed", source) + f"\nother.{name} = 0")
            with monkeypatch.context() as patch:
                patch.setattr(drift, "source_of", lambda module: copy)
                assert f"{owner or module}.{name} is gone" in drift.check({place: declared})


def _parts_that_name(path, owner, names):
    """Parsing a whole runner for each name would take minutes."""
    lines = path.read_text().splitlines(keepends=True)
    tree, kept = _parse(path), []
    if owner:
        tree, kept = dict(drift._definitions(tree))[owner], [f"class {owner}:\n    pass\n"]
    kept += ["".join(lines[node.lineno - 1 : node.end_lineno]) for node in tree.body]
    pattern = re.compile(rf"^class {owner}:|\b({'|'.join(names)})\b")
    return "".join(filter(pattern.search, kept))


@functools.lru_cache(1)
def _parse(path):
    return ast.parse(path.read_bytes())
