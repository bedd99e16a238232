"""Decides whether one prompt's scores agree with the reference's.

Rounding errors are small and scattered; a row in the wrong place is off by several nats. So the
limits are on runs of positions and on the sum, with a looser one for a single position.
"""

import math
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from itertools import pairwise

from ..answers import Malformed, Position
from ..contradictions import contradict

TOP = 5  # the largest k that is asked for
WINDOW = 16
BF16_TOLERANCE, FP32_TOLERANCE = 0.5, 0.002
QUANTIZED_TOLERANCE = 1.0  # such a server rounds values that the reference does not


@dataclass(frozen=True)
class Case:
    name: str
    prompt: Sequence[int]
    log_likelihood: float
    reference_log_likelihood: float
    errors: Sequence[float]  # for token `start` + 1 onward
    problems: Sequence[str]
    start: int = 0

    @classmethod
    def malformed(cls, name: str, prompt: Sequence[int], problem: Malformed) -> "Case":
        return cls(name, prompt, math.nan, math.nan, [], [str(problem)])


def judge(
    name: str,
    prompt: Sequence[int],
    k: int,
    got: Sequence[Position],
    reference: Sequence[Position],
    tolerance: float,
    start: int = 0,
) -> Case:
    """`got` and `reference` score token `start` + 1 onward."""
    pairs = list(zip(got, reference, strict=True))
    errors = [_distance(a.logprob, b.logprob) for a, b in pairs]
    problems = list(_disorder(prompt, k, got, start))[:1]

    if (worst := max(errors, default=0)) > 6 * tolerance:
        problems.append(f"token {start + errors.index(worst) + 1} is off by {worst:.3g} nats")
    # Ties move a rank by a factor however precise the scores are, so its limit has a floor.
    ranks = [abs(math.log(max(a.rank, 1) / b.rank)) if a.rank and b.rank else 0 for a, b in pairs]
    for what, series, limit in (
        ("logprobs", errors, tolerance),
        ("top logprobs or their ids", [_top_error(a, b) for a, b in pairs], tolerance),
        ("logprobs of the chosen ids", [_chosen_error(a, b) for a, b in pairs], tolerance),
        ("entropies", [_entropy_error(a, b) for a, b in pairs], tolerance),
        ("logs of the ranks", ranks, 1.5 * max(tolerance, BF16_TOLERANCE)),
    ):
        sums = [sum(series[i : i + WINDOW]) for i in range(max(1, len(series) - WINDOW + 1))]
        if (worst := max(sums)) > WINDOW * limit:
            first, count = start + sums.index(worst) + 1, min(WINDOW, len(series))
            problems.append(
                f"the {what} of tokens {first} to {first + count - 1} "
                f"are off by {worst / count:.3g} on average"
            )
    total, expected = sum(a.logprob for a in got), sum(b.logprob for b in reference)
    if _distance(total, expected) > tolerance * (len(got) / 10 + 2 * math.sqrt(len(got))):
        problems.append(f"the log-likelihood is {total:.3f}, not {expected:.3f}")
    return Case(name, prompt, total, expected, errors, problems, start)


def _distance(a: float, b: float) -> float:
    return 0.0 if a == b else math.inf if math.isnan(a - b) else abs(a - b)


def _top_error(got: Position, reference: Position) -> float:
    """An id that the reference does not list can be no better than the last that it does."""
    known, last = dict(reference.top), reference.top[-1][1]
    errors = [
        max(_distance(value, known.get(token, min(value, last))), _distance(value, at_that_place))
        for (token, value), (_, at_that_place) in zip(got.top, reference.top, strict=False)
    ]
    return sum(errors) / max(len(errors), 1)


def _chosen_error(got: Position, reference: Position) -> float:
    """The chosen ids are taken from the reference's top, and -1 pads them."""
    known = {-1: -math.inf, **dict(reference.top)}
    errors = [_distance(value, known[token]) for token, value in got.chosen]
    return sum(errors) / max(len(errors), 1)


def _entropy_error(got: Position, reference: Position) -> float:
    if got.entropy is None:
        return 0
    if reference.entropy is not None:
        return _distance(got.entropy, reference.entropy)
    # The reference's top still gives a floor, as no other token is likelier than its last.
    last = reference.top[-1][1]
    floor = -last - sum(math.exp(value) * (value - last) for _, value in reference.top)
    return max(floor - got.entropy, 0) if math.isfinite(got.entropy) else math.inf


def _disorder(prompt: Sequence[int], k: int, got: Sequence[Position], start: int) -> Iterator[str]:
    """What needs no reference, and no tolerance."""
    for index, position in enumerate(got, start + 1):
        top, rank = dict(position.top), position.rank
        if position.logprob > 1e-3:
            yield f"token {index} has a positive logprob; is --logprobs-mode set to logits?"
        if len(top) != k or min(top, default=0) < 0:
            yield f"token {index} does not have {k} distinct, valid top ids"
        if any(a < b for a, b in pairwise(top.values())):
            yield f"the top logprobs of token {index} are not best first"
        listed = list(top), list(top.values())
        chosen = dict(position.chosen)
        if chosen and contradict((list(chosen), list(chosen.values())), listed):
            yield f"token {index} has one logprob for a chosen id and another in the top {k}"
        if prompt[index] in top:
            if contradict(([prompt[index]], [position.logprob]), listed, tolerance=0):
                yield f"token {index} has one logprob as the target and another in the top {k}"
        elif top and position.logprob > min(top.values()):
            yield f"token {index} belongs in its top {k}, but is not there"
        elif rank is not None and rank <= k:
            yield f"token {index} has rank {rank}, but is not in its top {k}"
