"""Random schedules around the runner's double. Set SCHEDULES for a longer run."""

import collections
import os
import random

from tests.engine.loop import BLOCK, Loop
from tests.support.arrays import rows_of_output
from tests.support.checks import FP32, assert_positions, assert_rows
from tests.support.schedules import STEPS, draw_cache_size, draw_requests, draw_resets, resize_cache
from vllm_gaudi_logprobs.plugin.scheduler import reuse
from vllm_gaudi_logprobs.scoring.ask import Ask

KINDS = {"abort", "natural preemption", "forced preemption", "reuse", "full cache", "arrays"}


def play(llama, seed):
    """Returns how often each kind of event happened."""
    choose, seen = random.Random(seed), collections.Counter()
    requests, resets = draw_requests(choose, BLOCK), draw_resets(choose)
    loop = Loop(
        llama,
        is_async=choose.random() < 0.5,
        budget=choose.choice([17, 32, 64, 400]),
        blocks=choose.choice([6, 7, 9, 100]),
        merged=choose.random() < 0.5,
        long_prefill_token_threshold=choose.choice([0, 15, 32]),
        policy=choose.choice(["fcfs", "priority"]),
    )
    cache = resize_cache(loop.scheduler, draw_cache_size(choose, BLOCK))
    for now in range(STEPS):
        for r in requests:
            if now == r.arrives:
                loop.add(r.name, r.prompt, r.ask, r.max_tokens, r.priority)
            if now == r.aborted_at:
                loop.abort(r.name)
        if now in resets:
            seen["forced preemption"] += len(loop.scheduler.running)
            loop.reset()
        loop.step()
        assert cache.nbytes <= cache.max_bytes
        seen["full cache"] += cache.nbytes > cache.max_bytes - 2048
    done = loop.run()
    seen["natural preemption"] = loop.preemptions

    for request in requests:
        sent, ask, prompt = loop.sent[request.name], request.ask, request.prompt
        carries = [output.new_prompt_logprobs_tensors is not None for output in sent]
        assert carries == [i == 0 and isinstance(ask, int) for i in range(len(sent))]
        assert all(output.new_token_ids for output in sent)
        if request.name not in done:
            assert request.aborted_at is not None
            seen["abort"] += 1
            continue
        output = done[request.name]
        assert output.outputs[0].finish_reason == "length"
        if isinstance(ask, Ask):
            seen["arrays"] += 1
            assert_rows(rows_of_output(output), prompt, llama.reference(prompt), ask)
        elif ask is not None:
            seen["reuse"] += output.num_cached_tokens > 0
            assert_positions(output.prompt_logprobs, prompt, llama.reference(prompt), ask, FP32)
    return seen


def test_each_request_gets_one_right_result_with_its_first_token(register, llama, monkeypatch):
    monkeypatch.setattr(reuse, "_LARGEST_SHARE", reuse._LARGEST_SHARE)  # puts it back afterwards
    register(ROWS="128")
    seen = collections.Counter()
    for seed in range(int(os.environ.get("SCHEDULES", "80"))):
        print("schedule", seed)
        seen += play(llama, seed)
    print(dict(seen))
    assert seen.keys() == KINDS
