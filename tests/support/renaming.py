"""Renames each member of a seam throughout a copy of its owner's source."""

import ast
import re

from vllm_gaudi_logprobs.plugin import drift, seams


def assert_each_renaming_is_noticed(protocols, folder, monkeypatch):
    copy, trees = folder / "copy.py", {}
    for seam in protocols:
        module, owner = seams.OWNERS[seam]
        assert list(drift.check(seam, trees)) == []
        if (beside := seams.ONLY_BESIDE.get(seam.__name__)) and not drift.source_of(
            beside
        ).exists():
            continue
        # Parsing a whole runner for each name would take minutes.
        kept = [node for node in trees[module].body if getattr(node, "name", "") == owner]
        source = "\n".join(map(ast.unparse, kept if owner else trees[module].body))
        for name in drift.members(seam):
            # The old name stays on another object, where it must not count.
            copy.write_text(re.sub(rf"\b{name}\b", "renamed", source) + f"\nother.{name} = 0")
            with monkeypatch.context() as patch:
                patch.setattr(drift, "source_of", lambda module: copy)
                assert f"{owner or module}.{name} is gone" in list(drift.check(seam, {}))
