"""Reads the scores out of a server's answers, and checks their form."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

from ..client.errors import Malformed as Malformed


@dataclass(frozen=True)
class Position:
    """The scores at one token, for each token of a prompt but its first."""

    logprob: float
    rank: int | None  # `echo` gives none
    top: Sequence[tuple[int, float]]  # id and logprob, in the order given
    entropy: float | None = None
    chosen: Sequence[tuple[int, float]] = ()  # id and logprob, for the ids that were asked for


def positions(choice: Any, prompt: Sequence[int], k: int, echo: bool) -> list[Position]:
    """The prompt's scores in a choice of /v1/completions."""
    try:
        entries = _echoed(choice["logprobs"], prompt) if echo else choice["prompt_logprobs"]
        if len(entries) != len(prompt) or entries[0] is not None:
            raise Malformed(f"{len(entries)} entries for {len(prompt)} tokens, or the first is set")
        return [_position(entries[i], i, str(prompt[i]), k) for i in range(1, len(prompt))]
    except (AttributeError, LookupError, TypeError, ValueError) as error:
        raise Malformed(f"the answer has no readable prompt logprobs ({error!r})") from error


def _echoed(logprobs: Any, prompt: Sequence[int]) -> list[Any]:
    """In the form of `prompt_logprobs`, less the sampled token at the end."""
    if logprobs["tokens"][:-1] != [f"token_id:{token}" for token in prompt]:
        raise Malformed("the echoed tokens are not the prompt")
    entries: list[Any] = [logprobs["top_logprobs"][0]]
    for index in range(1, len(prompt)):
        top = logprobs["top_logprobs"][index]
        if top[logprobs["tokens"][index]] != logprobs["token_logprobs"][index]:
            raise Malformed(f"token {index} has two different logprobs")
        entries.append(top)
    return entries


def _position(entries: Any, index: int, token: str, k: int) -> Position:
    # `echo` and the Rust front end give bare logprobs, under names such as token_id:7.
    entries = {
        name.removeprefix("token_id:"): entry if isinstance(entry, dict) else {"logprob": entry}
        for name, entry in entries.items()
    }
    if token not in entries:
        raise Malformed(f"entry {index} lacks the prompt's token")
    # The target is listed once: among the top k if it is one of them, else beside them.
    top = [
        (int(name), entry) for name, entry in entries.items() if name != token or len(entries) == k
    ]
    top.sort(key=lambda pair: pair[1].get("rank", -pair[1]["logprob"]))
    if any(entry.get("rank", place) != place for place, (_, entry) in enumerate(top, 1)):
        raise Malformed(f"the top ranks of entry {index} are not 1 to {k}")
    pairs = [(token_id, float(entry["logprob"])) for token_id, entry in top]
    return Position(float(entries[token]["logprob"]), entries[token].get("rank"), pairs)
