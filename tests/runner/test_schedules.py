"""Random schedules on the real runner. Set SCHEDULES for a longer run, over every combination.

A schedule is a seeded mix of shared prefixes, generating neighbours, drafts, failures, aborts,
preemptions and new weights. A run fails unless each kind of event has happened.
"""

import collections
import copy
import itertools
import os
import random

import pytest

from tests.runner import checkpoints, events, probes
from tests.runner.adapters import RANK, make_adapter
from tests.runner.environment import ARRAYS, LAZY, RECIPE_BLOCK_SIZE
from tests.runner.harness import NGRAM, Engine
from tests.support.models import Checkpoint
from tests.support.schedules import STEPS, draw_cache_size, draw_pauses, draw_requests, draw_resets

BATCHED = {"VLLM_PROMPT_BS_BUCKET_MAX": "4"}
LAYOUTS = {
    "padded": {},
    "batched": BATCHED,
    "merged": {"VLLM_MERGED_PREFILL": "1"},
    "flat": BATCHED | {"VLLM_FLATTEN_INPUT": "1"},
}
ENGINES = list(itertools.product(LAYOUTS, ["sync", "async"], ["eager", "lazy"]))
if "SCHEDULES" not in os.environ:  # every pair of choices still meets
    ENGINES = [ENGINES[number] for number in (0, 3, 5, 6, 8, 11, 13, 14)]
