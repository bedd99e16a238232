"""One prompt's scores, kept as arrays, and the two forms that they take in vLLM's JSON."""

import functools
import itertools
from collections.abc import Iterable, Iterator
from typing import Any

import msgspec
import numpy as np
from vllm.logprobs import Logprob

from ..http.pacing import Parts
from .texts import Texts, texts_of

_ENTRIES_AT_ONCE = 2048  # about 130 KB of JSON
_LOWEST = -9999.0  # what vLLM writes for -inf, which JSON does not have


class _Entry(msgspec.Struct, gc=False):
    logprob: float
    rank: int
    decoded_token: str | None


class Diversion(list[None]):
    """Takes the place of the list in which vLLM would gather a sample's prompt logprobs."""

    scores: "PromptScores"


class PlaceholderRow(dict[int, Any]):
    """A row of one entry, whose text is the placeholder."""

    scores: "PromptScores"


class PromptScores:
    def __init__(self, text: str, length: int, echo_mask: list[bool], echo_as_ids: bool | None):
        """`text` is the placeholder's. `echo_as_ids` is None unless the scores are echoed."""
        self._text, self._echo_as_ids = text, echo_as_ids
        self._is_echoed = np.ones(length, bool)  # by position
        self._is_echoed[: len(echo_mask)] = echo_mask[:length]
        self._unscored = 1  # the positions before the first row
        # What vLLM's route sees in place of the scores. Its last row is a `PlaceholderRow`.
        self.placeholder: list[Any] = []
        self.drop()
        self._takes_arrays = True

    def divert(self, unscored: int) -> Diversion:
        self._unscored = unscored
        diversion = Diversion([None] * unscored)
        diversion.scores = self
        return diversion

    def keep(self, tensors: Any, tokenizer: Any) -> None:
        """Each of n samples brings the same scores, so those that come first serve for all."""
        if self._takes_arrays:
            self._takes_arrays = False
            self._table = texts_of(tokenizer, False)
            self._echo_table = texts_of(tokenizer, bool(self._echo_as_ids))
            self._ids, self._scores, self._ranks = (part.numpy() for part in tensors[:3])

    def drop(self) -> None:
        self._takes_arrays = False
        self._ids, self._ranks = np.empty((0, 1), np.int32), np.empty(0, np.int32)
        self._scores = np.empty((0, 1), np.float32)
        self._tokens: list[str] = []  # of the echoed rows
        self._text_length = 0  # of those together

    def prepare(self) -> Iterator[None]:
        """Does, in short steps, whatever can fail or must be known before the answer is built."""
        if self.placeholder or not len(self._ids):
            return
        for table in {self._table, self._echo_table}:
            for rows in self._slices(self._ids.shape[1]):
                yield from table.learn(self._ids[rows])
        if self._echo_as_ids is not None:
            for rows, found in self._texts(self._echo_table, 1):
                tokens = [row[0] or "" for row in itertools.compress(found, self._echoed(rows))]
                self._tokens += tokens
                self._text_length += sum(map(len, tokens))
                yield None
        # The placeholder is the first row that is echoed, so that an echo gets it too.
        first = self._unscored + int(self._echoed(slice(None)).argmax())
        row = PlaceholderRow({0: Logprob(0.0, None, self._text)})
        row.scores, self.placeholder = self, [*[None] * first, row]

    def write_prompt_logprobs(self) -> Parts:
        slices = self._texts(self._table, self._ids.shape[1])
        return _array([[None] * self._unscored], itertools.starmap(self._by_id, slices))

    def split_echo(self) -> tuple[int, int, int]:
        """How many echoed tokens have no row, how many have one, and the text length of those."""
        return int(self._is_echoed[: self._unscored].sum()), len(self._tokens), self._text_length

    def write_echo(self, rest: dict[str, list[Any]], most: int | None) -> Parts:
        """`rest` is vLLM's `logprobs` for the tokens before and after the rows."""
        before, width = self.split_echo()[0], self._ids.shape[1]
        most = width if most is None else min(most, width)
        slices = self._texts(self._echo_table, most + 1)
        ours: dict[str, Iterable[list[Any]]] = {
            "text_offset": self._offsets(sum(map(len, rest["tokens"][:before]))),
            "token_logprobs": (
                np.maximum(self._scores[rows, 0][self._echoed(rows)], _LOWEST).tolist()
                for rows in self._slices(1)
            ),
            "tokens": (self._tokens[rows] for rows in self._slices(1)),
            "top_logprobs": itertools.starmap(functools.partial(self._by_text, most), slices),
        }
        for number, (name, values) in enumerate(rest.items()):
            yield f'{"," if number else "{"}"{name}":'.encode()
            if name in ours:
                yield from _array([values[:before]], ours[name], [values[before:]])
            else:
                yield msgspec.json.encode(values)
        yield b"}"

    def _by_id(self, rows: slice, texts: list[list[Any]]) -> list[Any]:
        """A target that is also in the top k keeps its first place, and takes the later rank."""
        scores, ranks, objects = self._scores[rows], list(range(self._ids.shape[1])), []
        scores = np.where(scores == -np.inf, _LOWEST, scores)
        for row_ids, row_scores, rank, row_texts in zip(
            self._ids[rows].tolist(),
            scores.tolist(),
            self._ranks[rows].tolist(),
            texts,
            strict=True,
        ):
            ranks[0] = rank
            objects.append(
                dict(zip(row_ids, map(_Entry, row_scores, ranks, row_texts), strict=True))
            )
        return objects

    def _by_text(self, most: int, rows: slice, texts: list[list[Any]]) -> list[Any]:
        """Each row's first `most` different ids. Tokens of equal text keep their best score."""
        ids, objects = self._ids[rows], []
        repeats = (ids[:, 1:most] == ids[:, :1]).any(1).tolist()  # whether the target comes twice
        scores = np.maximum(self._scores[rows, : most + 1], _LOWEST).tolist()
        for row_texts, row_scores, repeat in zip(texts, scores, repeats, strict=True):
            del row_texts[most + repeat :]
            best = dict(zip(row_texts, row_scores, strict=False))
            if len(best) + repeat < len(row_texts):
                for text, score in zip(row_texts, row_scores, strict=False):
                    if score > best[text]:
                        best[text] = score
            objects.append(best)
        return list(itertools.compress(objects, self._echoed(rows)))

    def _offsets(self, offset: int) -> Iterator[list[int]]:
        for rows in self._slices(1):
            *offsets, offset = itertools.accumulate(map(len, self._tokens[rows]), initial=offset)
            yield offsets

    def _texts(self, table: Texts, width: int) -> Iterator[tuple[slice, list[list[Any]]]]:
        context: list[int] = []
        for rows in self._slices(width):
            yield rows, table.of_rows(self._ids[rows, :width], context)

    def _slices(self, width: int) -> Iterator[slice]:
        step = max(1, _ENTRIES_AT_ONCE // width)
        return (slice(first, first + step) for first in range(0, len(self._ids), step))

    def _echoed(self, rows: slice) -> Any:
        return self._is_echoed[self._unscored :][rows]


def _array(*sources: Iterable[list[Any]]) -> Parts:
    """One JSON array of the items of all these lists. No list is kept while the client reads."""
    comma = b""
    yield b"["
    for items in map(msgspec.json.encode, filter(None, itertools.chain(*sources))):
        yield comma + memoryview(items)[1:-1]
        comma = b","
    yield b"]"
