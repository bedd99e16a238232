"""Scored prompts that are admitted together, under one limit and with one reservation."""

import asyncio
import functools
from collections.abc import Callable
from contextlib import aclosing
from dataclasses import dataclass
from http import HTTPStatus
from typing import Any

from starlette.types import Message, Receive, Scope, Send

from ... import settings
from ...errors import ScoringError
from ...scoring.params import ScoringParams
from ..core.failures import ENDED_EARLY, Outputs, label_of
from ..core.refusal import MODEL_IS_GONE, Refusal
from ..patching import compat
from ..wire.extra_args import KNOWN_FAULT
from . import shutdown
from .budget import Reservation, budget
from .metrics import counted, metrics
from .prefetch import Prefetched

_OBJECT_BYTES = 1060  # what vLLM's own code takes for one entry, by the time that it is JSON
_SHUTTING_DOWN = "The server is shutting down. Send the request again."

# The prompts that vLLM is processing and whose batch has too many entries. Later vLLMs process some
# in a thread, where the HTTP request is not known.
too_large: dict["Prompt", "Batch"] = {}


@dataclass(frozen=True, eq=False)
class Prompt:
    """One scored call of `AsyncLLM.generate`."""

    request_id: str
    inputs: Any
    params: Any  # vLLM's `SamplingParams`
    scoring: ScoringParams

    @property
    def length(self) -> int:
        """vLLM's routes tokenize a prompt first. For a program's own text, this is 0."""
        return len(self._fields.get("prompt_token_ids") or ())

    @property
    def _fields(self) -> dict[str, Any]:
        inputs = self.inputs
        inputs = inputs.get("decoder_prompt", inputs) if isinstance(inputs, dict) else inputs
        if isinstance(inputs, str | list):
            return {"prompt" if isinstance(inputs, str) else "prompt_token_ids": inputs}
        return inputs if isinstance(inputs, dict) else {}

    def rows_to_reserve(self, max_length: int) -> int:
        """Until a text is tokenized, each of its characters counts as a token."""
        length = self.length or min(len(self._fields.get("prompt") or ""), max_length)
        return int(self.params.n) * len(self.scoring.positions(length))

    @property
    def rows(self) -> int:
        return len(self.scoring.positions(self.length))

    @property
    def may_wait(self) -> bool:
        """Rendering notes an image as sent, so the engine must get prompts in that same order."""
        if isinstance(self.inputs, dict):
            return self.inputs.get("type") not in ("multimodal", "enc_dec")
        return isinstance(self.inputs, str | list)


