"""Each case is right with the plugin, and shows its symptom if only its workaround is left out.

So a case that no longer fails that way shows that upstream has fixed the fault.
"""

import re
from functools import partial
from importlib.metadata import version

import pytest

from tests.runner import checkpoints, probes
from tests.runner.adapters import RANK, make_adapter
from tests.runner.events import add, limit_chunks, limit_steps, preempt, reset, soil_kv_cache, steps
from tests.runner.harness import Engine
from tests.support.arrays import ask_for
from tests.support.models import Checkpoint, prompt_of

CASES = {}
MERGED = {"VLLM_MERGED_PREFILL": "1"}
FUSED_ATTENTION = {"VLLM_PROMPT_USE_FUSEDSDPA": "1"}
SHORT = prompt_of(40)


def case(symptom, env=None, model=None, **options):
    def register(function):
        CASES[function.__name__] = (function, symptom, env, model, options)

    return register


@case("not close", MERGED)
def merged_prefill_reads_past_context(engine, folder):
    done = engine.play(add("a", prompt_of(100), None), add("b", prompt_of(400), 1))
    assert done.schedule[1]["b"][0] == 156
    engine.assert_right(done["b"], 1)


@case(
    "dispatch_bgmv",
    MERGED,
    partial(Checkpoint.random, vocab_size=1024),
    enable_lora=True,
    max_lora_rank=RANK,
)
def batched_prefill_stops_lora_and_eagle(engine, folder):
    lora, merged = make_adapter(engine.checkpoint, folder, 1, ["v_proj", "down_proj"])
    done = engine.play(add("a", SHORT, 1, lora=lora), add("b", SHORT, 1))
    assert len(done.schedule[0]) == 2
    engine.assert_right(done["a"], 1, merged.reference(SHORT))
    engine.assert_right(done["b"], 1)


# Only the fused attention can mask a window in a chunk that has context.
@case("not close", FUSED_ATTENTION, checkpoints.sliding_window)
def window_too_wide_across_chunks(engine, folder):
    # The second prompt's chunks start inside a KV block.
    done = engine.play(add("a", prompt_of(600), 1), add("b", prompt_of(700, 1), 1))
    assert done.schedule[1] == {"a": (256, 256)} and done.schedule[3]["b"][0] == 168
    for name in "ab":
        engine.assert_right(done[name], 1)


@case("not close", async_scheduling=False)
def stale_blocks_after_a_reset(engine, folder):
    for length, after in ((600, 1), (1000, 3)):
        start = [add("b", SHORT, None, max_tokens=9), add("a", prompt_of(length), 1)]
        done = engine.play(*start, steps(after), reset())
        assert done.forced == ["b", "a"]
        engine.assert_right(done["a"], 1)
        engine.assert_greedy(done["b"], 9)


@case("discard_latest_async_tokens", async_scheduling=True)
def reset_with_a_token_in_flight(engine, folder):
    for after in range(1, 6):
        start = [add("b", SHORT, 1, max_tokens=9), add("a", prompt_of(600, after), 1, max_tokens=4)]
        done = engine.play(*start, steps(after), reset())
        for name, count in (("a", 4), ("b", 9)):
            engine.assert_right(done[name], 1)
            engine.assert_greedy(done[name], count)


@case("not close", async_scheduling=False, max_num_batched_tokens=1024)
def prefix_read_before_its_prefill(engine, folder):
    decodes = [add(f"d{n}", prompt_of(9, n), None, max_tokens=(2, 2, 9)[n]) for n in range(3)]
    pair = [add(name, prompt_of(385) + prompt_of(20, name), 1) for name in "ab"]
    done = engine.play(*decodes, steps(2), *pair)
    assert done.schedule[2].keys() == {"d2", "a", "b"} and done["b"].num_cached_tokens == 384
    engine.assert_right(done["a"], 1)
    engine.assert_right(done["b"], 1)


@case("not close", async_scheduling=False)
def prefix_read_before_its_decode(engine, folder):
    # The first sampled token is the block's last, and it is computed in the second step.
    first = add("a", prompt_of(127), None, max_tokens=4, allowed_token_ids=[5])
    prompt, ask = [*prompt_of(127), 5, *prompt_of(200)], ask_for(328, 1, 128)
    done = engine.play(soil_kv_cache(), first, steps(1), add("b", prompt, ask))
    assert done.schedule[1].keys() == {"a", "b"}
    engine.assert_right(done["b"], ask)
    assert engine.play(add("c", prompt[:140], None))["c"].num_cached_tokens == 128


@case(
    "not close",
    async_scheduling=False,
    scheduling_policy="priority",
    max_model_len=640,
    max_num_batched_tokens=512,
    num_gpu_blocks_override=6,
    scheduler_reserve_full_isl=False,
)
def prefix_cached_but_never_written(engine, folder):
    # In the third step "late" gets the last two blocks, and then "urgent" needs one.
    prompt, ask = prompt_of(600), ask_for(600, 1, 500)
    late, urgent = add("late", prompt, ask, priority=1), add("urgent", prompt_of(140), None)
    done = engine.play(limit_chunks(128), late, steps(1), urgent, steps(1), limit_chunks(256))
    assert done.preempted == ["late"]
    engine.assert_right(done["late"], ask)


@case("a wrong token|sampled logprob is off|IndexError", async_scheduling=False)
def extra_tokens_after_preemption(engine, folder):
    done = engine.play(add("a", prompt_of(140), 1, max_tokens=12, logprobs=0), steps(5), preempt())
    assert done.preempted == ["a"] and {"a": (128, 17)} in done.schedule
    engine.assert_right(done["a"], 1)
    engine.assert_greedy(done["a"], 12)


@case("a wrong token|sampled logprob is off", async_scheduling=True)
def decode_reads_a_stale_token(engine, folder):
    # With one token a step, "b" decodes again only after "a" has ended. First it just misses
    # steps. Then it resumes from its one cached block with one token left, which takes one step
    # more where vLLM drops a token in flight.
    for seed, events in enumerate(([steps(2)], [steps(1), preempt()], [steps(2), preempt()])):
        prompts = {name: prompt_of(128, f"{name}{seed}") for name in "ab"}
        pair = [add(name, prompts[name], 1, max_tokens=4, logprobs=0) for name in "ab"]
        done = engine.play(limit_steps(256), *pair, *events, limit_steps(1))
        assert {"b": (129, 1)} in done.schedule
        for name in "ab":
            engine.assert_right(done[name], 1)
            engine.assert_greedy(done[name], 4)


@pytest.mark.parametrize("is_applied", [True, False], ids=["with", "without"])
@pytest.mark.parametrize("name", CASES)
def test_case(name, is_applied, llama, tmp_path):
    scenario, symptom, env, model, options = CASES[name]
    checkpoint = model(tmp_path / "model") if model else llama
    if (name, is_applied) == ("reset_with_a_token_in_flight", False) and version("vllm") >= "0.28":
        pytest.skip("vLLM 0.28 discards such a token in another way")
    before = None if is_applied else partial(probes.leave_out_workaround, name)
    with Engine(checkpoint, env, before, **options) as engine:
        if is_applied:
            scenario(engine, tmp_path)
            return
        with pytest.raises(Exception) as failure:
            scenario(engine, tmp_path)
    print(seen := f"{failure.value!r}\n{failure.value.__cause__}")
    assert re.search(symptom, seen)
