"""Reuse takes no memory that it cannot serve, and delays no request. A block has 16 tokens."""

from unittest import mock

import pytest
from vllm.lora.request import LoRARequest

from tests.engine.loop import BLOCK, Loop
from tests.runner.environment import VLLM
from tests.support.models import prompt_of

PREFIX = prompt_of(BLOCK + 1)
ADAPTERS = [LoRARequest(str(number), number, f"/{number}") for number in (1, 2, 3)]


@pytest.fixture(params=["sync", "async"])
def new_loop(request, register, llama):
    register()
    return lambda **options: Loop(llama, is_async=request.param == "async", **options)


def steps_until_done(loop, name):
    for count in range(1, 500):
        loop.step()
        if name in loop.done:
            return count
    raise AssertionError("it never finished")


def test_the_cache_holds_at_most_twice_what_the_kv_cache_can_back(new_loop):
    loop = new_loop(blocks=10)
    cache, sizes = loop.scheduler.score_keeper.reuse.cache, []
    for seed in range(12):
        loop.add("a", prompt_of(4 * BLOCK + 1, seed), 1)
        loop.run()
        sizes.append(cache.nbytes)
    assert max(sizes) == sizes[0] // 4 * 20
    loop.add("a", prompt_of(4 * BLOCK + 1, 11), 1)
    assert loop.run()["a"].num_cached_tokens == 4 * BLOCK


def test_a_chain_of_prefixes_holds_up_the_queue_no_longer_as_it_grows(new_loop):
    """Each prompt extends the last by a block, as when a conversation is scored at every turn."""

    def steps_for(links):
        loop, text = new_loop(budget=4000, blocks=800, max_num_seqs=32), prompt_of(400)
        for link in range(1, links + 1):
            loop.add(str(link), text[: link * BLOCK + 2], 1)
        return steps_until_done(loop, str(links))

    assert steps_for(12) == steps_for(3) <= 6


LATER = {  # the engine's options, and the length of each later prompt
    "KV blocks": ({"blocks": 18, "budget": 400}, [50] * 3),
    "seats": ({"max_num_seqs": 4, "budget": 400}, [9] * 5),
    "tokens of a step": ({"budget": 128}, [1000]),
}


@pytest.mark.parametrize("scarce", LATER)
def test_a_request_that_waits_for_its_prefix_keeps_its_place(new_loop, scarce):
    options, lengths = LATER[scarce]
    loop = new_loop(**options)
    loop.add("writer", PREFIX + prompt_of(5), 1)
    loop.add("also waits", PREFIX + prompt_of(6), 1)
    loop.add("waits", PREFIX + prompt_of(100), 1)
    for number, length in enumerate(lengths):
        loop.add(f"later {number}", prompt_of(length, number), None, max_tokens=14)
    # Under async scheduling, each of the two results comes one step after it was scheduled.
    assert steps_until_done(loop, "waits") == 2 * loop._depth
    assert loop.done["waits"].num_cached_tokens == BLOCK
    assert len(loop.run()) == 3 + len(lengths)


def counting_looks(loop):
    """Each look for a writer starts with the current salt."""
    reuse = loop.scheduler.score_keeper.reuse
    return mock.patch.object(reuse, "_takes_the_salt", wraps=reuse._takes_the_salt)


@pytest.mark.parametrize(("seats", "held"), [(8, 7), (200, 20)], ids=["seats", "tokens"])
def test_a_step_passes_over_no_more_requests_than_the_next_can_admit(new_loop, seats, held):
    loop = new_loop(budget=80, max_num_seqs=seats)
    for number in range(100):
        loop.add(str(number), PREFIX + prompt_of(3, number), 1)  # 4 tokens beyond the shared block
    with counting_looks(loop) as looks:
        loop.step()
    # The writer has one lookup. The last request finds no room, and then has its lookup too.
    assert looks.call_count == 1 + held + 2
    assert [output.num_cached_tokens for output in loop.run().values()] == [0] + [BLOCK] * 99


def test_a_request_that_waits_keeps_its_adapters_slot(new_loop):
    loop = new_loop(budget=400, adapters_kept=3)
    loop.add("writer", PREFIX + prompt_of(5), 1, lora=ADAPTERS[0])
    loop.add("waits", PREFIX + prompt_of(9), 1, lora=ADAPTERS[0])
    for number in (1, 2):
        loop.add(f"later {number}", prompt_of(9), None, max_tokens=30, lora=ADAPTERS[number])
    assert steps_until_done(loop, "waits") == 2 * loop._depth
    assert loop.done["waits"].num_cached_tokens == BLOCK and len(loop.run()) == 4


@pytest.mark.parametrize("has_writer", [False, True])
def test_requests_whose_adapter_has_no_slot_are_not_all_looked_at_in_every_step(
    new_loop, has_writer
):
    loop = new_loop(budget=400, adapters_kept=3 if has_writer else 2)
    if has_writer:
        if loop._depth == 2 and VLLM >= (0, 33):
            pytest.skip("this vLLM keeps the slot for a writer in flight, so the queue runs")
        loop.add("writer", PREFIX, 1, lora=ADAPTERS[0])
        loop.step()
    for number in (1, 2):
        loop.add(f"first {number}", prompt_of(9), None, max_tokens=9, lora=ADAPTERS[number])
    for number in range(40):
        loop.add(str(number), prompt_of(20, number), 1, lora=ADAPTERS[0])
    with counting_looks(loop) as looks:
        for _ in range(5):
            loop.step()
    assert looks.call_count <= (8 + 1) * has_writer and "0" not in loop.done