EACH = max(6, -(-int(os.environ.get("SCHEDULES", "0")) // (len(ENGINES) + 6)))
KINDS = {"abort", "natural preemption", "forced preemption", "reuse", "chunk inside a block"}
KINDS |= {"new weights", "failure"}


def play(engine, seed, by_priority, adapters, decodes_rightly):
    """Returns how often each kind of event happened."""
    choose = random.Random(seed)
    poison = engine.checkpoint.model.config.vocab_size + 3  # only the tokenizer has it
    requests = draw_requests(choose, 128, poison)
    resets, pauses = draw_resets(choose), draw_pauses(choose)
    loras = {request.name: choose.choice(adapters) for request in requests}
    script = [
        events.limit_steps(choose.choice([77, 200, 333, 700, 700])),
        events.limit_chunks(choose.choice([0, 0, 100, 128])),
        events.limit_score_cache(draw_cache_size(choose, 128)),
    ]
    for now in range(STEPS):
        for r in requests:
            options = {
                "max_tokens": r.max_tokens,
                "logprobs": 0,
                "priority": r.priority * by_priority,
            }
            script += [events.add(r.name, r.prompt, r.ask, loras[r.name][0], **options)] * (
                now == r.arrives
            )
            script += [events.abort(r.name)] * (now == r.aborted_at)
        script += [events.pause_for_new_weights()] * (now in pauses)
        script += [events.reset()] * (now in resets) + [events.steps(1)]
    done = engine.run(probes.play_with_bad_output, "nan", poison, script)
    if pauses:  # for the next schedule's unscored requests, which would hit older blocks
        engine.play(*[events.send_new_weights()] * (len(pauses) % 2), events.reset())

    seen = collections.Counter({"schedules": 1, "natural preemption": len(done.preempted)})
    seen["forced preemption"] = len(done.forced)
    seen["new weights"] = len(pauses)
    for request in requests:
        if request.name not in done:
            assert request.aborted_at is not None
            seen["abort"] += 1
            continue
        output, ask = done[request.name], request.ask
        if request.fails:
            assert "NaN" in output.outputs[0].stop_reason
            seen["failure"] += 1
            continue
        assert output.outputs[0].finish_reason == "length"
        seen["reuse"] += ask is not None and output.num_cached_tokens > 0
        steps = [number for number, step in enumerate(done.schedule) if request.name in step]
        flips = {sum(pause <= number for pause in done.pauses) for number in steps}
        # As on stock, a request may span a pause, and an unscored one may hit older blocks.
        if len(flips) > 1 or (ask is None and flips != {0}):
            continue
        model = loras[request.name][1 + min(flips) % 2]
        engine.assert_right(output, ask, model.reference(request.prompt))
        if decodes_rightly or (ask is not None and request.max_tokens == 1):
            engine.assert_greedy(output, request.max_tokens, model)
    chunks = [chunk for step in done.schedule for chunk in step.values()]
    seen["chunk inside a block"] = sum(start % 128 > 0 and count > 1 for start, count in chunks)
    seen["draft"] = sum(
        step[r.name][0] >= len(r.prompt) and 1 < step[r.name][1] <= 4
        for r in requests
        for step in done.schedule
        if r.name in step and not decodes_rightly
    )
    return seen


@pytest.mark.parametrize(("layout", "scheduling", "mode"), ENGINES)
def test_every_score_and_token_is_right(llama, layout, scheduling, mode):
    run(llama, layout, scheduling, mode, [(None, llama)])


@pytest.mark.parametrize(("layout", "scheduling"), [("padded", "sync"), ("batched", "async")])
def test_also_with_lora(layout, scheduling, tmp_path):
    base = Checkpoint.random(tmp_path / "model", vocab_size=1024)
    adapters = [(None, base), *[make_adapter(base, tmp_path, 1, ["v_proj", "lm_head"])] * 2]
    run(
        base,
        layout,
        scheduling,
        "eager",
        adapters,
        enable_lora=True,
        max_lora_rank=RANK,
        max_loras=2,
    )


@pytest.mark.parametrize("layout", ["padded", "merged"])
def test_also_beside_drafts(llama, layout):
    """A padded decode overwrites its request's first slot, so later tokens are not checked."""
    seen = run(llama, layout, "sync", "eager", [(None, llama)], False, speculative_config=NGRAM)
    assert seen["draft"]


@pytest.mark.parametrize(("layout", "scheduling"), [("batched", "async"), ("merged", "sync")])
def test_also_with_a_sliding_window(layout, scheduling, tmp_path):
    """A decode rounds the window to whole blocks, so later tokens are not checked."""
    model = checkpoints.sliding_window(tmp_path)
    run(
        model,
        layout,
        scheduling,
        "eager",
        [(None, model)],
        False,
        {"VLLM_PROMPT_USE_FUSEDSDPA": "1"},
    )


def with_new_weights(checkpoint):
    trained = copy.deepcopy(checkpoint)
    events.flip_weights(trained.model)
    return trained


@pytest.mark.parametrize(("scheduling", "mode"), [("sync", "lazy"), ("async", "eager")])
def test_also_with_the_recipe_for_scoring(llama, scheduling, mode):
    run(llama, "padded", scheduling, mode, [(None, llama)], block_size=RECIPE_BLOCK_SIZE)


def run(llama, layout, scheduling, mode, adapters, decodes_rightly=True, env=(), **options):
    adapters = [(lora, model, with_new_weights(model)) for lora, model in adapters]
    by_priority = layout in ("padded", "merged")
    with Engine(
        llama,
        LAYOUTS[layout] | (LAZY if mode == "lazy" else {}) | ARRAYS | dict(env),
        enforce_eager=mode == "eager",
        async_scheduling=scheduling == "async",
        scheduling_policy="priority" if by_priority else "fcfs",
        max_model_len=640,
        max_num_batched_tokens=768,
        num_gpu_blocks_override=7 * 128 // options.get("block_size", 128),
        scheduler_reserve_full_isl=False,  # else no request is preempted in mid-prefill
        **options,
    ) as engine:
        seen = collections.Counter()
        for number in range(EACH + 30):
            if number >= EACH and seen.keys() >= KINDS:
                break
            print("schedule", seed := f"{layout} {scheduling} {mode} {number}")
            seen += play(engine, seed, by_priority, adapters, decodes_rightly)
    print(dict(seen))
    assert seen.keys() >= KINDS
    return seen
