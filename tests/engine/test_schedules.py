"""Random schedules around the runner's double. Set SCHEDULES for a longer run."""

import collections
import os
import random

from tests.engine.loop import BLOCK, WINDOW, Loop, failing
from tests.support import schedules
from tests.support.arrays import rows_of_output
from tests.support.checks import FP32, assert_positions, assert_rows
from vllm_gaudi_logprobs.plugin.reuse import cache as score_cache
from vllm_gaudi_logprobs.scoring.params import ScoringParams

KINDS = {"abort", "natural preemption", "forced preemption", "reuse", "full cache", "arrays"}
KINDS |= {"new weights", "failure", "draft", "reuse with a window", "generating neighbour's hit"}


class Ledger:
    """The double has no KV cache, so this notes whose blocks each scored request is given."""

    def __init__(self, loop, requests, seen):
        self._loop, self._requests, self._seen = loop, {r.name: r for r in requests}, seen
        self.weights = 0  # how often they have changed
        self.weights_of = collections.defaultdict(set)  # with which each request was computed
        self._users = {}  # of each block since it was written: requests, and their weights

    def note(self, step):
        scheduler = self._loop.scheduler
        self._seen["draft"] += len(step.scheduled_spec_decode_tokens)
        for name, count in step.num_scheduled_tokens.items():
            request, end = self._requests[name], scheduler.requests[name].num_computed_tokens
            self.weights_of[name].add(self.weights)
            (blocks,) = scheduler.kv_cache_manager.get_block_ids(name)
            first = (end - count) // BLOCK
            for block in blocks[:first]:
                users = self._users.setdefault(block, [])
                if request.ask is not None and all(user is not request for user, _ in users):
                    assert request.max_tokens == 1 and users[0][1] == self.weights
                    assert not users[0][0].fails, "a failed request wrote this block"
                    assert all(user.ask is not None and user.max_tokens == 1 for user, _ in users)
                users.append((request, self.weights))
            self._users |= {block: [(request, self.weights)] for block in blocks[first:]}


def play(llama, seed):
    """Returns how often each kind of event happened."""
    choose, seen = random.Random(seed), collections.Counter()
    requests = schedules.draw_requests(choose, BLOCK, 999)
    resets, pauses = schedules.draw_resets(choose), schedules.draw_pauses(choose)
    is_async, has_window = choose.random() < 0.5, choose.random() < 0.3
    loop = Loop(
        llama,
        is_async=is_async,
        budget=choose.choice([17, 32, 64, 400]),
        blocks=choose.choice([7, 8, 9, 100]),
        merged=choose.random() < 0.5,
        model=WINDOW if has_window else {},
        long_prefill_token_threshold=choose.choice([0, 0, 15, 32]),
        policy=choose.choice(["fcfs", "priority"]),
    )
    cache = schedules.resize_cache(loop.scheduler, schedules.draw_cache_size(choose, BLOCK))
    ledger = Ledger(loop, requests, seen)
    loop.on_step, loop.drafts = ledger.note, not is_async and choose.random() < 0.4
    with failing(llama, *(r.prompt for r in requests if r.fails)):
        for now in range(schedules.STEPS):
            for r in requests:
                if now == r.arrives:
                    loop.add(r.name, r.prompt, r.ask, r.max_tokens, r.priority)
                if now == r.aborted_at:
                    loop.abort(r.name)
            if now in resets:
                seen["forced preemption"] += len(loop.scheduler.running)
                loop.reset()
            if now in pauses:
                loop.pause()
                ledger.weights += 1
                llama.model.lm_head.weight.data.neg_()
            loop.step()
            assert cache.nbytes <= cache.max_bytes
            seen["full cache"] += cache.nbytes > cache.max_bytes - 2048
        done = loop.run()
    llama.model.lm_head.weight.data *= (-1) ** ledger.weights
    seen["natural preemption"], seen["new weights"] = loop.preemptions, ledger.weights

    for request in requests:
        sent, ask, prompt = loop.sent[request.name], request.ask, request.prompt
        carries = [output.new_prompt_logprobs_tensors is not None for output in sent]
        assert carries == [i == 0 and isinstance(ask, int) for i in range(len(sent))]
        if request.name not in done:
            assert request.aborted_at is not None
            seen["abort"] += 1
            continue
        output = done[request.name]
        if request.fails:
            assert "NaN" in output.outputs[0].stop_reason
            seen["failure"] += 1
            continue
        assert output.outputs[0].finish_reason == "length"
        assert all(output.new_token_ids for output in sent)
        if ask is None:
            seen["generating neighbour's hit"] += output.num_cached_tokens > 0
            continue
        seen["reuse with a window" if has_window else "reuse"] += output.num_cached_tokens > 0
        if len(ledger.weights_of[request.name]) > 1:
            continue  # as on stock, its chunks may be of different weights
        sign = (-1) ** min(ledger.weights_of[request.name])
        reference = (sign * llama.reference(prompt, raw_logits=True)).log_softmax(-1)
        if isinstance(ask, ScoringParams):
            seen["arrays"] += 1
            assert_rows(rows_of_output(output), prompt, reference, ask)
        else:
            assert_positions(output.prompt_logprobs, prompt, reference, ask, FP32)
    return seen


def test_each_request_gets_one_right_result_with_its_first_token(register, llama, monkeypatch):
    # Both are put back afterwards.
    monkeypatch.setattr(score_cache, "_PARTS", score_cache._PARTS)
    monkeypatch.setattr(llama.model.lm_head.weight, "data", llama.model.lm_head.weight.data.clone())
    register(ROWS="128", ACCEPT_FAULTS="all")  # the double has no layer to clear a window by
    seen = collections.Counter()
    for seed in range(int(os.environ.get("SCHEDULES", "80"))):
        print("schedule", seed)
        seen += play(llama, seed)
    print(dict(seen))
    assert seen.keys() == KINDS
