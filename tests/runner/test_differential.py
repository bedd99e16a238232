"""The same random traffic on stock and with the plugin. Set TRAFFIC for a longer run.

Wherever stock gives a request what it gives that request alone, so must the plugin. Seeded
draws under async scheduling are exempt, since load changes those on stock too.
"""

import collections
import contextlib
import os
import random

import pytest

from tests.runner import events
from tests.runner.environment import STOCK
from tests.runner.harness import NGRAM, Engine
from tests.support.models import prompt_of

ROUNDS = -(-int(os.environ.get("TRAFFIC", "24")) // 2)
OPTIONS = {"max_model_len": 512, "max_num_batched_tokens": 2048}


def draw_options(choose):
    from vllm.sampling_params import StructuredOutputsParams

    options = {"max_tokens": choose.choice([1, 1, 3, 8])}
    if choose.random() < 0.5:
        options |= {"temperature": choose.choice([0.5, 1.5]), "seed": choose.randrange(1000)}
        sampled = {"top_k": 5, "top_p": 0.7, "min_p": 0.2, "n": 2}
        options |= {name: value for name, value in sampled.items() if choose.random() < 0.25}
    others = {
        "allowed_token_ids": choose.sample(range(1, 100), 4),
        "logit_bias": {choose.randrange(1000): 5.0},
        "frequency_penalty": 1.5,
        "presence_penalty": -1.0,
        "repetition_penalty": 1.8,
        "min_tokens": 1,
        "logprobs": choose.choice([0, 1, 3]),
    }
    options |= {name: value for name, value in others.items() if choose.random() < 0.2}
    if choose.random() < 0.04:  # rarely, since it often stops stock
        options |= {"bad_words": ["a"], "allowed_token_ids": [65, 66, 67]}
    if "allowed_token_ids" not in options and choose.random() < 0.08:
        options["structured_outputs"] = StructuredOutputsParams(regex="[a-z]{40}")
    return options


def draw_greedy_options(choose):
    """Only those with which stock can verify drafts."""
    options = {"bad_words": ["a"], "min_tokens": 1}
    options = {name: value for name, value in options.items() if choose.random() < 0.1}
    return options | {"max_tokens": choose.choice([1, 3, 8, 8])}


def draw_traffic(choose, draw):
    """Each request's event, and the script of them all."""
    shared, requests, script = prompt_of(260, choose.random()), {}, []
    for number in range(choose.randint(3, 7)):
        prompt = shared[: choose.choice([0, 130, 260, 260])]
        prompt += prompt_of(choose.randint(1, 60), choose.random())
        name, k = f"r{number}", choose.choice([None, None, 1])
        requests[name] = events.add(name, prompt, k, **draw(choose))
        script += [requests[name], events.steps(choose.choice([0, 0, 0, 1, 2, 4]))]
    return requests, script


def is_same(one, other):
    def numbers(output):
        samples = sorted(output.outputs, key=lambda sample: sample.index)
        rows = [row for sample in samples for row in sample.logprobs or ()]
        scores = [entry.logprob for row in rows for _, entry in sorted(row.items())]
        return ([list(s.token_ids) for s in samples], [sorted(row) for row in rows]), scores

    (ids, scores), (other_ids, other_scores) = numbers(one), numbers(other)
    return ids == other_ids and scores == pytest.approx(other_scores, abs=1e-3)


def chunks(done, name):
    """The forwards that its prompt took, for all of its samples."""
    starts = (at[0] for step in done.schedule for each, at in step.items() if each.endswith(name))
    return sum(start < len(done[name].prompt_token_ids) for start in starts)


@pytest.mark.parametrize("scheduling", ["sync", "async", "drafts"])
def test_no_request_fares_worse_than_on_stock(llama, scheduling):
    options, seen = OPTIONS | {"async_scheduling": scheduling == "async"}, collections.Counter()
    draw = draw_options
    if scheduling == "drafts":
        options, draw = options | {"speculative_config": NGRAM}, draw_greedy_options
    with Engine(llama, **options) as ours, contextlib.ExitStack() as stack:

        def new_stock():
            stack.close()
            return stack.enter_context(Engine(llama, STOCK, **options))

        stock = new_stock()
        for number in range(3 * ROUNDS):
            if number >= ROUNDS and seen["as on stock"] > 2 * ROUNDS:
                break  # otherwise stock has stopped so often that too little was compared
            choose = random.Random(seed := f"{scheduling} {number}")
            start = [events.reset(), events.limit_chunks(choose.choice([0, 0, 100]))]
            requests, script = draw_traffic(choose, draw)
            got = ours.play(*start, *script)
            assert got.keys() == requests.keys()
            try:
                theirs = stock.play(*start, *script)
            except Exception:
                seen["rounds that stop stock"] += 1
                stock = new_stock()
                continue
            for name, request in requests.items():
                if is_same(got[name], theirs[name]):
                    seen["as on stock"] += 1
                    continue
                is_cut_otherwise = chunks(got, name) != chunks(theirs, name)
                if scheduling == "async" and "seed" in request.args[2] and is_cut_otherwise:
                    # There each chunk uses up a draw, so stock is like itself alone only by luck.
                    seen["seeded, in another number of chunks"] += 1
                    continue
                alone = stock.play(*start, request)[name]
                if is_same(theirs[name], alone):
                    # On stock a request can inherit the options of one that has ended.
                    stock = new_stock()
                    alone = stock.play(*start, request)[name]
                assert not is_same(theirs[name], alone), f"{name} of {seed!r}: {request.args[2]}"
                seen["mended" if is_same(got[name], alone) else "unlike alone on both"] += 1
    print(dict(seen))
    assert seen["as on stock"] > 2 * ROUNDS
