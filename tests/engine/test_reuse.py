"""The score cache, around vLLM's real scheduler. A block has 16 tokens."""

import gc
import tracemalloc
from unittest import mock

import pytest
import torch
from vllm.lora.request import LoRARequest
from vllm.v1.engine.core import EngineCore

from tests.engine.loop import Loop
from tests.support.arrays import ask_for, rows_of_output
from tests.support.checks import FP32, assert_positions, assert_rows
from tests.support.models import prompt_of
from vllm_gaudi_logprobs.plugin.scheduler.jobs import jobs
from vllm_gaudi_logprobs.plugin.scheduler.reuse import reuse_of
from vllm_gaudi_logprobs.scoring.ask import Ask

PREFIX = prompt_of(64)
FIRST, SECOND = ([*PREFIX, 1, *prompt_of(9, seed)] for seed in range(2))


@pytest.fixture(params=["sync", "async"])
def new_loop(request, register, llama):
    def make(cache_mb="1", **options):
        register(CACHE_MB=cache_mb)
        return Loop(llama, is_async=request.param == "async", **options)

    return make


@pytest.fixture
def reused(llama):
    def check(loop, prompt, ask, name=None, **options):
        """Scores the prompt, unless it was added as `name`. Returns how many tokens were cached."""
        if name is None:
            loop.add("a", prompt, ask, **options)
        output = loop.run()[name or "a"]
        if isinstance(ask, Ask):
            assert_rows(rows_of_output(output), prompt, llama.reference(prompt), ask)
        elif ask is not None:
            assert_positions(output.prompt_logprobs, prompt, llama.reference(prompt), ask, FP32)
        return output.num_cached_tokens

    return check


@pytest.mark.parametrize("budget", [40, 400])
def test_requests_that_arrive_together_compute_their_prefix_once(new_loop, reused, budget):
    loop, prompts = new_loop(budget=budget), [FIRST, SECOND, FIRST]
    for number, prompt in enumerate(prompts):
        loop.add(str(number), prompt, 2, max_tokens=1)
    assert [reused(loop, p, 2, str(number)) for number, p in enumerate(prompts)] == [0, 64, 64]
    assert loop.computed == 74 + 10 + 10


def test_an_entry_serves_no_more_than_it_holds(new_loop, reused):
    loop, entropy = new_loop(), Ask(3, entropy=True)
    asks = [5, 0, 5, 6, 6, entropy, entropy, 3, ask_for(74, m=1), 2]
    assert [reused(loop, FIRST, ask) for ask in asks] == [0, 64, 64, 0, 64, 0, 64, 64, 0, 64]


@pytest.mark.parametrize(("shared", "cached"), [(47, 32), (48, 32), (49, 48)])
def test_prompts_that_part_around_a_blocks_edge(new_loop, reused, shared, cached):
    """A block's last row scores the first token of the next."""
    loop = new_loop()
    reused(loop, FIRST, 1)
    assert reused(loop, PREFIX[:shared] + prompt_of(30), 1) == cached
    assert reused(loop, FIRST[:48], 1) == 32 and reused(loop, FIRST[:49], 1) == 48


def test_blocks_without_scores_and_scores_without_blocks(new_loop, reused):
    loop = new_loop(blocks=8)
    assert [reused(loop, FIRST, ask) for ask in (None, 1, 1)] == [0, 0, 64]
    reused(loop, prompt_of(110), None)  # takes every KV block
    assert [reused(loop, FIRST, 1) for _ in range(2)] == [0, 64]
    reuse_of(loop.scheduler).cache.clear()
    assert [reused(loop, FIRST, 1) for _ in range(2)] == [0, 64]


@pytest.mark.parametrize("cache_mb", ["0", "1"])
def test_a_start_offset_reads_the_prefix_cache_without_any_scores(new_loop, reused, cache_mb):
    loop = new_loop(cache_mb)
    reused(loop, FIRST, None)
    assert reused(loop, FIRST, Ask(1, 40)) == 32
    assert reused(loop, FIRST, 1) == 0  # the first block's rows were never scored
    assert reused(loop, FIRST, Ask(1, 40)) == (64 if cache_mb == "1" else 32)


@pytest.mark.parametrize("after", [1, 2])
@pytest.mark.parametrize("budget", [40, 400])
def test_the_first_request_is_aborted(new_loop, reused, budget, after):
    loop = new_loop(budget=budget)
    loop.add("first", FIRST, 2, max_tokens=9)
    loop.add("b", SECOND, 2, max_tokens=9)
    for _ in range(after):
        loop.step()
    loop.abort("first")
    assert reused(loop, SECOND, 2, "b") >= 32


def test_the_first_request_is_preempted_and_resumes_from_its_own_rows(new_loop, reused):
    loop = new_loop(blocks=8, budget=40, long_prefill_token_threshold=20)
    loop.add("other", prompt_of(60), None, max_tokens=3)
    loop.add("first", FIRST, 2)
    reused(loop, FIRST, 2, "first")
    assert loop.preemptions and loop.computed < 60 + 2 + 74 + 1 + 48
    assert reused(loop, SECOND, 2) == 64


