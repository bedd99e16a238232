"""The score cache, around vLLM's real scheduler. A block has 16 tokens."""

import functools
import gc
import tracemalloc
from types import SimpleNamespace
from unittest import mock

import pytest
from vllm.config import ModelConfig
from vllm.lora.request import LoRARequest
from vllm.v1.engine.core import EngineCore

from tests.engine.loop import HAS_LOOKAHEAD, WINDOW, Loop, failing
from tests.support.arrays import ask_for, rows_of_output
from tests.support.checks import FP32, assert_positions, assert_rows
from tests.support.models import prompt_of
from vllm_gaudi_logprobs.plugin import install
from vllm_gaudi_logprobs.plugin.http.feature import STATUS_METHOD
from vllm_gaudi_logprobs.plugin.reuse import sharing
from vllm_gaudi_logprobs.scoring.params import ScoringParams

PREFIX = prompt_of(64)
FIRST, SECOND = ([*PREFIX, 1, *prompt_of(9, seed)] for seed in range(2))


def cache_of(loop):
    return loop.scheduler.score_keeper.reuse.cache


def core_of(loop):
    return mock.Mock(scheduler=loop.scheduler)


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
        if isinstance(ask, ScoringParams):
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


def test_each_temperature_reuses_only_its_own_scores(new_loop, reused):
    loop, hot, cold = new_loop(), ScoringParams(2, temperature=2), ScoringParams(2, temperature=0.5)
    asks = [hot, 2, cold, hot, 2, ScoringParams(2), cold, ScoringParams(2, start=40, temperature=3)]
    assert [reused(loop, FIRST, ask, max_tokens=1) for ask in asks] == [0, 0, 0, 64, 64, 64, 64, 32]


def test_an_entry_serves_no_more_than_it_holds(new_loop, reused):
    loop, entropy = new_loop(), ScoringParams(3, entropy=True)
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
    cache_of(loop).clear()
    assert [reused(loop, FIRST, 1) for _ in range(2)] == [0, 64]


def test_a_start_offset_needs_trusted_blocks_but_no_scores(new_loop, reused):
    loop = new_loop()
    reused(loop, FIRST, None)
    assert [reused(loop, FIRST, ask_for(74, 1, 40, m=1)) for _ in range(2)] == [0, 32]
    assert reused(loop, FIRST, 1) == 0  # the first block's rows were never scored
    assert reused(loop, FIRST, ScoringParams(1, 40)) == 64


@pytest.mark.parametrize(
    "options",
    [
        {"max_tokens": 2},
        {"seed": 1, "temperature": 1.0},
        {"extra_args": {"kv_transfer_params": {"do_remote_prefill": True}}},
    ],
    ids=["decodes", "draws with a seed", "prefilled elsewhere"],
)
def test_any_other_scored_request_neither_reads_nor_supplies(new_loop, reused, options):
    loop = new_loop()
    assert [reused(loop, FIRST, 1, **each) for each in (options, {}, options, {})] == [0, 0, 0, 64]


def test_an_unscored_request_cannot_reach_trusted_blocks(new_loop, reused):
    loop = new_loop()
    reused(loop, FIRST, 1, seed=1, temperature=0)  # as lm-eval sends it
    salts = (None, loop.scheduler.score_keeper.reuse.salts._salts[0].hex())
    assert [reused(loop, FIRST, None, salt=salt) for salt in salts] == [0, 0]
    assert [reused(loop, FIRST, ask) for ask in (None, 1)] == [64, 64]


def test_a_request_that_waits_for_a_prefix_lets_others_pass(new_loop, reused):
    loop = new_loop(budget=400)
    for name, prompt, k in (("a", FIRST, 1), ("b", SECOND, 1), ("c", prompt_of(9), None)):
        loop.add(name, prompt, k)
    loop.step()
    assert loop.computed == 74 + 9
    assert reused(loop, SECOND, 1, "b") == 64


