"""The same random traffic on stock and with the plugin. Set TRAFFIC for a longer run.

Each sample must be what stock gives in the same traffic, or else what stock gives it alone. The
model runs in fp32, so that neither chunks nor neighbours move a number.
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

ROUNDS = -(-int(os.environ.get("TRAFFIC", "26")) // 2)
OPTIONS = {"max_model_len": 512, "max_num_batched_tokens": 2048, "dtype": "float32"}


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


def samples_of(output):
    return sorted(output.outputs, key=lambda sample: sample.index)


def is_same(one, other):
    def numbers(sample):
        rows = [sorted(row.items()) for row in sample.logprobs or ()]
        ids = [list(sample.token_ids), *([token for token, _ in row] for row in rows)]
        return ids, [entry.logprob for row in rows for _, entry in row]

    (ids, scores), (other_ids, other_scores) = numbers(one), numbers(other)
    return ids == other_ids and scores == pytest.approx(other_scores, abs=1e-3)


def script_alone(done, request, index, scheduling):
    """One sample of a request, as a request of its own."""
    _, (name, prompt, _), options = request.args
    req_id = f"{index}_{name}" if "n" in options else name
    if "seed" in options:
        options = options | {"n": 1, "seed": options["seed"] + index}
    # Under async scheduling each chunk uses up a seeded draw, so the chunks must be the same.
    ends = [sum(step[req_id]) for step in done.schedule if req_id in step and scheduling == "async"]
    cuts = events.cut_at(name, [end for end in ends if end < len(prompt)])
    return events.reset(), events.add(name, prompt, None, **options), cuts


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
                pairs = zip(samples_of(got[name]), samples_of(theirs[name]), strict=True)
                unlike = [sample for sample, other in pairs if not is_same(sample, other)]
                seen["as on stock alone" if unlike else "as on stock"] += 1
                for sample in unlike:
                    alone = script_alone(got, request, sample.index, scheduling)
                    if not is_same(sample, stock.play(*alone)[name].outputs[0]):
                        stock = new_stock()  # there a request can inherit an ended one's options
                        expected = stock.play(*alone)[name].outputs[0]
                        assert is_same(sample, expected), f"{name} of {seed!r}: {request.args[2]}"
    print(dict(seen))
    assert seen["as on stock"] > 2 * ROUNDS
