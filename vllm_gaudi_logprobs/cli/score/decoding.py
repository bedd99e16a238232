"""Compares what a server generates with its own prompt scores of the same tokens.

A decode runs other kernels than a prompt does, so right prompt scores say nothing about it.
"""

import math
from dataclasses import dataclass
from typing import Any

import numpy as np

from ..client import Server, is_refused_as_wrong
from ..errors import CannotRun, Unscorable, describe
from ..status import Status
from . import divergence
from .corpus_scorer import CorpusScorer, check_server_limits
from .outcomes import Array, ScoredDocument
from .stored import Origin

_STEPS = 16  # tokens generated after each prefix
_BLOCK = 128  # tokens in a KV block
_PREFIXES = 4
NOT_DECODED = dict.fromkeys(("decoding_kl", "worst_decoding", "longest_prefix"))


@dataclass(frozen=True)
class _Continuation:
    tokens: list[int]
    top_token_ids: Array  # [tokens, k]
    top_logprobs: Array  # [tokens, k]


class DecodingCheck:
    def __init__(self, server: Server, status: Status, scorer: CorpusScorer, saved: Origin) -> None:
        self._server, self._scorer, self._k = server, scorer, saved.top
        # A prefix and its continuation fit a window, since the server may refuse a longer prompt.
        room = min(max(saved.window, 2 * _STEPS), server.longest_prompt or saved.window)
        self._steps = max(min(_STEPS, room // 2), 2)
        self._most_tokens = max(room - self._steps, 1)
        self._longest: list[tuple[str | int, list[int]]] = []  # documents' ids and prefixes
        # On Gaudi, a request for logprobs fails beside drafts, and may stop the engine. The plugin
        # holds the drafts back if the request also scores its prompt.
        self.may_go_without_drafts = status.speculates is not False
        self._fields = {"prompt_logprobs": 0} if self.may_go_without_drafts else {}

    def check_that_it_generates(self) -> None:
        """Meets a refusal before the corpus's long work."""
        try:
            self._generate([[1, 1]], steps=2)
        except CannotRun as error:
            check_server_limits(error)
            raise _cannot_check(error) from error

    def add(self, row: ScoredDocument) -> None:
        length = min(int(row.positions[-1]), self._most_tokens)
        if len(self._longest) < _PREFIXES or length > len(self._longest[-1][1]):
            self._longest.append((row.id, row.token_ids[:length].tolist()))
            self._longest.sort(key=lambda document: -len(document[1]))
            del self._longest[_PREFIXES:]

    def summary(self) -> dict[str, Any]:
        longest = len(self._longest[0][1])
        # The third prefix's continuation goes on into a new KV block.
        lengths = (longest, longest // 4 + 1, _BLOCK - _STEPS // 2, 8)
        documents = zip(self._longest * _PREFIXES, lengths, strict=False)
        ids = {tuple(tokens[:length]): name for (name, tokens), length in documents}
        groups = [[prefix] for prefix in ids] + [list(ids)]  # each alone, and then all together
        cases: list[dict[str, Any]] = []
        for group in groups:
            for prefix, result in zip(group, self._results(group), strict=True):
                case = {"id": ids[prefix], "prefix_tokens": len(prefix), "together": len(group) > 1}
                cases.append(case | result)
        return {
            "decoding_kl": sum(case["kl"] for case in cases) / len(cases),
            "worst_decoding": max(cases, key=lambda case: case["kl"]),
            "longest_prefix": longest,
        }

    def _results(self, group: list[tuple[int, ...]]) -> list[dict[str, Any]]:
        """A request that fails, although the first one was served, counts against the model."""
        prefixes = [list(prefix) for prefix in group]
        try:
            pairs = zip(prefixes, self._generate(prefixes, self._steps), strict=True)
            return [{"kl": self._kl(*pair), "error": None} for pair in pairs]
        except CannotRun as error:
            check_server_limits(error)
            if not isinstance(error, Unscorable) or is_refused_as_wrong(error):
                raise _cannot_check(error) from error
            return [{"kl": math.inf, "error": describe(error)}] * len(group)

    def _generate(self, prefixes: list[list[int]], steps: int) -> list[_Continuation]:
        choices = self._server.continue_greedily(prefixes, steps, self._k, **self._fields)
        try:
            found = [_continuation(choice["logprobs"], self._k) for choice in choices]
        except (AttributeError, LookupError, TypeError, ValueError) as error:
            raise CannotRun(f"the answer has no readable top logprobs ({error!r})") from error
        if min(len(it.tokens) for it in found) < 2:  # the first token comes from the prefill
            raise CannotRun("the server generated fewer than two tokens")
        return found

    def _kl(self, prefix: list[int], generated: _Continuation) -> float:
        """The mean of KL(decode || prompt scores), over the decode's top ids."""
        if np.isnan(generated.top_logprobs).any():
            raise Unscorable("the logprobs of its generated tokens are NaN")
        rows = np.arange(len(generated.tokens)) + len(prefix) - 1
        prompt = prefix + generated.tokens
        scores, chosen = self._scorer.score_rows(prompt, rows, generated.top_token_ids)
        assert chosen is not None
        ceiling = scores.top_logprobs[:, -1:]
        return float(divergence.lower_bound(generated.top_logprobs, chosen, ceiling).mean())


def _continuation(logprobs: Any, k: int) -> _Continuation:
    def token_id(name: str) -> int:
        return int(name.removeprefix("token_id:"))

    # A sampled token that ties with others may be listed beside the top k.
    tops = [sorted(top.items(), key=lambda pair: -pair[1])[:k] for top in logprobs["top_logprobs"]]
    tokens = [token_id(name) for name in logprobs["tokens"]]
    ids = np.array([[token_id(name) for name, _ in top] for top in tops], np.int32)
    values = np.array([[value for _, value in top] for top in tops], np.float32)
    return _Continuation(tokens, ids.reshape(len(tokens), k), values)


def _cannot_check(error: CannotRun) -> CannotRun:
    return CannotRun(f"cannot check decoding: {error} (--no-decoding leaves that out)")
