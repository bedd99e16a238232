"""Scores documents with many windows under way at once, and gives them back in order."""

from collections import deque
from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass, replace
from multiprocessing.pool import AsyncResult, ThreadPool
from typing import TypeVar

import numpy as np

from ..errors import CannotRun, describe
from . import divergence
from .corpus import Document
from .models import Model
from .scores import Scored, Scores
from .windows import Window, windows

A = TypeVar("A")
B = TypeVar("B")

# In tokens or characters. Many long prompts at once would time out in the server's queue.
_SIZE_UNDER_WAY = 131_072


@dataclass(frozen=True)
class Task:
    document: Document
    saved: Scored | None  # its row in the folder given with --against


_Piece = tuple[Task, list[int], Window]


@dataclass(frozen=True)
class Job:
    model: Model
    window: int
    stride: int
    top: int
    is_comparing: bool

    def run(
        self, tasks: Iterable[Task], advance: Callable[[float], object]
    ) -> Iterator[tuple[Task, Scored]]:
        """Leaves out the documents that have nothing to score. `advance` is told of bytes done."""
        threads = self.model.concurrency
        tokenized = _in_order(self._tokenize, tasks, lambda task: len(task.document.text), threads)

        def pieces() -> Iterator[_Piece]:
            for task, tokens in tokenized:
                if len(tokens) < 2:
                    advance(task.document.size)
                for window in windows(len(tokens), self.window, self.stride):
                    yield task, tokens, window

        scored = _in_order(self._score, pieces(), lambda p: p[2].end - p[2].begin, threads)
        parts = []
        for (task, tokens, window), scores in scored:
            document = task.document
            parts.append(scores)
            advance(document.size * len(scores.logprobs) / (len(tokens) - 1))
            if window.end == len(tokens):
                ids = np.array(tokens, np.int32)
                yield task, Scored(document.index, document.id, ids, Scores.join(parts))
                parts = []

    def _tokenize(self, task: Task) -> list[int]:
        with _naming(task.document):
            text = task.document.text
            tokens = self.model.tokenize(text) if text.strip() else []
            same = tokens == task.saved.token_ids.tolist() if task.saved else len(tokens) < 2
            if self.is_comparing and not same:
                raise CannotRun("its saved tokens are others, so they are from another tokenizer")
        return tokens

    def _score(self, piece: _Piece) -> Scores:
        task, tokens, window = piece
        rows = slice(window.first - 1, window.end - 1)
        saved = task.saved and task.saved.scores
        ids = saved.top_token_ids[rows] if saved else None
        with _naming(task.document):
            scores, chosen = self.model.score(tokens[window.begin : window.end], window.start, ids)
            scores.check()
        if saved and ids is not None and chosen is not None:
            scores = divergence.compared(scores, chosen, ids, saved.top_logprobs[rows])
        top_ids, top_logprobs = scores.top_token_ids, scores.top_logprobs
        return replace(
            scores, top_token_ids=top_ids[:, : self.top], top_logprobs=top_logprobs[:, : self.top]
        )


@contextmanager
def _naming(document: Document) -> Iterator[None]:
    try:
        yield
    except Exception as error:
        name = f"{document.place} (id {document.id!r})"
        raise CannotRun(f"cannot score {name}: {describe(error)}") from error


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
        return len(pending) >= threads or (len(pending) > 1 and total > _SIZE_UNDER_WAY)

    # This pool's threads are daemons, so an error or Ctrl-C does not wait for their requests.
    with ThreadPool(threads) as pool:
        for item in items:
            pending.append((item, pool.apply_async(work, [item])))
            while is_full():
                oldest, result = pending.popleft()
                yield oldest, result.get()
        for item, result in pending:
            yield item, result.get()
