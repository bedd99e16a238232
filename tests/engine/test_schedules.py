"""Random schedules. Set SCHEDULES for a longer run."""

import os

from hypothesis import HealthCheck, event, given, seed, settings
from hypothesis import strategies as st

from tests.engine.loop import BLOCK, Loop
from tests.support.checks import FP32, assert_positions
from tests.support.models import prompt_of

REQUEST = st.fixed_dictionaries(
    {
        "arrives": st.integers(0, 6),
        "length": st.integers(1, 150),
        "text": st.integers(0, 1),  # so that prefixes are shared
        "k": st.sampled_from([None, 0, 1, 5, 20]),
        "max_tokens": st.sampled_from([1, 2, 20]),
        "aborted_after": st.none() | st.none() | st.integers(0, 8),
        "skip_reading_prefix_cache": st.sampled_from([None, False]),
    }
)


def test_each_request_gets_one_right_result_with_its_first_token(register, llama):
    register(ROWS="128")

    @seed(0)
    @settings(
        max_examples=int(os.environ.get("SCHEDULES", "60")),
        database=None,
        deadline=None,
        suppress_health_check=list(HealthCheck),
    )
    @given(
        requests=st.lists(REQUEST, min_size=1, max_size=7),
        budget=st.sampled_from([17, 32, 64, 400]),
        per_request=st.sampled_from([0, 15, 32]),
        spare_blocks=st.sampled_from([0, 1, 3, 100]),
        is_async=st.booleans(),
        merged=st.booleans(),
    )
    def run(requests, budget, per_request, spare_blocks, is_async, merged):
        longest = max(request["length"] + request["max_tokens"] for request in requests)
        loop = Loop(
            llama,
            is_async=is_async,
            budget=budget,
            blocks=longest // BLOCK + 2 + spare_blocks,
            merged=merged,
            long_prefill_token_threshold=per_request,
        )
        prompts = [prompt_of(150, request["text"])[: request["length"]] for request in requests]
        states = []
        for now in range(15):
            for number, request in enumerate(requests):
                if now == request["arrives"]:
                    options = {
                        n: request[n] for n in ("k", "max_tokens", "skip_reading_prefix_cache")
                    }
                    loop.add(str(number), prompts[number], **options)
                    states.append(loop.scheduler.requests[str(number)])
                if now - request["arrives"] == request["aborted_after"]:
                    loop.abort(str(number))
            loop.step()
        done = loop.run()
        event("with preemption" if any(s.num_preemptions for s in states) else "without preemption")

        for number, (request, prompt) in enumerate(zip(requests, prompts, strict=True)):
            sent = loop.sent[str(number)]
            carries = [output.new_prompt_logprobs_tensors is not None for output in sent]
            assert carries == [i == 0 and request["k"] is not None for i in range(len(sent))]
            assert all(output.new_token_ids for output in sent)
            if request["aborted_after"] is None or str(number) in done:
                assert done[str(number)].outputs[0].finish_reason == "length"
                if request["k"] is not None:
                    positions = done[str(number)].prompt_logprobs
                    assert_positions(positions, prompt, llama.reference(prompt), request["k"], FP32)

    run()
