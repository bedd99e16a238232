"""Each token's text, as vLLM gives it beside a score, from a table that fills as ids appear."""

import functools
from collections.abc import Iterator
from types import SimpleNamespace
from typing import Any

import numpy as np
from numpy.typing import NDArray
from vllm.tokenizers.detokenizer_utils import convert_ids_list_to_tokens
from vllm.v1.engine.logprobs import LogprobsProcessor

_CONTEXT = 4  # vLLM looks back this many tokens for the start of a split character
_LEARNT_AT_ONCE = 256
_COMPLETIONS_KEPT = 2**16


class Texts:
    def __init__(self, tokenizer: Any, as_ids: bool) -> None:
        self._tokenizer, self._as_ids = tokenizer, as_ids
        self._texts = np.empty(0, object)  # by id
        self._is_known = np.empty(0, bool)
        # These tokens end within a character. Their text is empty, unless they complete one.
        self._partial: set[int] = set()
        corrector = object.__new__(LogprobsProcessor)  # its correction needs only a tokenizer
        corrector.tokenizer = SimpleNamespace(decode=self._decode)
        self._complete = functools.lru_cache(_COMPLETIONS_KEPT)(
            lambda token, context: corrector._correct_decoded_token(token, list(context))
        )

    def learn(self, ids: NDArray[np.int32]) -> Iterator[None]:
        """Adds these ids to the table, a few in each step."""
        if (more := int(ids.max(initial=-1)) + 1 - len(self._texts)) > 0:
            self._texts = np.append(self._texts, np.empty(more, object))
            self._is_known = np.append(self._is_known, np.zeros(more, bool))
        new = np.unique(ids[~self._is_known[ids]]).tolist()
        for first in range(0, len(new), _LEARNT_AT_ONCE):
            some = new[first : first + _LEARNT_AT_ONCE]
            for token, text in zip(some, self._spell(some), strict=True):
                if text and text.endswith("\N{REPLACEMENT CHARACTER}"):
                    self._partial.add(token)
                self._texts[token] = "" if token in self._partial else text
            self._is_known[some] = True
            yield None
        yield None

    def of_rows(self, ids: NDArray[np.int32], context: list[int]) -> list[list[Any]]:
        """The texts of consecutive rows. Column 0 is the prompt's own token.

        `context` has the prompt's tokens since its last whole character, and is kept up to date.
        No earlier token can change a text, so the same few completions recur.
        """
        texts: list[list[Any]] = self._texts[ids].tolist()
        if self._partial:
            for number, (target, row) in enumerate(zip(ids[:, 0].tolist(), texts, strict=True)):
                if before := tuple(context):
                    for column, token in enumerate(ids[number].tolist()):
                        if token in self._partial:
                            row[column] = self._complete(token, before)
                context[:] = () if row[0] else (*before, target)[-_CONTEXT:]
        return texts

    def _spell(self, ids: list[int]) -> list[str | None]:
        if self._as_ids:
            return [f"token_id:{token}" for token in ids]
        if self._tokenizer is None:
            return [None] * len(ids)
        known = self._in_the_tokenizer(ids)
        # `max_token_id` may be one too high, and a vocabulary may have gaps.
        names = self._tokenizer.convert_ids_to_tokens(known)
        known = [token for token, name in zip(known, names, strict=True) if name is not None]
        texts = dict(zip(known, convert_ids_list_to_tokens(self._tokenizer, known), strict=True))
        return [texts.get(token, "") for token in ids]

    def _decode(self, ids: list[int]) -> Any:
        return self._tokenizer.decode(self._in_the_tokenizer(ids))

    def _in_the_tokenizer(self, ids: list[int]) -> list[int]:
        """A model may have more ids. Some tokenizers give no text for those, and others raise."""
        last = self._tokenizer.max_token_id
        return [token for token in ids if token <= last]


texts_of = functools.lru_cache(4)(Texts)  # a model swap brings another tokenizer
