"""The answer of vLLM's own JSON routes, with no Python object kept for each prompt score.

The scores stay arrays. vLLM builds its answer with a short placeholder for them, and the scores are
written where the placeholders are found. A placeholder is random, so no client's text can hold one.
"""

import functools
import itertools
import re
import secrets
from collections import Counter
from collections.abc import Callable, Iterator, Sequence
from contextlib import closing
from typing import Any, NamedTuple

from starlette.types import Message, Receive, Scope, Send

from ... import settings
from ...scoring.params import ScoringParams
from ..core.failures import Outputs
from ..http.batch import Batch, Prompt
from ..http.pacing import PacedResponse, Parts, paced
from ..patching import compat
from ..patching.hooks import Call
from .scores import PlaceholderRow, PromptScores

_JSON_BYTES = 100  # of one entry. A whole row is written at once, and may be a whole vocabulary.
_LEAST_BYTES, _MOST_BYTES = 2**16, 2**18  # of one write
_CHANGED = "This vLLM has changed the form of its answer. Upgrade vllm-gaudi-logprobs."


class _Placeholder(NamedTuple):
    brackets: bytes  # the innermost pair of these around the placeholder is what gets replaced
    write: Callable[[], Parts]
    scores: PromptScores


class JsonAnswer(Batch):
    def __init__(self, serving: Any, body: Any) -> None:
        super().__init__(bool(body.stream))
        self.scores: dict[str, PromptScores] = {}  # by request id
        self._echo_as_ids = _echo_as_ids(serving, body)
        self._secret = secrets.token_hex(16)
        self._placeholders: list[_Placeholder] = []
        self._unsent: Counter[PromptScores] = Counter()  # writes still due for each prompt
        self._sizes: dict[PromptScores, int] = {}  # each prompt's part of the reservation
        self._held: list[Message] = []

    @functools.cached_property
    def max_entries(self) -> int:
        return settings.load().max_entries

    def row_bytes(self, scoring: ScoringParams) -> int:
        return scoring.row_bytes

    def add(self, outputs: Outputs, engine: Any, prompt: Prompt) -> Outputs:
        if prompt.params.prompt_logprobs is not None:  # not if only chosen ids are asked for
            self._is_held_until_sent = True
            self._nbytes += 0 if self.scores else _JSON_BYTES * prompt.scoring.k
            mask = compat.echo_mask(prompt.inputs)
            scores = PromptScores(self._next_text(), prompt.length, mask, self._echo_as_ids)
            self._placeholders.append(_Placeholder(b"[]", scores.write_prompt_logprobs, scores))
            self.scores[prompt.request_id], self._unsent[scores] = scores, prompt.params.n
            self._sizes[scores] = prompt.params.n * prompt.scoring.nbytes(prompt.length)
        return super().add(outputs, engine, prompt)

    async def _on_output(self, prompt: Prompt, output: Any) -> None:
        if scores := self.scores.get(prompt.request_id):
            async for _ in paced(scores.prepare()):
                pass
            output.prompt_logprobs = scores.placeholder or output.prompt_logprobs
            if self.is_streamed and scores in self._unsent and not scores.split_echo()[1]:
                self._give_back(scores)  # a stream has a prompt's scores only as an echo

    def _give_back(self, scores: PromptScores) -> None:
        scores.drop()
        del self._unsent[scores]
        if self._unsent:
            self.shrink_to(self._nbytes - self._sizes[scores])
        else:
            self.release()

    def release(self) -> None:
        for scores in self._unsent:
            scores.drop()
        super().release()

    def echoed_in(self, rows: Sequence[Any]) -> PromptScores | None:
        """The prompt whose placeholder these rows begin with."""
        first = next(filter(None, rows), None) if self._echo_as_ids is not None else None
        return first.scores if isinstance(first, PlaceholderRow) else None

    def replace_echo(
        self, scores: PromptScores, call: Call, token_ids: Any, rows: Any, most: int | None
    ) -> Any:
        """Has vLLM format the tokens before and after the prompt's rows. Returns a placeholder."""
        before, count, text_length = scores.split_echo()
        sampled = token_ids[before + count :]
        logprobs = call(
            token_ids=[*token_ids[:before], *sampled],
            top_logprobs=[*rows[:before], *rows[len(rows) - len(sampled) :]],
        )
        rest, text = logprobs.model_dump(), self._next_text()
        rest["text_offset"][before:] = (at + text_length for at in rest["text_offset"][before:])
        write = functools.partial(scores.write_echo, rest, most)
        self._placeholders.append(_Placeholder(b"{}", write, scores))
        # vLLM takes the offset of a stream's next chunk from the end of the last token.
        end = text_length + sum(map(len, logprobs.tokens))
        return type(logprobs)(text_offset=[end - len(text)], tokens=[text])

    async def forward(self, message: Message, send: Send) -> None:
        if self.scores and not self.is_streamed:
            self._held.append(message)
        elif self._secret.encode() in message.get("body", b""):
            with closing(_joined(self._fill(message["body"]))) as parts:
                async for part in paced(parts):
                    await send({**message, "body": part})
        else:
            await send(message)

    async def finish(self, scope: Scope, receive: Receive, send: Send) -> None:
        if not self._held:
            return
        start, body = self._held[0], b"".join(message.get("body", b"") for message in self._held)
        self._held.clear()
        needed = Counter(placeholder.scores for _, placeholder in self._find(body))
        # vLLM answers `null` to a client that has hung up.
        is_result = start["status"] == 200 and body != b"null"
        if is_result and not needed and any(it.placeholder for it in self.scores.values()):
            raise compat.generation_error(_CHANGED)
        for scores in [scores for scores in self._unsent if scores not in needed]:
            self._give_back(scores)
        self._unsent = needed
        length = None
        if scope.get("http_version") == "1.0":  # which has no chunks, so the JSON is made twice
            length = sum([len(part) async for part in paced(self._fill(body, gives_back=False))])
        with closing(_joined(self._fill(body))) as parts:
            first = next(parts)
            length = len(first) if len(first) < _LEAST_BYTES else length
            headers = [pair for pair in start["headers"] if pair[0] != b"content-length"]
            headers += [] if length is None else [(b"content-length", b"%d" % length)]
            if len(first) < _LEAST_BYTES:  # that is all, and the reservation has ended
                await send({**start, "headers": headers})
                return await send({"type": "http.response.body", "body": first})
            response = PacedResponse(part for part in itertools.chain([first], parts))
            response.status_code, response.raw_headers = start["status"], headers
            await response(scope, receive, send)

    def _next_text(self) -> str:
        return f"{self._secret}{len(self._placeholders)}"

    def _find(self, body: bytes) -> Iterator[tuple[re.Match[bytes], _Placeholder]]:
        for found in re.finditer(rb"%s(\d+)" % self._secret.encode(), body):
            yield found, self._placeholders[int(found[1])]

    def _fill(self, body: bytes, gives_back: bool = True) -> Parts:
        """vLLM's JSON, with the scores in place of their placeholders."""
        done = 0
        for found, ((opening, ending), write, scores) in self._find(body):
            if scores not in self._unsent:  # the arrays are dropped, so no row would be written
                raise compat.generation_error(_CHANGED)
            yield body[done : body.rindex(opening, done, found.start())]
            yield from write()
            done = body.index(ending, found.end()) + 1
            if gives_back:
                self._unsent[scores] -= 1
                if not self._unsent[scores]:
                    self._give_back(scores)
        yield body[done:]


def _echo_as_ids(serving: Any, body: Any) -> bool | None:
    """None unless the answer's `logprobs` list the prompt, as only a completion's can."""
    if not (hasattr(serving, "create_completion") and body.echo and body.logprobs is not None):
        return None
    as_ids = body.return_tokens_as_token_ids
    return bool(serving.return_tokens_as_token_ids if as_ids is None else as_ids)


def _joined(parts: Parts) -> Parts:
    """Joins small parts and cuts large ones, since each write has a cost and a deadline."""
    held = b""
    with closing(parts):
        for part in parts:
            held += part
            if len(held) >= _LEAST_BYTES:
                yield from (held[at : at + _MOST_BYTES] for at in range(0, len(held), _MOST_BYTES))
                held = b""
    yield held
