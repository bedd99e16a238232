"""Scores documents with many windows under way at once, and gives them back in order."""

import re
from collections import deque
from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager, suppress
from dataclasses import dataclass, replace
from functools import cache
from multiprocessing.pool import AsyncResult, ThreadPool
from typing import TypeVar

import numpy as np

from ..client import is_refused_as_wrong
from ..contradictions import contradict
from ..errors import CannotRun, Unscorable, describe, note
from . import divergence
from .contents import Conversation
from .corpus import Document
from .encoder import Encoded, Encoder, TokenizerProbe
from .models import Model
from .outcomes import Array, FailedDocument, Outcome, ScoredDocument, Scores
from .stored import ROW_RULES, Origin
from .templates import TemplateCheck, difference
from .windows import Window, windows

A = TypeVar("A")
B = TypeVar("B")

# In tokens or bytes. Many long prompts at once would time out in the server's queue.
_SIZE_FOR_A_THREAD = 4096
_CROWD = 32  # whatever --concurrency is now, the saved run may have had this many
# In vLLM's and the plugin's refusals of more logprobs than the server's settings allow.
_SERVER_LIMIT = re.compile("--max-logprobs|greater than max allowed|_MAX_ENTRIES|_MAX_HOST_MB")
_NOTHING = Encoded(np.empty(0, np.int32), np.empty(0, np.int32))


@dataclass
class Task:
    document: Document
    saved: ScoredDocument | None  # its row in the folder given with --against
    failure: str | None = None  # why it gets no scores


@dataclass(frozen=True)
class Sample:
    """A saved window, to be scored again."""

    prompt: list[int]
    rows: Array  # [R]: row i scores token i + 1 of the prompt
    logprobs: Array  # [R]


class DocumentFailed(CannotRun):
    """The model gave no scores for a document, and the run stops there."""


_Job = tuple[Task, Encoded, Window | None]  # a document with nothing to score has no window