class Batch:
    """The prompts for which one task has called `generate` before it starts any, such as a list.

    Here vLLM builds an object for each entry. The reservation ends as soon as the caller gets the
    scores of all the prompts that it has started, since a program may then wait for another scored
    request. A subclass keeps the scores as arrays, and the reservation until it has sent them.
    """

    def __init__(self, is_streamed: bool = False) -> None:
        self.is_streamed = is_streamed
        self.request_ids: list[str] = []
        self.entries = 0
        self.generates = False
        self.may_wait = True
        self.is_started = False
        self.on_release: Callable[[Batch], None] = lambda batch: None
        self.streams: list[Prefetched] | None = None  # if prompts are to run ahead of the reader
        self._nbytes = 0
        self._reservation: Reservation | None = None
        self._unread: set[Prompt] = set()  # among those that have started
        self._is_held_until_sent = False
        self._is_refused = False

    @functools.cached_property
    def max_entries(self) -> int:
        return settings.max_object_entries()

    @property
    def is_held_until_read(self) -> bool:
        """The scores of a streamed list pile up while its client is slow."""
        return self.is_streamed and len(self.request_ids) > 1

    def row_bytes(self, scoring: ScoringParams) -> int:
        return scoring.row_bytes + (scoring.k + 1) * _OBJECT_BYTES

    def add(self, outputs: Outputs, engine: Any, prompt: Prompt) -> Outputs:
        params, rows = prompt.params, prompt.rows_to_reserve(engine.model_config.max_model_len)
        if params.prompt_logprobs is not None:
            self.entries += params.n * prompt.rows * (prompt.scoring.k + 1)
        self._nbytes += rows * self.row_bytes(prompt.scoring)
        self.generates |= params.max_tokens != 1
        self.may_wait &= prompt.may_wait
        outputs = self._serve(outputs, engine, prompt, len(self.request_ids))
        self.request_ids.append(prompt.request_id)
        if self.streams is None:
            return outputs
        self.streams.append(stream := Prefetched(outputs))
        return stream.read()

    async def wait_for_room(self, engine: Any, nbytes: int) -> None:
        """If the batch has a reservation already, that reservation is resized."""
        if self._reservation is None:
            self._reservation = budget().reserve(nbytes, self.generates, self.may_wait)
        reservation, model = self._reservation, engine.model_config
        budget().resize(reservation, nbytes)
        loop = asyncio.get_running_loop()
        with shutdown.listening(engine, lambda: loop.call_soon_threadsafe(self.release)):
            await reservation.wait_is_over.wait()
        if shutdown.has_begun(engine):
            raise compat.generation_error(_SHUTTING_DOWN, HTTPStatus.SERVICE_UNAVAILABLE)
        if engine.model_config is not model:
            raise self._counted_once(Refusal(MODEL_IS_GONE))

    def shrink_to(self, nbytes: int) -> None:
        self._nbytes = nbytes
        if self._reservation:
            budget().resize(self._reservation, nbytes)

    def release(self) -> None:
        """A prompt that starts after this makes a reservation of its own."""
        reservation, self._reservation, self._is_held_until_sent = self._reservation, None, False
        self.on_release(self)
        if reservation:
            budget().release(reservation)

    async def forward(self, message: Message, send: Send) -> None:
        """Gets each message of the answer, if this batch's scores are what the route answers."""
        await send(message)

    async def finish(self, scope: Scope, receive: Receive, send: Send) -> None:
        """Sends what `forward` has held back, once the route has returned."""

    async def _on_output(self, prompt: Prompt, output: Any) -> None:
        """Comes before the caller sees the output."""

    def _on_read(self, prompt: Prompt) -> None:
        """The caller has taken the prompt's scores, or never will."""
        self._unread.discard(prompt)
        if not (self._unread or self._is_held_until_sent):
            self.release()

    async def _serve(self, outputs: Outputs, engine: Any, prompt: Prompt, index: int) -> Outputs:
        self.is_started, has_scores = True, False
        self._unread.add(prompt)
        try:
            async with aclosing(outputs):
                if self.entries > self.max_entries:
                    too_large[prompt] = self  # it does not hold up the queue only to be refused
                else:
                    await self.wait_for_room(engine, self._nbytes)
                async for output in outputs:
                    is_first = not has_scores and any(it.token_ids for it in output.outputs)
                    if is_first:
                        has_scores = True
                        _count(prompt, output)
                    await self._on_output(prompt, output)
                    is_done = is_first if self.is_streamed else output.finished
                    if is_done and not self.is_held_until_read:
                        self._on_read(prompt)
                    yield output
                    if is_done:
                        self._on_read(prompt)
        except Refusal as refusal:
            raise self._counted_once(refusal) from None
        except ScoringError as error:
            raise self._with_its_status(error, index) from None
        finally:
            too_large.pop(prompt, None)
            self._on_read(prompt)

    def _with_its_status(self, error: ScoringError, index: int) -> Exception:
        """For any other class of error, vLLM's routes may say only "Internal server error"."""
        is_list = len(self.request_ids) > 1
        message = f"{error} Its prompt is at index {index} of the list." if is_list else str(error)
        if message.startswith(ENDED_EARLY):  # clients retry this status
            return compat.generation_error(message, HTTPStatus.SERVICE_UNAVAILABLE)
        if (label := label_of(error.outputs[0])) == KNOWN_FAULT:
            return self._counted_once(Refusal(message, label))
        metrics().failures.labels(label).inc()
        return compat.generation_error(message)

    def _counted_once(self, refusal: Refusal) -> Refusal:
        """A batch counts once, however many of its prompts are refused."""
        if not self._is_refused:
            self._is_refused = True
            counted(refusal)
        return refusal


def _count(prompt: Prompt, output: Any) -> None:
    metrics().requests.inc()
    metrics().rows.inc(prompt.rows)
    metrics().rows_reused.inc(max(0, (output.num_cached_tokens or 0) - prompt.scoring.start))
