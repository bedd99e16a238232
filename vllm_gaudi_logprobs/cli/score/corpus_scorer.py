"""Scores documents with many windows under way at once, and gives them back in order."""

from collections import deque
from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass, replace
from functools import cache
from multiprocessing.pool import AsyncResult, ThreadPool
from typing import TypeVar

import numpy as np

from ..errors import CannotRun, Unscorable, describe, note
from . import divergence
from .contents import Conversation
from .corpus import Document
from .encoder import Encoded, Encoder
from .models import Model
from .outcomes import Array, FailedDocument, Outcome, ScoredDocument, Scores
from .stored import Origin
from .windows import Window, windows

A = TypeVar("A")
B = TypeVar("B")

# In tokens or bytes. Many long prompts at once would time out in the server's queue.
_SIZE_FOR_A_THREAD = 4096
_NOTHING = Encoded(np.empty(0, np.int32), np.empty(0, np.int32))


@dataclass
class Task:
    document: Document
    saved: ScoredDocument | None  # its row in the folder given with --against
    failure: str | None = None  # why it gets no scores


_Piece = tuple[Task, Encoded, Window | None]  # a document with nothing to score has no window


class CorpusScorer:
    def __init__(self, model: Model, origin: Origin, known_bos: int | None, skip: bool) -> None:
        """`known_bos` is the BOS token, with or without --bos. `skip` is --skip-failed."""
        self._model, self._origin, self._known_bos, self._skip = model, origin, known_bos, skip
        self._encoder = Encoder(model.tokenizer, origin.turns, origin.bos)
        self._note_once = cache(note)

    def run(
        self, tasks: Iterable[Task], advance: Callable[[float], object]
    ) -> Iterator[tuple[Task, Outcome]]:
        """Leaves out the documents that have nothing to score. `advance` is told of bytes done."""
        threads = self._model.concurrency
        encoded = _in_order(self._encode, tasks, lambda task: task.document.size, threads)
        pieces = (piece for pair in encoded for piece in self._pieces(*pair))
        whole: Scores | None = None
        for (task, tokens, window), scores in _in_order(self._score, pieces, _length, threads):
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
            whole = None

    def score_again(self, row: ScoredDocument) -> Array:
        """The logprobs of a saved document's first window."""
        tokens = Encoded(row.token_ids, row.positions)
        return self._ask(tokens, next(self._windows(tokens)), None)[0].logprobs

    def _encode(self, task: Task) -> Encoded:
        if not task.failure:
            with self._attempt(task):
                tokens = self._encoder.encode(task.document.content)
                return self._as_saved(task, tokens) if self._origin.against else tokens
        return _NOTHING

    def _as_saved(self, task: Task, ours: Encoded) -> Encoded:
        """The KL is defined only where both models have read the same tokens."""
        saved = Encoded(task.saved.token_ids, task.saved.positions) if task.saved else _NOTHING
        is_chat = isinstance(task.document.content, Conversation)
        if np.array_equal(ours.token_ids[ours.positions], saved.token_ids[saved.positions]):
            if not task.saved or np.array_equal(ours.token_ids, saved.token_ids):
                return saved
            if is_chat:  # many templates write today's date into the system prompt
                self._note_once("the chat template differs around the turns; using the saved one")
                return saved
        cause = "tokenizer or chat template" if is_chat else "tokenizer"
        raise CannotRun(f"its saved tokens are others, so they are from another {cause}")

    def _windows(self, tokens: Encoded) -> Iterator[Window]:
        origin = self._origin
        return windows(len(tokens.token_ids), tokens.positions, origin.window, origin.stride)

    def _pieces(self, task: Task, tokens: Encoded) -> Iterator[_Piece]:
        if not len(tokens.positions):
            yield task, tokens, None
        for window in self._windows(tokens):
            if window.begin and self._origin.bos is None and tokens.token_ids[0] == self._known_bos:
                self._note_once(
                    "a long document's later windows lack the BOS token that its first has; "
                    "some models, such as Gemma, score nonsense without it, and --bos adds it"
                )
            yield task, tokens, window

    def _score(self, piece: _Piece) -> Scores | None:
        task, tokens, window = piece
        if window and not task.failure:
            with self._attempt(task):
                saved = task.saved.scores.rows(window.entries) if task.saved else None
                scores, chosen = self._ask(tokens, window, saved.top_token_ids if saved else None)
                if saved and chosen is not None:
                    scores = divergence.compared(scores, chosen, saved, self._model.head_size)
                best = np.s_[:, : self._origin.top]
                ids, logprobs = scores.top_token_ids[best], scores.top_logprobs[best]
                return replace(scores, top_token_ids=ids, top_logprobs=logprobs)
        return None

    def _ask(
        self, tokens: Encoded, window: Window, ids: Array | None
    ) -> tuple[Scores, Array | None]:
        """The scores of a window's wanted tokens, and the logprobs of `ids` there."""
        prompt = tokens.token_ids[window.begin : window.end].tolist()
        if self._origin.bos is not None:
            prompt[0] = self._origin.bos
        # Row i scores token i + 1. The model gives every row from the first wanted one onward.
        wanted = tokens.positions[window.entries] - window.begin - 1
        start, kept = int(wanted[0]), wanted - wanted[0]
        padded = None
        if ids is not None:
            padded = np.full((kept[-1] + 1, ids.shape[1]), -1, np.int32)
            padded[kept] = ids
        scores, chosen = self._model.score(prompt, start, padded)
        scores = scores.rows(kept)
        scores.check()
        return scores, None if chosen is None else chosen[kept]

    @contextmanager
    def _attempt(self, task: Task) -> Iterator[None]:
        """An error stops the run and names the document, or fails that document alone."""
        try:
            yield
        except Exception as error:
            document, cause = task.document, describe(error)
            message = f"cannot score {document.place} (id {document.id!r}): {cause}"
            if not isinstance(error, Unscorable):
                raise CannotRun(message) from error
            if not self._skip:
                raise CannotRun(f"{message} (--skip-failed goes on without it)") from error
            task.failure = cause
            self._note_once(message)


def _length(piece: _Piece) -> int:
    window = piece[2]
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