class CorpusScorer:
    def __init__(
        self, model: Model, origin: Origin, probe: TokenizerProbe, skip_failed: bool, no_bos: bool
    ) -> None:
        self._model, self._origin, self._skip = model, origin, skip_failed
        has_saved_rules = origin.against or origin.row_rules < ROW_RULES
        is_settled = no_bos or origin.later_bos is not None or has_saved_rules
        self._doubt = None if is_settled else probe.doubt
        self._encoder = Encoder(model.tokenizer, probe, origin.turns, origin.bos)
        self._note_once = cache(note)
        self.templates = TemplateCheck(model.tokenizer, origin)

    def run(
        self, tasks: Iterable[Task], advance: Callable[[float], object]
    ) -> Iterator[tuple[Task, Outcome | None]]:
        """A document with nothing to score has no outcome. `advance` is told of bytes done."""
        threads = self._model.concurrency
        encoded = _in_order(self._encode, tasks, lambda task: task.document.size, threads)
        jobs = (job for pair in encoded for job in self._jobs(*pair))
        whole: Scores | None = None
        for (task, tokens, window), scores in _in_order(self._score, jobs, _length, threads):
            document, count = task.document, len(tokens.positions)
            entries = window.entries if window else slice(0, 0)
            advance(document.size * ((entries.stop - entries.start) / count if count else 1))
            if scores:
                whole = whole or scores.resized(count)
                whole.write(entries, scores)
            if entries.stop < count:
                continue
            if task.failure:
                yield task, FailedDocument(document.index, document.id, task.failure)
            elif whole:
                ids, positions = tokens.token_ids, tokens.positions
                yield task, ScoredDocument(document.index, document.id, ids, positions, whole)
            else:
                yield task, None
            whole = None

    def samples(self, row: ScoredDocument) -> Iterator[Sample]:
        tokens = Encoded(row.token_ids, row.positions)
        for window in self._windows(tokens):
            yield Sample(*self._prompt(tokens, window), row.scores.logprobs[window.entries].copy())

    def score_again(self, samples: list[Sample], in_a_crowd: bool) -> list[Array]:
        """The logprobs that the model gives now, with or without other prompts under way."""

        def work(sample: Sample) -> Array:
            return self.score_rows(sample.prompt, sample.rows, None)[0].logprobs

        self._model.forget()
        if not (in_a_crowd and self._model.url):
            return [work(sample) for sample in samples]
        # Another prompt goes ahead, so that even the first sample shares its steps.
        ahead = samples[0].prompt[: len(samples[0].prompt) // 3 + 2][::-1]
        crowd = [replace(samples[0], prompt=ahead, rows=np.zeros(1, int)), *samples]
        scored = _in_order(work, crowd, lambda sample: len(sample.prompt), _CROWD)
        return [logprobs for _, logprobs in scored][1:]

    def reads_as_saved(self, document: Document, row: ScoredDocument) -> bool:
        """Whether it gives the saved tokens, but for a date that its chat template writes."""
        try:
            ours = self._encoder.encode(document.content)
        except Unscorable:
            return False
        if np.array_equal(ours.token_ids, row.token_ids):
            return np.array_equal(ours.positions, row.positions)
        is_alike = self._origin.turns == "all" or _scored_alike(ours, row)
        return is_alike and self._is_redated(ours, row)

    def render_again(self, task: Task) -> None:
        """For a document that an earlier run scored: its folder lacks what that run rendered."""
        if task.saved:
            with suppress(Unscorable):
                self._as_saved(task)

    def _is_redated(self, ours: Encoded, saved: Encoded | ScoredDocument) -> bool:
        return difference(self._model.tokenizer, ours.token_ids, saved.token_ids) is None

    def _encode(self, task: Task) -> Encoded:
        if not task.failure:
            with self._attempt(task):
                if self._origin.against:
                    return self._as_saved(task)
                return self._encoder.encode(task.document.content)
        return _NOTHING

    def _as_saved(self, task: Task) -> Encoded:
        """The KL is defined only where both models have read the same tokens."""
        saved = Encoded(task.saved.token_ids, task.saved.positions) if task.saved else _NOTHING
        is_chat = isinstance(task.document.content, Conversation)
        is_earlier = self._origin.row_rules < ROW_RULES
        if is_earlier and (is_chat or not task.saved):  # turns were located in another way
            return saved
        ours = self._encoder.encode(task.document.content)
        is_equal = np.array_equal(ours.token_ids, saved.token_ids)
        if is_earlier:  # a second BOS token was kept, and a completion could begin elsewhere
            fits = is_equal or np.array_equal(ours.token_ids, saved.token_ids[1:])
        elif is_chat and self._origin.turns == "all":
            fits = _scored_alike(ours, saved) or self._is_redated(ours, saved)
        else:
            fits = _scored_alike(ours, saved) and (is_equal or is_chat or not task.saved)
        if not fits:
            same = "tokenizer and chat template" if is_chat else "tokenizer"
            raise CannotRun(f"the saved tokens differ from this model's; use the same {same}")
        if is_chat and task.saved:
            if not is_equal:
                self._note_once("the chat template differs around the turns; using the saved one")
            self.templates.add(task.document, ours.token_ids, saved.token_ids)
        return saved

    def _windows(self, tokens: Encoded) -> Iterator[Window]:
        origin = self._origin
        return windows(len(tokens.token_ids), tokens.positions, origin.window, origin.stride)

    def _jobs(self, task: Task, tokens: Encoded) -> Iterator[_Job]:
        if not len(tokens.positions):
            yield task, tokens, None
        for window in self._windows(tokens):
            if window.begin and self._doubt:
                raise CannotRun(
                    f"{task.document.place} needs later windows, but {self._doubt}; "
                    "split it, or give --no-bos to score them as they are"
                )
            yield task, tokens, window

    def _score(self, job: _Job) -> Scores | None:
        task, tokens, window = job
        if window and not task.failure:
            with self._attempt(task):
                saved = task.saved.scores.rows(window.entries) if task.saved else None
                saved_ids = saved.top_token_ids if saved else None
                scores, chosen = self.score_rows(*self._prompt(tokens, window), saved_ids)
                if saved and chosen is not None:
                    scores = divergence.compared(scores, chosen, saved, self._model.head_size)
                best = np.s_[:, : self._origin.top]
                ids, logprobs = scores.top_token_ids[best], scores.top_logprobs[best]
                return replace(scores, top_token_ids=ids, top_logprobs=logprobs)
        return None

    def _prompt(self, tokens: Encoded, window: Window) -> tuple[list[int], Array]:
        """A window's prompt, and its wanted rows. Row i scores token i + 1."""
        prompt = tokens.token_ids[window.begin : window.end].tolist()
        if window.begin and self._origin.later_bos is not None:
            prompt[0] = self._origin.later_bos
        return prompt, tokens.positions[window.entries] - window.begin - 1

    def score_rows(
        self, prompt: list[int], rows: Array, ids: Array | None
    ) -> tuple[Scores, Array | None]:
        """The scores at these rows, and the logprobs of `ids` there."""
        start, kept = int(rows[0]), rows - rows[0]  # the model gives every row from `start` onward
        padded = None
        if ids is not None:
            padded = np.full((kept[-1] + 1, ids.shape[1]), -1, np.int32)
            padded[kept] = ids
        scores, chosen = self._model.score(prompt, start, padded)
        scores = scores.rows(kept)
        scores.check()
        if ids is None or chosen is None:
            return scores, None
        # The KL reads only the chosen ids, so it would pass a server that misplaces its targets.
        targets = np.array(prompt)[rows + 1, None], scores.logprobs[:, None]
        if contradict(targets, (ids, chosen[kept])):
            raise Unscorable("two of its scores for one token contradict each other")
        return scores, chosen[kept]

    @contextmanager
    def _attempt(self, task: Task) -> Iterator[None]:
        """An error stops the run and names the document, or fails that document alone."""
        try:
            yield
        except Exception as error:
            check_server_limits(error)
            document, cause = task.document, describe(error)
            message = f"cannot score {document.place} (id {document.id!r}): {cause}"
            # Such a refusal is about the server, and skipping what it hits would bias the figure.
            if not isinstance(error, Unscorable) or is_refused_as_wrong(error):
                raise CannotRun(message) from error
            if not self._skip:
                raise DocumentFailed(f"{message} (--skip-failed goes on without it)") from error
            task.failure = cause
            self._note_once(message)


def check_server_limits(error: Exception) -> None:
    """A run whose options do not fit the server's says nothing about the model or the document."""
    if isinstance(error, Unscorable) and _SERVER_LIMIT.search(str(error)):
        raise CannotRun(
            f"{error} (raise the server's --max-logprobs or the setting that it names, or lower "
            "--top or --window; a comparison has those of its reference)"
        ) from error


def _scored_alike(first: Encoded, second: Encoded | ScoredDocument) -> bool:
    return np.array_equal(first.token_ids[first.positions], second.token_ids[second.positions])


def _length(job: _Job) -> int:
    window = job[2]
    return window.end - window.begin if window else 0


def _in_order(
    work: Callable[[A], B], items: Iterable[A], size: Callable[[A], int], threads: int
) -> Iterator[tuple[A, B]]:
    """Unlike a pool's own `map`, it takes only a few items ahead, so memory stays flat."""
    if threads == 1:  # a device is driven from the thread that set it up
        yield from ((item, work(item)) for item in items)
        return
    pending: deque[tuple[A, AsyncResult[B]]] = deque()

    def is_full() -> bool:
        total = sum(size(item) for item, _ in pending)
        is_large = len(pending) > 1 and total > threads * _SIZE_FOR_A_THREAD
        return is_large or len(pending) >= threads

    # This pool's threads are daemons, so an error or Ctrl-C does not wait for their requests.
    with ThreadPool(threads) as pool:
        for item in items:
            pending.append((item, pool.apply_async(work, [item])))
            while is_full():
                oldest, result = pending.popleft()
                yield oldest, result.get()
        for item, result in pending:
            yield item, result.get()
