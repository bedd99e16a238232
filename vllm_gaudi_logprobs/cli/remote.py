"""The requests with which `verify --url` tries a server."""

from collections.abc import Callable, Sequence
from concurrent.futures import ThreadPoolExecutor

from .client import Server, positions
from .errors import CannotVerify
from .verdict import TOP, Case, Malformed, Position, judge

Reference = Callable[[Sequence[int]], Sequence[Position]]

_EDGES = (1, 2, 127, 128, 129, 130, 511, 512, 513, 514)  # N tokens have N - 1 rows
_KS = (0, 1, TOP)


def served_reference(server: Server) -> Reference:
    def reference(prompt: Sequence[int]) -> Sequence[Position]:
        try:
            return positions(server.complete([prompt], TOP, echo=False)[0], prompt, TOP, echo=False)
        except Malformed as error:
            raise CannotVerify(f"{server.url} is no good as a reference: {error}") from error

    return reference


def cases(
    server: Server,
    prompt: Sequence[int],
    reference: Reference,
    tolerance: float,
    progress: Callable[[str], None],
) -> list[Case]:
    """The first case is the whole prompt."""
    # Passages of like length that differ in content: rows that one takes from another will show.
    passages = [[prompt[0], *prompt[i * len(prompt) // 13 :][1 : 70 + 4 * i]] for i in range(12)]
    progress("computing the reference")
    whole = reference(prompt)
    expected = {tuple(passage): reference(passage) for passage in passages}

    def ask(label: str, prompts: Sequence[Sequence[int]], k: int, echo: bool) -> list[Case]:
        found, choices = [], server.complete(prompts, k, echo)
        if len(choices) != len(prompts):
            raise CannotVerify(
                f"{server.url} gave {len(choices)} choices for {len(prompts)} prompts"
            )
        for tokens, choice in zip(prompts, choices, strict=True):
            route = "echo" if echo else "prompt_logprobs"
            name = f"{label}, {len(tokens)} tokens, {route}, k = {k}"
            wanted = expected.get(tuple(tokens), whole[: len(tokens) - 1])
            try:
                got = positions(choice, tokens, k, echo)
                found.append(judge(name, tokens, k, got, wanted, tolerance))
            except Malformed as problem:
                found.append(Case.malformed(name, tokens, problem))
        return found

    progress(f"asking for all {len(prompt)} tokens")
    found = ask("whole text", [prompt], TOP, False) + ask("whole text", [prompt], 1, True)
    progress("asking for lengths around tile edges")
    for i, length in enumerate(n for n in _EDGES if n < len(prompt)):
        found += ask("tile edge", [prompt[:length]], _KS[i % 3], i % 2 == 1)
    progress("asking concurrently")
    # Prompts of one request reach the engine together, so they are likeliest to share a step.
    groups = [passages[i : i + 3] for i in range(0, len(passages), 3)]
    with ThreadPoolExecutor(len(groups)) as pool:
        asked = [
            pool.submit(ask, "concurrent", g, _KS[i % 3], i % 2 == 1) for i, g in enumerate(groups)
        ]
    return found + [case for future in asked for case in future.result()]
