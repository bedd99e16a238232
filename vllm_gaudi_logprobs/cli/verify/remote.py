"""The requests with which `verify --url` tries a server."""

import secrets
from collections.abc import Callable, Sequence
from concurrent.futures import ThreadPoolExecutor
from dataclasses import replace

from ..answers import Malformed, Position, positions
from ..client import Server
from ..errors import CannotRun, note
from . import arrays
from .verdict import TOP, Case, judge

Reference = Callable[[Sequence[Sequence[int]]], Sequence[Sequence[Position]]]

_SHORTEST, _EDGES = (1, 2), (127, 128, 129, 130, 511, 512, 513, 514)  # N tokens have N - 1 rows
_KS = (0, 1, TOP)
_BLOCK = 128  # scores are reused in whole KV blocks


def served_reference(server: Server, with_entropy: bool) -> Reference:
    with_entropy = with_entropy and server.has_array_route()

    def reference(prompt: Sequence[int]) -> Sequence[Position]:
        try:
            (choice,) = server.complete([prompt], TOP, echo=False, cache_salt=_new_salt())
            found = positions(choice, prompt, TOP, echo=False)
            if with_entropy and found:
                scores = server.client.score(prompt, entropy=True, cache_salt=_new_salt())
                assert scores.entropy is not None
                entropies = scores.entropy.tolist()
                found = [replace(p, entropy=e) for p, e in zip(found, entropies, strict=True)]
        except Malformed as error:
            raise CannotRun(f"{server.url} is no good as a reference: {error}") from error
        return found

    return lambda prompts: [reference(prompt) for prompt in prompts]


def check_that_it_scores(server: Server, text: Sequence[int]) -> None:
    """Meets a refusal before the reference's long work. A fault may reach one length only."""
    for prompt in (text[:2], text):
        server.complete([prompt], 0, echo=False, cache_salt=_new_salt())


def out_of_reach(text: Sequence[int]) -> dict[str, bool]:
    """What a text may be too short for, by its name in `not_checked`."""
    return {"tile_edges": len(text) < max(_EDGES), "reuse": len(text) <= _BLOCK}


class Trial:
    """One text, cut into prompts in several ways, each with the reference's scores."""

    def __init__(
        self, server: Server, text: Sequence[int], reference: Reference, tolerance: float
    ) -> None:
        self._server, self._text, self._tolerance = server, text, tolerance
        # Passages of like length that differ in content: rows taken from another one will show.
        self._passages = [
            [text[0], *text[i * len(text) // 13 :][1 : 70 + 4 * i]] for i in range(12)
        ]
        # These leave the text at a block's edge, where the block's last row scores another token.
        edges = [edge for edge in (_BLOCK, 2 * _BLOCK) if edge < len(text)]
        self._forks = [[*text[:edge], *text[1:41]] for edge in edges]
        self._forks = [fork[: len(text)] for fork in self._forks]
        others = self._passages + self._forks  # every other prompt is a prefix of the text
        self._whole, *scores = reference([text, *others])
        self._others = dict(zip(map(tuple, others), scores, strict=True))

    def cases(self, array_route: bool) -> list[Case]:
        """The first case is the whole text."""
        text, salt = self._text, _new_salt()
        note(f"asking for all {len(text)} tokens ...")
        found = self._complete("whole text", [text], TOP, False, salt)
        found += self._complete("whole text", [text], 1, True)
        note("asking again, for scores that the server may reuse ...")
        found += self._complete("repeated", [text], TOP, False, salt)
        for i, fork in enumerate(self._forks):
            found += self._complete("shared prefix", [fork], 1, i % 2 == 1, salt)
        note("asking for shorter prompts ...")
        for i, length in enumerate(n for n in _SHORTEST + _EDGES if n < len(text)):
            label = "tile edge" if length in _EDGES else "shortest"
            found += self._complete(label, [text[:length]], _KS[i % 3], i % 2 == 1)
        if array_route:
            note("asking for arrays ...")
            found.append(self._arrays("whole text", 0, True, _new_salt()))
            found.append(self._arrays("repeated", 0, False, salt))
            found.append(self._arrays("shared prefix", (len(text) - 1) // 2, True, salt))
        note("asking concurrently ...")
        # Prompts of one request reach the engine together, so they are likeliest to share a step.
        groups = [self._passages[i : i + 3] for i in range(0, len(self._passages), 3)]
        with ThreadPoolExecutor(len(groups)) as pool:
            asked = [
                pool.submit(self._complete, "concurrent", group, _KS[i % 3], i % 2 == 1)
                for i, group in enumerate(groups)
            ]
        return found + [case for future in asked for case in future.result()]

    def _complete(
        self, label: str, prompts: Sequence[Sequence[int]], k: int, echo: bool, salt: str = ""
    ) -> list[Case]:
        choices = self._server.complete(prompts, k, echo, cache_salt=salt or _new_salt())
        found, route = [], "echo" if echo else "prompt_logprobs"
        for prompt, choice in zip(prompts, choices, strict=True):
            name = f"{label}, {len(prompt)} tokens, {route}, k = {k}"
            wanted = self._others.get(tuple(prompt), self._whole[: len(prompt) - 1])
            try:
                got = positions(choice, prompt, k, echo)
                found.append(judge(name, prompt, k, got, wanted, self._tolerance))
            except Malformed as problem:
                found.append(Case.malformed(name, prompt, problem))
        return found

    def _arrays(self, label: str, start: int, extras: bool, salt: str) -> Case:
        text, wanted = self._text, self._whole[start:]
        name = f"{label}, {len(text)} tokens, arrays, k = {TOP}, start = {start}"
        chosen = arrays.choose(wanted) if extras else None
        try:
            got = arrays.scoring(self._server, text, start, chosen, salt)
        except Malformed as problem:
            return Case.malformed(name, text, problem)
        return judge(name, text, TOP, got, wanted, self._tolerance, start)


def _new_salt() -> str:
    """A request with a salt of its own finds nothing in the cache, not even from an earlier run."""
    return secrets.token_urlsafe(32)
