"""Reads a row of token ids, with its labels, masks, padding and packing."""

import re
from itertools import pairwise
from typing import Any

import numpy as np

from .contents import TokenIds
from .outcomes import Array

_LOSS_MASKS = ("completion_mask", "assistant_masks", "loss_mask")
_KNOWN = ("labels", "attention_mask", "seq_lengths", "position_ids", *_LOSS_MASKS)
# A field with such a name may say which tokens count, or where a packed document ends.
_MASK = re.compile(r"mask|weight|loss_scale", re.I)
_PACKING = re.compile(r"seq_?(len|start)|doc_?len|(segment|sequence|document)_ids", re.I)
_JOINT = re.compile(r"(prompt|source|completion|response)_len", re.I)
ABOUT_TOKENS = re.compile(
    rf"{_MASK.pattern}|{_PACKING.pattern}|{_JOINT.pattern}|label|target|position_ids", re.I
)
_UNSCORED = -100  # as a label


def documents(name: str, row: dict[str, Any]) -> list[TokenIds]:
    """One for each packed document. A bad row raises ValueError."""
    ids = _integers(row[name], f"{name!r} is not a list of token ids")
    _refuse_unknown_fields(row, name)
    (kept,) = np.nonzero(_mask(row, "attention_mask", len(ids)))
    begin, end = (int(kept[0]), int(kept[-1]) + 1) if len(kept) else (0, 0)
    if len(kept) < end - begin:
        raise ValueError("'attention_mask' has a 0 between two 1s; padding must be at either end")
    is_scored = np.logical_and.reduce([_mask(row, mask, len(ids)) for mask in _LOSS_MASKS])
    if row.get("labels") is not None:
        labels = _for_each_token(row, "labels", len(ids))
        for place in range(begin, end):
            if labels[place] not in (row[name][place], _UNSCORED):
                raise ValueError(f"label {place} is neither -100 nor its token; are they shifted?")
        is_scored &= np.array([label != _UNSCORED for label in labels], bool)
    edges = [begin, *_cuts(row, len(ids), begin, end), end]
    return [TokenIds(ids[a:b], is_scored[a:b]) for a, b in pairwise(edges)]


def is_masked_or_packed(row: dict[str, Any]) -> bool:
    """Whether the row says more of its `input_ids` than that they are one text."""
    first, *others = documents("input_ids", row)
    return bool(others) or len(first.ids) < len(row["input_ids"]) or not first.is_scored[1:].all()


def masks(row: dict[str, Any]) -> list[str]:
    """The fields that seem to leave something out."""
    lists = {k: v for k, v in row.items() if isinstance(v, list) and ABOUT_TOKENS.search(k)}
    return [k for k, v in lists.items() if _UNSCORED in v or (_MASK.search(k) and 0 in v)]


def _refuse_unknown_fields(row: dict[str, Any], ids: str) -> None:
    length = len(row[ids])
    is_decided = any(row.get(name) is not None for name in ("labels", *_LOSS_MASKS))
    for name, value in row.items():
        if name in (*_KNOWN, ids) or not value:
            continue
        values = value if isinstance(value, list) else []
        if _PACKING.search(name) and len(values) > 1 and values != values[:1] * length:
            raise ValueError(f"{name!r} may mark packed documents; give 'seq_lengths' in its place")
        # Even a mask that leaves nothing out tells, by its length, which tokens it is about.
        is_mask = (values and "mask" in name.lower()) or (
            _MASK.search(name) and len(values) == length and (0 in values or 1 in values)
        )
        is_labels = ABOUT_TOKENS.search(name) and _UNSCORED in values
        if not (is_mask or is_labels or _JOINT.match(name)):
            continue
        problem = f"{name!r} may say which tokens count"
        if len(values) == length:
            mask = "attention_mask" if "attention" in name.lower() else "loss_mask"
            usual = mask if is_mask else "labels"
            raise ValueError(f"{problem}; rename it to {usual!r}, or remove it")
        if not is_decided:  # a mask over the response alone, shifted labels, or a prompt's length
            raise ValueError(f"{problem}; give 'labels', or remove it")


def _cuts(row: dict[str, Any], length: int, begin: int, end: int) -> list[int]:
    """Where each packed document but the first begins. Padding lies outside [begin, end)."""
    found = set()
    if row.get("seq_lengths") is not None:
        ends = _integers(row["seq_lengths"], "'seq_lengths' is not a list of lengths").cumsum()
        if (total := int(ends[-1]) if len(ends) else 0) not in (length, end - begin):
            raise ValueError(f"'seq_lengths' add up to {total}, but there are {length} ids")
        ends += 0 if total == length else begin
        found.add(tuple(sorted({int(cut) for cut in ends if begin < cut < end})))
    if row.get("position_ids") is not None:
        given = _for_each_token(row, "position_ids", length)[begin:end]
        positions = _integers(given, "'position_ids' is not a list of positions")
        restarts = np.flatnonzero(np.diff(positions) != 1) + 1
        if positions[restarts].any():
            raise ValueError("'position_ids' must rise by 1, or restart at 0")
        found.add(tuple((restarts + begin).tolist()))
    if len(cuts := found - {()}) > 1:
        raise ValueError("'seq_lengths' and 'position_ids' cut the ids at different places")
    return list(cuts.pop()) if cuts else []


def _mask(row: dict[str, Any], name: str, length: int) -> Array:
    if row.get(name) is None:
        return np.ones(length, bool)
    if not all(value in (0, 1) for value in _for_each_token(row, name, length)):
        raise ValueError(f"{name!r} holds other values than 0 and 1")
    return np.array(row[name], bool)


def _for_each_token(row: dict[str, Any], name: str, length: int) -> list[Any]:
    if not (isinstance(values := row[name], list) and len(values) == length):
        raise ValueError(f"{name!r} is not a list of {length}, one for each token id")
    return values


def _integers(values: Any, problem: str) -> Array:
    if not (isinstance(values, list) and all(type(i) is int and 0 <= i < 2**31 for i in values)):
        raise ValueError(problem)
    return np.array(values, np.int32)
