"""Reuse on Granite 4-H, whose recurrent state the runner restores on a hit.

Set SCHEDULES for a longer run of the random schedules.
"""

import collections
import functools
import os
import random
from dataclasses import replace

import pytest

from tests.runner import events, probes
from tests.runner.environment import ARRAYS, VLLM
from tests.runner.events import add, limit_chunks, limit_steps, steps
from tests.runner.families import MAMBA, NARROW
from tests.runner.harness import Engine
from tests.runner.tiny import Tiny
from tests.support.models import prompt_of
from tests.support.schedules import STEPS, draw_cache_size, draw_requests
from vllm_gaudi_logprobs.scoring.params import ScoringParams

pytestmark = pytest.mark.skipif(VLLM < (0, 26), reason="no hybrid model reuses on v0.24.0")

BLOCK, POISON = 256, 999
text = functools.partial(prompt_of, vocab_size=POISON)
CONTEXT = text(BLOCK + 40)


@pytest.fixture(scope="module")
def granite(tmp_path_factory):
    return Tiny("granitemoehybrid", MAMBA | NARROW).save(tmp_path_factory.mktemp("granite"))


@pytest.fixture(scope="module", params=["sync", "async"])
def shared_engine(request, granite):
    """The sync scheduler cuts prompts between KV blocks, the async one between Mamba chunks."""
    options = {"max_num_batched_tokens": 1024, "num_gpu_blocks_override": 24}
    options |= {"max_model_len": 5 * BLOCK}
    options |= {"enable_prefix_caching": True, "scheduler_reserve_full_isl": False}
    with Engine(granite, ARRAYS, async_scheduling=request.param == "async", **options) as engine:
        yield engine


@pytest.fixture
def engine(shared_engine):
    shared_engine.play(events.reset(), limit_steps(1024), events.limit_score_cache(2**30))
    return shared_engine


def cached(engine, prompt, params=1, *before):
    output = engine.play(*before, add("a", prompt, params, max_tokens=1))["a"]
    engine.assert_right(output, params)
    return output.num_cached_tokens


@pytest.mark.parametrize("own", [30, 700], ids=["short endings", "endings of several chunks"])
def test_the_third_prompt_at_the_latest_reuses_a_context(engine, own):
    prompts = [CONTEXT + text(own, seed) for seed in range(4)]
    hits = [cached(engine, prompt, 1, limit_chunks(BLOCK * (own > BLOCK))) for prompt in prompts]
    assert hits[0] == 0 and hits[2:] == [BLOCK] * 2


def test_a_start_offset_reuses_only_trusted_states(engine):
    prompt, params = CONTEXT + text(700), ScoringParams(1, BLOCK + 9)
    engine.play(limit_chunks(BLOCK), add("unscored", prompt, None))
    assert [cached(engine, prompt, params, limit_chunks(BLOCK)) for _ in range(2)] == [0, BLOCK]


def test_a_nan_spoils_no_state_that_another_prompt_reads(engine):
    """Its chunk starts inside the context's block, whose state the same forward writes."""
    bad = add("bad", [*CONTEXT, POISON, *text(600)], 1, max_tokens=1)
    script = [limit_steps(128), bad, steps(1), limit_steps(384)]
    done = engine.run(probes.play_with_nan_embedding, POISON, script)
    assert "NaN" in done["bad"].outputs[0].stop_reason
    prompts = [CONTEXT + text(30, seed) for seed in range(3)]
    assert [cached(engine, prompt) for prompt in prompts][-1] == BLOCK


def play_at_random(engine, seed):
    choose = random.Random(seed)
    requests = [
        replace(r, prompt=[POISON if token < 0 else token % POISON for token in r.prompt])
        for r in draw_requests(choose, BLOCK, poison=-1)
    ]
    script = [
        limit_steps(choose.choice([BLOCK + 50, 400, 700, 1024])),
        limit_chunks(choose.choice([0, 0, BLOCK, BLOCK + 128])),
        events.limit_score_cache(draw_cache_size(choose, BLOCK)),
    ]
    upsets = {choose.randint(1, 8): events.preempt, choose.randint(1, 40): events.reset}
    for now in range(STEPS):
        for r in requests:
            script += [add(r.name, r.prompt, r.ask, max_tokens=r.max_tokens)] * (now == r.arrives)
            script += [events.abort(r.name)] * (now == r.aborted_at)
        script += [upsets[now](), steps(1)] if now in upsets else [steps(1)]
    done = engine.run(probes.play_with_nan_embedding, POISON, script)

    seen = collections.Counter(preempted=len(done.preempted), reset=len(done.forced))
    for r in requests:
        if r.name not in done:
            assert r.aborted_at is not None
            seen["aborted"] += 1
        elif r.fails:
            assert "NaN" in done[r.name].outputs[0].stop_reason
            seen["NaN"] += 1
        elif r.ask is not None:
            engine.assert_right(done[r.name], r.ask)
            if r.max_tokens == 1:  # a neighbour's NaN can reach a decode, on stock too
                engine.assert_greedy(done[r.name], 1)
            seen["hit" if done[r.name].num_cached_tokens else "computed"] += 1
    # Whatever states the schedule has left in the cache must serve later prompts rightly.
    for prompt in [r.prompt for r in requests if r.ask is not None and not r.fails][:3]:
        seen["hit afterwards"] += cached(engine, prompt, 0) > 0
    return seen


def test_every_score_is_right_under_random_schedules(engine):
    seen, kinds = collections.Counter(), {"preempted", "reset", "aborted", "NaN", "hit"}
    kinds |= {"hit afterwards"}
    least = int(os.environ.get("SCHEDULES", "6"))
    for seed in range(least + 30):
        if seed >= least and seen.keys() >= kinds:
            break
        seen += play_at_random(engine, seed)
    print("ERR", dict(seen))
    assert seen.keys() >= kinds
