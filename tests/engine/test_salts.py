"""Sharing ends where a worker may have read an adapter again. The runner tier reads real files."""

import itertools
import random
from collections import OrderedDict

import pytest
from vllm.lora.request import LoRARequest

from tests.engine.loop import Loop
from tests.support.models import prompt_of

PROMPT = prompt_of(20)
ADAPTERS = {number: LoRARequest(str(number), number, f"/{number}") for number in (1, 2, 3)}


def cached(loop, *adapters):
    """Scores one prompt with each adapter in turn; 0 is the base model."""
    counts = []
    for adapter in adapters:
        loop.add("a", PROMPT, 1, lora=ADAPTERS.get(adapter))
        counts.append(loop.run()["a"].num_cached_tokens)
    return counts


def test_adapters_share_for_as_long_as_a_worker_must_have_kept_them(register, llama):
    register()
    loop = Loop(llama, adapters_kept=2)
    assert cached(loop, 0, 1, 2, 1, 2) == [0, 0, 0, 16, 16]
    assert cached(loop, 3, 1, 0, 1, 2, 1) == [0, 0, 16, 16, 0, 0]


@pytest.mark.parametrize("is_async", [False, True])
def test_no_hit_outlives_the_reading_of_its_adapter(register, llama, is_async):
    """The worker's cache is modelled, and it takes each step's adapters in a random order."""
    register()
    choose, readings, hits = random.Random(0), itertools.count(), 0
    loop = Loop(llama, adapters_kept=2, budget=400, is_async=is_async)
    kept, written = OrderedDict(), {}  # the reading of each adapter, and of each KV block

    def note(step):
        nonlocal hits
        requests = [loop.scheduler.requests[name] for name in step.num_scheduled_tokens]
        used = sorted({request.lora_request.lora_int_id for request in requests})
        for adapter in choose.sample(used, len(used)):
            if adapter not in kept:
                kept[adapter] = next(readings)
            kept.move_to_end(adapter)
            if len(kept) > 2:
                kept.popitem(last=False)
        for request in requests:
            block = loop.scheduler.kv_cache_manager.get_block_ids(request.request_id)[0][0]
            reading = kept[request.lora_request.lora_int_id]
            if step.num_scheduled_tokens[request.request_id] < len(PROMPT):
                hits += 1
                assert written[block] == reading
            written[block] = reading

    loop.on_step = note
    for number in range(300):
        loop.add(str(number), PROMPT, 0, lora=ADAPTERS[choose.choice([1, 1, 1, 1, 2, 3])])
        for _ in range(choose.choice([0, 1, 2])):
            loop.step()
    loop.run()
    assert hits > 20
