"""Tells a data set's splits apart by its files' names, as the Hugging Face Hub does."""

import re
from pathlib import PurePath

_NAME = "train|training|validation|valid|dev|val|test|testing|eval|evaluation"
_IN_A_NAME = re.compile(rf"(?<![^-._ \d])({_NAME})(?![^-._ \d])")
_BETWEEN_DOTS = re.compile(rf"(?<![^.])({_NAME})(?![^.])")
_SHARD = re.compile(r"(.+)-\d{5}-of-\d{5}")


def of_rows(path: PurePath) -> str:
    """The split of a file of rows, or "". `path` begins with the folder that was given."""
    shard = _SHARD.match(path.name)
    if shard and (path.parent.name == "data" or _IN_A_NAME.search(shard[1])):
        return shard[1]  # it may be any word, such as test_sft
    return _found(_IN_A_NAME, path)


def of_text(path: PurePath) -> str:
    """wiki.test.txt and test/a.txt are in a split, but test-results.md is not."""
    return _found(_BETWEEN_DOTS, path)


def _found(pattern: re.Pattern[str], path: PurePath) -> str:
    words = (word for part in path.parts[1:] for word in pattern.findall(part.lower()))
    return "/".join(dict.fromkeys(words))
