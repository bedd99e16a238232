"""The array route's answer: JSON that is encoded bit by bit, as fast as the client reads it."""

import json
import math
from collections import deque
from typing import Any

from numpy.typing import NDArray
from pydantic import BaseModel, Field

from ...scoring.params import ScoringParams
from ...scoring.rows import Rows
from ..http.batch import Batch
from ..http.budget import budget
from ..http.pacing import Parts
from . import npy

_SLAB_BYTES = 2**22  # memory is given back in steps of this size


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


class _File:
    """One field of the answer."""

    def __init__(self, name: str, blocks: list[NDArray[Any]]) -> None:
        self.opening, self.header = f',"{name}":"'.encode(), npy.header(blocks)
        self.slabs = deque(slab for block in blocks for slab in npy.cut(block, _SLAB_BYTES))
        self.nbytes = sum(block.nbytes for block in blocks)
        in_base64 = 4 * math.ceil((len(self.header) + self.nbytes) / 3)
        self.length = len(self.opening) + in_base64 + len(b'"')


class ArrayAnswer:
    def __init__(
        self, prompt: list[int], cached_tokens: int, scoring: ScoringParams, blocks: list[Rows]
    ) -> None:
        usage = {"prompt_tokens": len(prompt), "completion_tokens": 0, "total_tokens": len(prompt)}
        details = {"prompt_tokens_details": {"cached_tokens": cached_tokens}}
        head = {"prompt_token_ids": prompt, "usage": usage | details}
        self._head = json.dumps(head, separators=(",", ":")).encode().removesuffix(b"}")
        fields = [_fields(block, scoring) for block in blocks]
        self._files = [_File(name, [block[name] for block in fields]) for name in fields[0]]
        self.length = len(self._head) + sum(file.length for file in self._files) + len(b"}")
        self._unsent_bytes = self._all_bytes = sum(file.nbytes for file in self._files)
        self._is_copied = False

    def write(self, batch: Batch) -> Parts:
        yield self._head
        for file in self._files:
            yield file.opening
            yield from npy.to_base64(self._contents(file, batch))
            yield b'"'
        yield b"}"

    def _contents(self, file: _File, batch: Batch) -> Parts:
        """The slabs are views of one buffer, so only copies of them can be freed one by one.

        Copies are made if another request waits for the memory, and once half has been sent.
        """
        yield file.header
        while file.slabs:
            self._unsent_bytes -= file.slabs[0].nbytes
            yield from (rows.tobytes() for rows in npy.cut(file.slabs.popleft()))
            is_half_sent = 2 * self._unsent_bytes <= self._all_bytes
            if not self._is_copied and is_half_sent and budget().has_waiters:
                yield from self._copy_the_rest()
            if self._is_copied:
                batch.shrink_to(self._unsent_bytes)

    def _copy_the_rest(self) -> Parts:
        for file in self._files:
            for _ in range(len(file.slabs)):
                file.slabs.append(file.slabs.popleft().copy())
                yield b""
        self._is_copied = True


def _fields(rows: Rows, scoring: ScoringParams) -> dict[str, NDArray[Any]]:
    arrays: dict[str, NDArray[Any]] = {"logprobs": rows.scores[:, 0], "ranks": rows.ranks[:, 0]}
    arrays |= {"top_token_ids": rows.token_ids[:, 1:], "top_logprobs": rows.scores[:, 1:]}
    if scoring.chosen is not None:
        arrays["prompt_token_id_logprobs"] = rows.chosen
    if scoring.entropy:
        arrays["entropy"] = rows.entropy[:, 0]
    return arrays
