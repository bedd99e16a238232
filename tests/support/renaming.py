"""Two ways to rename a member of a seam: in a copy of its source, and in a running process."""

import ast
import functools
import importlib.util
import pkgutil
import re
import sys
import types

from vllm_gaudi_logprobs.plugin import install
from vllm_gaudi_logprobs.plugin.patching import drift

OURS = "vllm_gaudi_logprobs."


def rename_for_the_plugin(place, name):
    """Upstream's code still finds the name, as it would after a renaming, and ours does not."""
    scopes = drift.scopes(drift.source_of(_home_of(place)).read_bytes())  # these are cached
    del scopes[place.partition(":")[2]].defined[name]
    owner = pkgutil.resolve_name(place)
    if isinstance(owner, types.ModuleType):
        owner.__class__ = type("Module", (types.ModuleType,), {})
        owner = type(owner)
    find = owner.__getattribute__

    def hide(instance, attribute):
        if attribute == name and sys._getframe(1).f_globals["__name__"].startswith(OURS):
            raise AttributeError(f"{name} has been renamed")
        return find(instance, attribute)

    owner.__getattribute__ = hide


def _home_of(place):
    """The module that defines the owner, which another may have imported."""
    module, _, owner = place.partition(":")
    while isinstance(home := drift.scopes(drift.source_of(module).read_bytes())[owner], str):
        module = importlib.util.resolve_name(home, module.rpartition(".")[0])
    return module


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
        module, owner = _home_of(place), place.partition(":")[2]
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
