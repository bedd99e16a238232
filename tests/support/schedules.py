"""Seeded random requests and events, for the engine tier and for the real runner."""

from dataclasses import dataclass

from tests.support.arrays import ask_for
from tests.support.models import prompt_of
from vllm_gaudi_logprobs.plugin.reuse import cache

KS = (0, 1, 5, 20)
STEPS = 14  # in which requests arrive or are aborted, and the cache is reset


@dataclass(frozen=True)
class Request:
    name: str
    prompt: list
    ask: object  # an `ScoringParams` for arrays, a k, or None
    max_tokens: int
    priority: int
    arrives: int
    aborted_at: int | None
    fails: bool  # its prompt ends in a token, for which the test makes the model give NaN


def draw_requests(choose, block, poison):
    """Prompts of up to 4 blocks. They share prefixes, which often end around a block's edge."""
    # One text recurs in every schedule, so that its scores or its KV blocks may be there already.
    texts = [prompt_of(3 * block + 1, seed) for seed in (0, choose.random())]
    usual_text, usual_k, requests = choose.choice(texts), choose.choice(KS), []
    for number in range(choose.randint(3, 7)):
        edge = choose.randint(1, 3) * block + choose.randint(-1, 1)
        shared = choose.choice([0, edge, edge, edge, 3 * block + 1, choose.randint(1, 3 * block)])
        prompt = choose.choice([*texts, *[usual_text] * 4])[:shared]
        # A prompt that ends just short of a block needs another while it decodes.
        tails = [0, 1, choose.randrange(block), (-shared - choose.randint(1, 3)) % block]
        prompt += prompt_of(max(choose.choice(tails), int(not shared)), choose.random())
        fails = choose.random() < 0.1
        prompt += [poison] * 2 * fails
        k = choose.choice([*KS, *[usual_k] * 4])
        start = choose.randrange(max(len(prompt) - 1, 1))
        options = {"m": choose.choice([0, 0, 3, 20]), "entropy": choose.random() < 0.5}
        options["temperature"] = (1, 1, 2, 0.7)[number % 4]
        arrays = ask_for(len(prompt), k, choose.choice([0, start]), **options)
        ask = choose.choice([None, None, k, k, k, k, k, arrays, arrays])
        ask = k if fails else ask
        max_tokens = 1 if ask is arrays else choose.choice([1, 2, 6, 12])
        max_tokens = choose.choice([1, max_tokens]) if isinstance(ask, int) else max_tokens
        arrives = choose.choice([0, 0, 1, choose.randint(0, 6)])
        aborted_at = arrives + choose.randint(0, 5) if choose.random() < 0.2 else None
        priority = choose.randint(0, 3)
        requests.append(
            Request(f"r{number}", prompt, ask, max_tokens, priority, arrives, aborted_at, fails)
        )
    return requests


def draw_resets(choose):
    """The steps before which running requests are preempted by force."""
    return choose.sample(range(1, 9), choose.choice([0, 0, 1, 2]))


def draw_pauses(choose):
    """The steps before which the engine is paused, with its caches kept, and gets new weights."""
    return choose.sample(range(1, 7), choose.choice([0, 0, 1, 2]))


def draw_cache_size(choose, block):
    """In bytes: ample, or with room for only a few blocks."""
    return choose.choice([2**30, 2**30, 2 * (2048 + 176 * block)])


def resize_cache(scheduler, size):
    """Any one prompt may fill it, so that one prompt's entries evict another's."""
    cache._PARTS = 1
    scores = scheduler.score_keeper.reuse.cache
    scores.max_bytes = size
    return scores