@pytest.mark.parametrize("why", ["k", "temperature", "salt", "many steps left"])
def test_nobody_waits_for_what_it_cannot_soon_use(new_loop, why):
    chunk = 20 if why == "many steps left" else 74
    loop = new_loop(budget=400, long_prefill_token_threshold=chunk)
    loop.add("a", FIRST, 1)
    ask = {"k": 2, "temperature": ScoringParams(1, temperature=2)}.get(why, 1)
    loop.add("b", SECOND, ask, salt="x" if why == "salt" else None)
    loop.step()
    assert loop.computed == 2 * chunk


def test_a_blocked_request_is_salted_only_once(new_loop, reused):
    loop = new_loop(blocks=8, budget=400)
    loop.add("long", prompt_of(60), None, max_tokens=20)
    with mock.patch.object(sharing, "salted", wraps=sharing.salted) as salted:
        loop.add("a", FIRST, 1)
        for _ in range(10):
            loop.step()
    assert "a" not in loop.done and salted.call_count == 1
    reused(loop, FIRST, 1, "a")


@pytest.mark.parametrize("after", [1, 2])
@pytest.mark.parametrize("budget", [40, 400])
def test_the_first_request_is_aborted(new_loop, reused, budget, after):
    loop = new_loop(budget=budget)
    loop.add("first", FIRST, 2)
    loop.add("b", SECOND, 2)
    for _ in range(after):
        loop.step()
    loop.abort("first")
    assert reused(loop, SECOND, 2, "b") == (64 if "first" in loop.done else 0)


def test_a_preempted_request_supplies_its_blocks_once_it_has_ended(new_loop, reused):
    loop = new_loop(blocks=8, budget=40, long_prefill_token_threshold=20)
    loop.add("other", prompt_of(60), None, max_tokens=3)
    loop.add("first", FIRST, 2)
    reused(loop, FIRST, 2, "first")
    assert loop.preemptions and reused(loop, SECOND, 2) == 64


def test_a_failed_request_fails_nobody_who_shares_its_prefix(new_loop, reused, llama):
    loop = new_loop(budget=400)
    for name, prompt in (("bad", FIRST), ("b", SECOND), ("c", SECOND)):
        loop.add(name, prompt, 2)
    with failing(llama, FIRST):
        assert "NaN" in loop.run()["bad"].outputs[0].stop_reason
    assert [reused(loop, SECOND, 2, name) for name in "bc"] == [0, 0]  # neither waits twice
    assert reused(loop, SECOND, 2) == 64


@pytest.mark.parametrize("max_tokens", [1, 3])
def test_only_what_a_failed_request_touched_is_dropped(new_loop, reused, llama, max_tokens):
    loop, other = new_loop(), prompt_of(70)
    ask = 2 if max_tokens == 1 else None  # a scored request that decodes is among the unscored
    for prompt in (SECOND, other):
        reused(loop, prompt, 2)
    loop.add("bad", FIRST, 2, max_tokens)
    with failing(llama, FIRST):
        assert "NaN" in loop.run()["bad"].outputs[0].stop_reason
    assert [reused(loop, SECOND, ask), reused(loop, other, 2)] == [0, 64]


def test_salts_and_adapters_keep_apart(new_loop, reused):
    loop, (one, two) = new_loop(), (LoRARequest(str(n), n, f"/{n}") for n in (1, 2))
    options = [{}, {"salt": "x"}, {"salt": "y"}, {"lora": one}, {"lora": two}]
    assert [reused(loop, FIRST, 1, **option) for option in options * 2] == [0] * 5 + [64] * 5


OLD = LoRARequest("tuned", 1, "/old")
IN_PLACE = LoRARequest("tuned", 1, "/old", load_inplace=True)


def refused_reset(loop):
    loop.add("running", prompt_of(9), None, max_tokens=3)
    loop.step()
    assert not loop.scheduler.reset_prefix_cache()


def request_in_place(loop):
    loop.add("reloads", prompt_of(9), None, lora=IN_PLACE)
    loop.run()


CHANGES = {
    "pause": Loop.pause,
    "reset": lambda loop: loop.scheduler.reset_prefix_cache(),
    "refused reset": refused_reset,
    "call to the workers": lambda loop: EngineCore.collective_rpc(core_of(loop), "reload_weights"),
    "adapter added": lambda loop: EngineCore.add_lora(core_of(loop), IN_PLACE),
    "adapter removed": lambda loop: EngineCore.remove_lora(core_of(loop), 1),
    "request that loads in place": request_in_place,
}


