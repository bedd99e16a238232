"""The array route's answer: JSON that is encoded bit by bit, as fast as the client reads it."""

import json
from typing import Any

from numpy.typing import NDArray
from pydantic import BaseModel, Field

from ...scoring.params import ScoringParams
from ...scoring.rows import Rows
from ..http.pacing import Parts
from . import npy


class PromptLogprobsResponse(BaseModel):
    """Each string is a base64 .npy array of R = N - 1 - s rows."""

    prompt_token_ids: list[int]
    usage: dict[str, Any]
    logprobs: str = Field(description="[R] float32")
    ranks: str = Field(description="[R] int32")
    top_token_ids: str = Field(description="[R, k] int32")
    top_logprobs: str = Field(description="[R, k] float32")
    prompt_token_id_logprobs: str | None = Field(None, description="[R, m] float32, if asked for")
    entropy: str | None = Field(None, description="[R] float32, in nats, if asked for")


def encode(
    prompt: list[int], cached_tokens: int, scoring: ScoringParams, blocks: list[Rows]
) -> Parts:
    usage = {"prompt_tokens": len(prompt), "completion_tokens": 0, "total_tokens": len(prompt)}
    details = {"prompt_tokens_details": {"cached_tokens": cached_tokens}}
    head = {"prompt_token_ids": prompt, "usage": usage | details}
    yield json.dumps(head, separators=(",", ":")).encode().removesuffix(b"}")
    fields = [_fields(block, scoring) for block in blocks]
    for name in fields[0]:
        yield f',"{name}":"'.encode()
        yield from npy.to_base64(npy.dump([block[name] for block in fields]))
        yield b'"'
    yield b"}"


def _fields(rows: Rows, scoring: ScoringParams) -> dict[str, NDArray[Any]]:
    arrays: dict[str, NDArray[Any]] = {"logprobs": rows.scores[:, 0], "ranks": rows.ranks[:, 0]}
    arrays |= {"top_token_ids": rows.token_ids[:, 1:], "top_logprobs": rows.scores[:, 1:]}
    if scoring.chosen is not None:
        arrays["prompt_token_id_logprobs"] = rows.chosen
    if scoring.entropy:
        arrays["entropy"] = rows.entropy[:, 0]
    return arrays