@pytest.mark.parametrize("position", [20, 70])
def test_a_failed_row_fails_only_those_who_count_on_it(new_loop, reused, llama, position):
    def poison(module, args, output):
        is_first = args[0].shape[1] == 74 and not seen
        seen.append(True)
        return output.index_fill(1, torch.tensor([position]), torch.nan) if is_first else output

    loop, seen = new_loop(budget=400), []
    loop.add("first", FIRST, 2)
    loop.add("b", SECOND, 2)
    with llama.model.model.norm.register_forward_hook(poison):
        done = loop.run()
    assert "NaN" in done["first"].outputs[0].stop_reason
    if position < 64:
        assert "NaN" in done["b"].outputs[0].stop_reason
    else:
        assert reused(loop, SECOND, 2, "b") == 64
    assert reused(loop, SECOND, 2) == (16 if position < 64 else 64)


def test_salts_and_adapters_keep_apart(new_loop, reused):
    loop, (one, two) = new_loop(), (LoRARequest(str(n), n, f"/{n}") for n in (1, 2))
    options = [{}, {"salt": "x"}, {"salt": "y"}, {"lora": one}, {"lora": two}]
    assert [reused(loop, FIRST, 1, **option) for option in options * 2] == [0] * 5 + [64] * 5


@pytest.mark.parametrize("how", ["a new id", "in place", "added in place", "removed"])
def test_another_adapter_under_the_same_name_is_computed_in_full(new_loop, reused, how):
    loop, old = new_loop(), LoRARequest("tuned", 1, "/old")
    in_place = LoRARequest("tuned", 1, "/old", load_inplace=True)
    new = {"a new id": LoRARequest("tuned", 2, "/old"), "in place": in_place}.get(how, old)
    assert [reused(loop, FIRST, 1, lora=old) for _ in range(2)] == [0, 64]
    core = mock.Mock(scheduler=loop.scheduler)
    if how == "added in place":
        EngineCore.add_lora(core, in_place)
    elif how == "removed":
        EngineCore.remove_lora(core, 1)
    assert [reused(loop, FIRST, ask, lora=new) for ask in (1, 1, Ask(1, 40))] == [0, 0, 0]


def test_after_a_refused_reset_nothing_is_reused_until_one_succeeds(new_loop, reused, logged):
    loop = new_loop()
    loop.add("running", FIRST, 1)
    loop.step()
    assert not loop.scheduler.reset_prefix_cache() and "was not reset" in logged.text
    assert [reused(loop, FIRST, ask) for ask in (1, 1, Ask(1, 40))] == [0, 0, 0]
    assert loop.scheduler.reset_prefix_cache()
    assert [reused(loop, FIRST, 1) for _ in range(2)] == [0, 64]


def test_a_reset_forgets_the_scores(new_loop, reused):
    loop = new_loop()
    reused(loop, FIRST, 1)
    assert loop.scheduler.reset_prefix_cache() and reuse_of(loop.scheduler).cache.nbytes == 0
    assert [reused(loop, FIRST, ask) for ask in (None, 1)] == [0, 0]


def test_the_least_recently_used_goes_first_and_a_huge_k_flushes_little(new_loop, reused):
    loop, prompts = new_loop(), [prompt_of(17, seed) for seed in range(12)]
    cache = reuse_of(loop.scheduler).cache
    reused(loop, prompts[0], 1)
    cache.max_bytes = 10 * cache.nbytes
    for prompt in [*prompts[1:10], prompts[0], *prompts[10:]]:
        reused(loop, prompt, 1)
    for k in (20, 1000):  # a block of the first would fit in the cache, but not in its share
        reused(loop, prompt_of(100), k)
    assert cache.nbytes == cache.max_bytes
    assert [reused(loop, prompts[n], 1) for n in (0, 3, 11, 1)] == [16, 16, 16, 0]


def test_the_counted_size_covers_the_real_one(register, llama, reused):
    register()
    loop = Loop(llama, budget=1000)
    cache = reuse_of(loop.scheduler).cache
    tracemalloc.start()
    try:
        reused(loop, prompt_of(1000), 1)
        gc.collect()
        counted, before = cache.nbytes, tracemalloc.get_traced_memory()[0]
        cache.clear()
        freed = before - tracemalloc.get_traced_memory()[0]
    finally:
        tracemalloc.stop()
    assert counted / 2 < freed < counted


def test_a_sliding_window_model_is_computed_in_full(new_loop, reused, monkeypatch):
    monkeypatch.setattr("vllm.config.ModelConfig.get_sliding_window", lambda config: 4096)
    loop = new_loop()
    assert [reused(loop, FIRST, 1) for _ in range(2)] == [0, 0]


def test_a_waiting_request_costs_no_buffer(new_loop):
    loop = new_loop()
    for number in range(50):
        loop.add(str(number), prompt_of(100, number), 1)
    loop.step()
    assert sum(request in jobs for request in loop.scheduler.requests.values()) == 1
