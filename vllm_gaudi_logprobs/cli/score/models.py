"""What `score` needs of a model, and in that form a server's two routes and a local model."""

import re
import secrets
from abc import ABC, abstractmethod
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np

from ... import settings
from ...client.arrays import ARRAY_ROUTE, PromptScores
from ...client.connection import Connection
from ...client.errors import Malformed, RequestFailure
from ...scoring.params import ScoringParams
from ...version import __version__
from ..answers import positions
from ..client import COMPLETIONS, TOKEN_ROUTE, Server
from ..errors import Unscorable, needs_extra, note
from ..status import Status
from .outcomes import Array, Scores
from .tokenizers import LocalTokenizer, ServedTokenizer, Tokenizer

_HEAD_SIZE = re.compile(r"prompt_logprob_token_ids: .*from 0 to (\d+)")  # in the route's refusal
_MINUS_INFINITY = -9999  # as /v1/completions spells it


@dataclass(frozen=True)
class Wanted:
    """What is requested for every window."""

    k: int  # at least 1
    m: int  # chosen ids in each row
    entropy: bool


class Model(ABC):
    name: str
    checkpoint: str
    url: str | None = None
    server: Server | None = None
    route: str
    longest_prompt: int | None
    default_window: int | None
    concurrency = 1
    tokenizer: Tokenizer
    head_size: int | None = None  # until it is known. A chosen id beyond it scores -inf.
    status: Status  # as the run began
    versions: dict[str, str | None]  # of vLLM and of the plugin
    _salt: Mapping[str, Any] = {}  # a field of each request, for a server

    @abstractmethod
    def score(
        self, prompt: Sequence[int], start: int, chosen: Array | None
    ) -> tuple[Scores, Array | None]:
        """Rows `start` onward, and the logprobs of their chosen ids, with NaN for unknown ones."""

    def forget(self) -> None:
        """Makes later prompts be computed afresh, and not served from a cache."""
        self._salt = {"cache_salt": secrets.token_hex(16)}


def connect(url: str, name: str | None, wanted: Wanted, concurrency: int) -> Model:
    server = Server(Connection(url, "VLLM_API_KEY", retry=True), name)
    if server.has_array_route():
        return _ArrayRoute(server, wanted, concurrency)
    model = (_TokenRoute if server.is_rust else _Completions)(server, wanted, concurrency)
    losses = ["is slower", *["saves no entropy"] * wanted.entropy]
    losses += ["gives a looser bound on the KL"] * bool(wanted.m)
    note(
        f"{server.url} has no {ARRAY_ROUTE}, so {model.route} is used, which "
        f"{' and '.join(losses)}. On Gaudi, `doctor` shows how to turn the route on."
    )
    if not ((plugin := model.status.plugin) and plugin.active):
        note("The plugin is not seen there. If that server is on Gaudi, its scores may be wrong.")
    return model


class _Served(Model):
    server: Server

    def __init__(self, server: Server, wanted: Wanted, concurrency: int) -> None:
        self.server, self._wanted, self.concurrency = server, wanted, concurrency
        self.name, self.checkpoint, self.url = server.model, server.checkpoint, server.url
        self.longest_prompt = self.default_window = server.longest_prompt
        self.tokenizer, self.status = ServedTokenizer(server), server.status()
        self.versions = {"vllm": server.vllm_version(), "plugin": self.status.plugin_version}


class _ArrayRoute(_Served):
    route = ARRAY_ROUTE

    def score(
        self, prompt: Sequence[int], start: int, chosen: Array | None
    ) -> tuple[Scores, Array | None]:
        try:
            answer = self._request(prompt, start, chosen)
        except RequestFailure as error:
            if not (found := _HEAD_SIZE.search(str(error))):
                raise
            self.head_size = int(found[1]) + 1  # a server tells it in no other way
            answer = self._request(prompt, start, chosen)
        top = answer.top_token_ids, answer.top_logprobs
        of_chosen = answer.prompt_token_id_logprobs
        # NaN would pass for "unknown", and lower the KL.
        if of_chosen is not None and np.isnan(of_chosen).any():
            raise Unscorable("its scores are NaN")
        return Scores(answer.logprobs, answer.ranks, *top, answer.entropy), of_chosen

    def _request(self, prompt: Sequence[int], start: int, chosen: Array | None) -> PromptScores:
        return self.server.client.score(
            prompt,
            prompt_logprobs=self._wanted.k,
            prompt_logprob_start=start,
            prompt_logprob_token_ids=None if chosen is None else _within(chosen, self.head_size),
            entropy=self._wanted.entropy,
            **self._salt,
        )


