"""One request to the array route, read into positions."""

from collections.abc import Sequence
from typing import Any

from ..answers import Malformed, Position, array_field
from ..client import Server
from .verdict import TOP

_CHOSEN = 3


def choose(reference: Sequence[Position]) -> list[list[int]]:
    """Ids whose scores the reference knows, and a pad, in an order that changes with the row."""
    rows = [[position.top[0][0], position.top[-1][0], -1] for position in reference]
    return [row[i % _CHOSEN :] + row[: i % _CHOSEN] for i, row in enumerate(rows)]


def scoring(
    server: Server, prompt: Sequence[int], start: int, chosen: list[list[int]] | None, salt: str
) -> list[Position]:
    """With chosen ids, it asks for the entropy too."""
    extras = {"prompt_logprob_token_ids": chosen, "entropy": True} if chosen else {}
    answer = server.arrays(prompt, TOP, prompt_logprob_start=start, cache_salt=salt, **extras)
    rows = len(prompt) - 1 - start

    def table(field: str, code: str, *width: int) -> list[Any]:
        return list(array_field(answer, field, code, rows, *width).tolist())

    def pairs(ids: list[Any], scores: list[Any]) -> list[Any]:
        return [list(zip(*row, strict=True)) for row in zip(ids, scores, strict=True)]

    columns: list[Sequence[Any]] = [
        table("logprobs", "f"),
        table("ranks", "i"),
        pairs(table("top_token_ids", "i", TOP), table("top_logprobs", "f", TOP)),
    ]
    if chosen:
        columns.append(table("entropy", "f"))
        columns.append(pairs(chosen, table("prompt_token_id_logprobs", "f", _CHOSEN)))
    if answer.get("prompt_token_ids") != list(prompt):
        raise Malformed("prompt_token_ids is not the prompt")
    if (answer.get("usage") or {}).get("prompt_tokens") != len(prompt):
        raise Malformed(f"usage does not count {len(prompt)} prompt tokens")
    if min(columns[1]) < 1:
        raise Malformed("a rank is below 1")
    return [Position(*row) for row in zip(*columns, strict=True)]
