"""One request to the array route, read into positions."""

from collections.abc import Sequence
from typing import Any

from ..answers import Malformed, Position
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
    scores = server.client.score(
        prompt,
        prompt_logprobs=TOP,
        prompt_logprob_start=start,
        prompt_logprob_token_ids=chosen,
        entropy=bool(chosen),
        cache_salt=salt,
    )

    def pairs(ids: list[Any], logprobs: list[Any]) -> list[Any]:
        return [list(zip(*row, strict=True)) for row in zip(ids, logprobs, strict=True)]

    top = pairs(scores.top_token_ids.tolist(), scores.top_logprobs.tolist())
    columns: list[Sequence[Any]] = [scores.logprobs.tolist(), scores.ranks.tolist(), top]
    if chosen and scores.entropy is not None and scores.prompt_token_id_logprobs is not None:
        columns.append(scores.entropy.tolist())
        columns.append(pairs(chosen, scores.prompt_token_id_logprobs.tolist()))
    if min(columns[1]) < 1:
        raise Malformed("a rank is below 1")
    return [Position(*row) for row in zip(*columns, strict=True)]
