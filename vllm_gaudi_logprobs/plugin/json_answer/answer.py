"""The answer of vLLM's own JSON routes, with no Python object kept for each prompt score.

The scores stay arrays. vLLM builds its answer with a short mark in their place, and the middleware
writes the scores where it finds the marks. A mark is random, so no client's text can hold one.
"""

import functools
import re
import secrets
from collections import Counter
from collections.abc import Callable, Sequence
from contextlib import ExitStack, aclosing
from contextvars import ContextVar
from typing import Any, NamedTuple

from ...scoring.params import ScoringParams
from ...scoring.shapes import real_k
from ..core.failures import Outputs
from ..core.refusal import MODEL_IS_GONE, Refusal
from ..http.budget import Share, budget
from ..http.generate import counted, token_ids_of
from ..http.pacing import Parts, in_turns
from ..http.request import HttpRequest
from ..patching import compat
from ..patching.hooks import Call
from ..wire import extra_args
from .scores import MarkedRow, PromptScores

_JSON_BYTES = 100  # of one entry. A whole row is written at once, and may be a whole vocabulary.


class _Marked(NamedTuple):
    brackets: bytes  # the innermost pair of these around the mark is what gets replaced
    write: Callable[[], Parts]
    scores: PromptScores


class JsonAnswer:
    """What one HTTP request holds, from its admission to its answer's last byte."""

    def __init__(self, within: HttpRequest) -> None:
        self._within = within
        self.prompts: dict[str, PromptScores] = {}  # the scored ones, by request id
        self.is_streamed = False
        self.echo_as_ids: bool | None = None  # None unless scores are echoed
        self._nbytes = 0
        self._share: Share | None = None
        self._held = ExitStack()
        self._marked: list[_Marked] = []
        self._unsent: Counter[PromptScores] = Counter()  # in a stream: each prompt's echoes to come

    @property
    def holds_scores(self) -> bool:
        return bool(self._unsent)

    @functools.cached_property
    def _secret(self) -> str:
        return secrets.token_hex(16)

    async def reserve(self, engine: Any, k: int, n: int, max_tokens: int | None) -> None:
        """Waits for a share that any prompt would fit in, if the model takes images.

        Rendering notes an image as sent to the engine, whose cache must then get it in the same
        order. So a prompt with images cannot wait once it is rendered and its length is known.
        """
        if (model := engine.model_config).is_multimodal_model:
            scoring = ScoringParams(max(0, real_k(k, model.get_vocab_size())))
            rows = min(max(1, n) * model.max_model_len, self._within.max_entries // (scoring.k + 1))
            await self._wait(rows * scoring.row_bytes, max_tokens, engine)

    def add(self, outputs: Outputs, engine: Any, prompt: Any, params: Any, name: str) -> Outputs:
        scoring = extra_args.scoring_params_of(params, engine.model_config.get_vocab_size())
        assert scoring
        length, mask = len(token_ids_of(prompt)), compat.echo_mask(prompt)
        scores = PromptScores(self._next_mark(), length, mask, self.echo_as_ids)
        self._marked.append(_Marked(b"[]", scores.write_prompt_logprobs, scores))
        self._nbytes += (
            params.n * scoring.nbytes(length) + (not self.prompts) * _JSON_BYTES * scoring.k
        )
        self.prompts[name], self._unsent[scores] = scores, params.n
        return self._serve(outputs, scores, engine, params.max_tokens)

    async def _serve(
        self, outputs: Outputs, scores: PromptScores, engine: Any, max_tokens: int
    ) -> Outputs:
        async with aclosing(outputs):
            # All prompts have been added by now, so the request is admitted whole.
            if not self._within.is_too_large:  # or it would hold up the queue only to be refused
                await self._wait(self._nbytes, max_tokens, engine)
            async for output in outputs:
                async for _ in in_turns(scores.prepare()):
                    pass
                output.prompt_logprobs = scores.stand_in or output.prompt_logprobs
                if self.is_streamed and scores in self._unsent and not scores.split_echo()[1]:
                    self._let_go(scores)  # a stream has a prompt's scores only as an echo
                yield output

    async def _wait(self, nbytes: int, max_tokens: int | None, engine: Any) -> None:
        """For the request's one share. If that was reserved, it only takes its real size."""
        if self._share is None:
            self._share = self._held.enter_context(budget().share(nbytes, max_tokens != 1))
        elif self._share.nbytes != nbytes:
            budget().resize(self._share, nbytes)
        model = engine.model_config
        await self._share.admitted.wait()
        if engine.model_config is not model:
            raise counted(Refusal(MODEL_IS_GONE), self._within)

    def _let_go(self, scores: PromptScores) -> None:
        """A stream holds nothing of its prompts' scores while it goes on to generate."""
        scores.drop()
        del self._unsent[scores]
        if not self._unsent:
            self._held.close()

    def close(self) -> None:
        self._held.close()
        for scores in self.prompts.values():
            scores.drop()
        self._marked.clear()

    def echoed_in(self, rows: Sequence[Any]) -> PromptScores | None:
        """The prompt whose stand-in these rows begin with."""
        first = next(filter(None, rows), None) if self.echo_as_ids is not None else None
        return first.scores if isinstance(first, MarkedRow) else None

    def mark_echo(
        self, scores: PromptScores, call: Call, token_ids: Any, rows: Any, most: int | None
    ) -> Any:
        """Has vLLM format the tokens before and after the prompt's rows, and returns a mark."""
        before, count, text_length = scores.split_echo()
        sampled = token_ids[before + count :]
        logprobs = call(
            token_ids=[*token_ids[:before], *sampled],
            top_logprobs=[*rows[:before], *rows[len(rows) - len(sampled) :]],
        )
        rest, mark = logprobs.model_dump(), self._next_mark()
        rest["text_offset"][before:] = (at + text_length for at in rest["text_offset"][before:])
        self._marked.append(_Marked(b"{}", lambda: scores.write_echo(rest, most), scores))
        # vLLM takes the offset of a stream's next chunk from the end of the last token.
        end = text_length + sum(map(len, logprobs.tokens))
        return type(logprobs)(text_offset=[end - len(mark)], tokens=[mark])

    def _next_mark(self) -> str:
        return f"{self._secret}{len(self._marked)}"

    def has_marks(self, body: bytes) -> bool:
        return self._secret.encode() in body

    def lacks_marks(self, body: bytes) -> bool:
        return any(scores.stand_in for scores in self.prompts.values()) and not self.has_marks(body)

    def fill(self, body: bytes) -> Parts:
        """vLLM's JSON, with the scores in place of their marks."""
        done = 0
        for found in re.finditer(rb"%s(\d+)" % self._secret.encode(), body):
            (opening, closing), write, scores = self._marked[int(found[1])]
            yield body[done : body.rindex(opening, done, found.start())]
            yield from write()
            done = body.index(closing, found.end()) + 1
            if self.is_streamed:
                self._unsent[scores] -= 1
                if not self._unsent[scores]:
                    self._let_go(scores)
        yield body[done:]


current: ContextVar[JsonAnswer | None] = ContextVar("json_answer", default=None)