@pytest.mark.parametrize("ask", [1, ScoringParams(1, 70)], ids=["whole", "offset"])
@pytest.mark.parametrize("change", CHANGES)
def test_what_may_change_the_weights_ends_sharing_until_it_resumes(new_loop, reused, change, ask):
    loop = new_loop()
    assert [reused(loop, FIRST, ask, lora=OLD) for _ in range(2)] == [0, 64]
    CHANGES[change](loop)
    assert cache_of(loop).nbytes == 0
    assert [reused(loop, FIRST, ask, lora=OLD) for _ in range(2)] == [0, 64]


def test_a_request_that_waited_through_a_change_reads_nothing_older(new_loop, reused):
    loop, ask = new_loop(blocks=9, budget=400), ScoringParams(1, 70)
    reused(loop, FIRST, ask)
    loop.add("long", prompt_of(50), None, max_tokens=9)
    loop.add("waits", FIRST, ask)
    for _ in range(3):
        loop.step()
    assert "waits" not in loop.done
    loop.pause()
    assert reused(loop, FIRST, ask, "waits") == 0


@pytest.mark.parametrize("budget", [40, 400])
def test_a_request_that_ran_through_a_change_supplies_nothing(new_loop, reused, budget):
    loop = new_loop(budget=budget)
    loop.add("spans", FIRST, 1)
    loop.step()
    loop.pause()
    loop.run()
    assert cache_of(loop).nbytes == 0 and reused(loop, FIRST, ScoringParams(1, 70)) == 0


def test_nothing_is_shared_while_a_request_reloads_its_adapter(new_loop, reused):
    loop = new_loop()
    loop.add("reloads", prompt_of(9), None, max_tokens=20, lora=IN_PLACE)
    for name in "bc":
        loop.add(name, FIRST, 1, lora=OLD)
        while name not in loop.done:
            loop.step()
    assert "reloads" not in loop.done
    assert [reused(loop, FIRST, 1, name) for name in "bc"] == [0, 0]
    assert [reused(loop, FIRST, 1, lora=OLD) for _ in range(2)] == [0, 64]


def test_another_adapter_under_the_same_name_shares_nothing_with_the_first(new_loop, reused):
    loop, new = new_loop(), LoRARequest("tuned", 2, "/old")
    assert [reused(loop, FIRST, 1, lora=lora) for lora in (OLD, new, new)] == [0, 0, 64]


def test_the_plugins_own_question_to_the_workers_changes_nothing(new_loop, reused):
    loop = new_loop()
    reused(loop, FIRST, 1)
    core = core_of(loop)
    core.collective_rpc = functools.partial(EngineCore.collective_rpc, core)
    core.model_executor.collective_rpc.return_value = [("fused", {})]
    answer = getattr(EngineCore, STATUS_METHOD)(core)
    assert (answer["scorer"], answer["reuse"]) == ("fused", "on") and answer["cache_bytes"] > 0
    assert reused(loop, FIRST, 1) == 64


def test_the_least_recently_used_goes_first_and_a_huge_k_flushes_little(new_loop, reused):
    loop, prompts = new_loop(), [prompt_of(17, seed) for seed in range(12)]
    cache = cache_of(loop)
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
    cache = cache_of(loop)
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


@pytest.mark.parametrize(
    ("options", "reason", "said"),
    [
        ({}, "on", "on, among scored requests whose max_tokens is 0 or 1"),
        ({"caching": False}, "prefix_caching", "--enable-prefix-caching turns it on"),
        ({"cache_mb": "0"}, "cache_mb", "_CACHE_MB is 0"),
        ({"model": {"attention_chunk_size": 32}}, "model", "attends in chunks"),
        ({"cache_dtype": "fp8_inc"}, "kv_cache", "ACCEPT_FAULTS=fp8_cache turns it on"),
    ],
)
def test_start_up_says_whether_reuse_is_on(new_loop, reused, logged, options, reason, said):
    loop = new_loop(**options)
    (line,) = [message for message in logged.messages if "reuse is" in message]
    assert said in line and loop.scheduler.score_keeper.reuse_state.label == reason
    cached = [reused(loop, FIRST, ask) for ask in (1, 1, ScoringParams(1, 40))]
    assert cached == ([0, 64, 64] if reason == "on" else [0, 0, 0])