class _Completions(_Served):
    route = COMPLETIONS

    def score(
        self, prompt: Sequence[int], start: int, chosen: Array | None
    ) -> tuple[Scores, Array | None]:
        k = max(self._wanted.k, self._wanted.m)  # chosen ids can only be looked up in the top k
        rows = positions(self._request(prompt, k), prompt, k, echo=False)[start:]
        if any(len(row.top) != k or row.rank is None for row in rows):
            raise Malformed(f"the answer lacks ranks, or has no top {k}")
        logprobs = np.array([row.logprob for row in rows], np.float32)
        ids = np.array([[token for token, _ in row.top] for row in rows], np.int32)
        top = np.array([[value for _, value in row.top] for row in rows], np.float32)
        for values in (logprobs, top):
            values[values <= _MINUS_INFINITY] = -np.inf
        scores = Scores(logprobs, np.array([row.rank for row in rows], np.int32), ids, top)
        if chosen is None:
            return scores, None
        known = zip(map(dict, (row.top for row in rows)), chosen.tolist(), strict=True)
        return scores, np.array([[found.get(i, np.nan) for i in row] for found, row in known])

    def _request(self, prompt: Sequence[int], k: int) -> Any:
        return self.server.complete([prompt], k, echo=False, **self._salt)[0]


class _TokenRoute(_Completions):
    route = TOKEN_ROUTE

    def _request(self, prompt: Sequence[int], k: int) -> Any:
        return self.server.generate(prompt, k)


class LocalModel(Model):
    """A model that runs in this process."""

    def __init__(self, name: str, wanted: Wanted) -> None:
        settings.load()  # a bad one should not have to wait for a download
        with needs_extra("score,verify"):
            from ..local import Checkpoint, LocalScorer
        note(f"loading {name} ...")
        self._model, self._wanted = Checkpoint(name), wanted
        self._model.check_head()
        self.name = self.checkpoint = name
        self.route = "hpu" if self._model.move_to_hpu_if_any() else "cpu"
        self.longest_prompt = self._model.context
        # A server needs room for a sampled token, and must be able to take a saved window.
        self.default_window = self.longest_prompt and self.longest_prompt - 1
        self.tokenizer = LocalTokenizer(name, self._model.load_tokenizer)
        extras = wanted.entropy or wanted.m > 0
        self._scorer = LocalScorer(self._model, max(wanted.k, wanted.m), extras)
        self.head_size, self.status = self._scorer.vocab_size, Status(known_faults=[])
        self.versions = {"vllm": None, "plugin": __version__}

    def score(
        self, prompt: Sequence[int], start: int, chosen: Array | None
    ) -> tuple[Scores, Array | None]:
        if max(prompt) >= self._scorer.vocab_size:
            raise Unscorable(f"token id {max(prompt)} is not in the model's vocabulary")
        ids = None if chosen is None else _within(chosen, self.head_size)
        rows = self._scorer.rows(
            prompt, ScoringParams(self._wanted.k, start, ids, self._wanted.entropy)
        )
        top = rows.token_ids[:, 1:], rows.scores[:, 1:]
        entropy = rows.entropy[:, 0] if self._wanted.entropy else None
        scores = Scores(rows.scores[:, 0], rows.ranks[:, 0], *top, entropy)
        return scores, None if chosen is None else rows.chosen


def _within(ids: Array, head_size: int | None) -> Array:
    """Ids that the head lacks become -1, which pads."""
    return np.where(ids < head_size, ids, -1) if head_size else ids