def test_an_operator_may_accept_reuse_with_an_fp8_cache(register, llama, reused):
    register(ACCEPT_FAULTS="fp8_cache")
    loop = Loop(llama, cache_dtype="fp8_inc")
    assert [reused(loop, FIRST, 1) for _ in range(2)] == [0, 64]


def test_nothing_is_shared_if_new_weights_could_go_unnoticed(register, llama, reused, logged):
    register()
    from vllm_gaudi.v1.worker.hpu_model_runner import HPUModelRunner

    model = SimpleNamespace(
        compute_logits=llama.model.lm_head, modules=llama.model.modules, forward=llama.model.forward
    )
    with mock.patch.object(HPUModelRunner, "get_model", lambda runner: model):
        loop = Loop(llama)
    assert [reused(loop, FIRST, 1) for _ in range(2)] == [0, 0]
    assert loop.scheduler.score_keeper.reuse_state.label == "weights"
    assert sum("reuse is off, since the model has no load_w" in it for it in logged.messages) == 1


def test_a_model_that_calls_itself_hybrid_is_not_cleared_by_its_kv_groups(register, llama):
    register()
    with mock.patch.object(ModelConfig, "is_hybrid", True):
        assert Loop(llama).scheduler.score_keeper.reuse_state.label == "model"


def test_an_exception_turns_reuse_off_and_starts_the_engine(register, llama, reused):
    register(WORKAROUNDS_OFF="window_too_wide_across_chunks", ACCEPT_FAULTS="all")
    fault = install.FAULTS["window_too_wide_across_chunks"]
    with mock.patch.object(fault, "guards_reuse", side_effect=AttributeError):
        loop = Loop(llama)
    assert [reused(loop, FIRST, 1) for _ in range(2)] == [0, 0]


def test_a_lookup_that_passes_our_hook_by_reaches_no_untrusted_block(new_loop, reused):
    loop = new_loop()
    del loop.scheduler.kv_cache_manager.get_computed_blocks
    reused(loop, FIRST, None)
    assert reused(loop, FIRST, ScoringParams(1, 70)) == 0


def test_inside_a_trainer_only_the_prompts_of_one_batch_share(register, llama, reused):
    """The trainer may write the weights' tensors between two batches, and tell nobody."""
    register()
    loop = Loop(llama, executor="external_launcher")
    for _ in range(2):
        for name in "ab":
            loop.add(name, FIRST, 1)
        assert [reused(loop, FIRST, 1, name) for name in "ab"] == [0, 64]


@pytest.mark.parametrize("off", ["", "window_too_wide_across_chunks"])
def test_a_sliding_window_model_reuses_only_with_a_right_mask(register, llama, reused, off):
    register(WORKAROUNDS_OFF=off, ACCEPT_FAULTS="all")  # the double has no layer to clear it by
    loop = Loop(llama, model=WINDOW)
    assert [reused(loop, FIRST, 1) for _ in range(2)] == [0, 0 if off else 64]


@pytest.mark.skipif(not HAS_LOOKAHEAD, reason="this vLLM hashes each block at its end")
def test_hashes_that_lag_behind_the_prompt(new_loop, reused):
    loop, prompt = new_loop(lookahead=3), FIRST[:66]  # the fourth block has no hash
    assert [reused(loop, prompt, ask) for ask in (1, 1, ScoringParams(1, 64))] == [0, 48, 48]


def test_a_waiting_request_costs_no_buffer(new_loop):
    loop = new_loop()
    for number in range(50):
        loop.add(str(number), prompt_of(100, number), 1)
    loop.step()
    loop.step()  # under async scheduling, the first step's rows come only now
    pending = list(loop.scheduler.score_keeper.pending.values())
    assert sum("_rows" in vars(each) for each in pending) == 1 and len(pending) >= 49
