"""Each test runs with sync and with async scheduling. A chunk is 256 tokens at most."""

import json

import pytest

from tests.runner import probes
from tests.runner.events import (
    abort,
    add,
    dummy_step,
    limit_chunks,
    preempt,
    reset,
    scale_the_head,
    sleep,
    steps,
    until_decoding,
)
from tests.runner.harness import Engine
from tests.support.checks import BF16, assert_positions
from tests.support.models import Checkpoint, prompt_of

LONG, SHORT = prompt_of(600), prompt_of(40)


@pytest.fixture(scope="module", params=["sync", "async"])
def engine(request, llama):
    with Engine(llama, async_scheduling=request.param == "async") as engine:
        yield engine


@pytest.fixture(autouse=True)
def empty_caches(engine):
    engine.play(reset())


@pytest.mark.parametrize("k", [0, 1, 20])
def test_lengths_around_tile_and_chunk_ends(engine, k):
    for length in (1, 2, 127, 128, 129, 255, 256, 257, 511, 512, 513):
        engine.score((prompt_of(length), k))


@pytest.mark.parametrize("turn", range(3))
def test_the_same_among_other_k_silent_requests_and_decodes(engine, turn):
    lengths = (1, 2, 127, 128, 129, 254, 255, 256, 257)  # one token of each step is the decode's
    requests = {f"r{n}": (prompt_of(n), (0, 1, 20)[(i + turn) % 3]) for i, n in enumerate(lengths)}
    events = [add("decode", SHORT, None, max_tokens=30), steps(1)]
    for req_id, (prompt, k) in requests.items():
        events += [add(req_id, prompt, k), add(f"silent-{req_id}", prompt_of(9, req_id), None)]
    done = engine.play(*events)
    assert any("decode" in step and len(step.keys() & requests) > 1 for step in done.schedule)
    for req_id, output in done.items():
        engine.assert_right(output, requests[req_id][1] if req_id in requests else None)


def test_a_last_chunk_of_one_token(engine):
    assert engine.score((prompt_of(257), 1)).schedule[1] == {"r0": (256, 1)}


def test_a_missed_step(engine):
    first, second = add("a", prompt_of(500), 0), add("b", LONG, 1)
    done = engine.play(limit_chunks(128), first, second, steps(1), limit_chunks(0))
    assert ["b" in step for step in done.schedule[:3]] == [True, False, True]
    engine.assert_right(done["a"], 0)
    engine.assert_right(done["b"], 1)


@pytest.mark.parametrize("after", [1, 2])
def test_preempted_in_mid_prefill(engine, after):
    done = engine.play(add("a", LONG, 2), steps(after), preempt(), limit_chunks(200))
    assert done.preempted == ["a"]
    engine.assert_right(done["a"], 2)


@pytest.mark.parametrize("chunk", [39, 40, 41, 0])  # where the recompute's first chunk ends
@pytest.mark.parametrize("after", [1, 4])
def test_preempted_after_the_first_token(engine, after, chunk):
    done = engine.play(
        add("a", SHORT, 2, max_tokens=8), steps(after), preempt(), limit_chunks(chunk)
    )
    assert done.preempted == ["a"]
    engine.assert_right(done["a"], 2)


@pytest.mark.parametrize("after", range(6))
def test_aborted_at_any_point_and_its_id_used_again(engine, after):
    start = [add("b", prompt_of(130), 1, max_tokens=8), add("a", LONG, 20, max_tokens=8)]
    done = engine.play(*start, steps(after), abort("a"), steps(1), add("a", prompt_of(300), 1))
    assert len(done["a"].prompt_token_ids) == 300
    engine.assert_right(done["a"], 1)
    engine.assert_right(done["b"], 1)


def test_several_samples(engine):
    output = engine.score((prompt_of(300), 2), n=3, temperature=1.0)["r0"]
    assert len(output.outputs) == 3


def test_a_target_beyond_the_logits(engine):
    prompt = [*SHORT, 1005]  # the tokenizer has it; the model does not
    positions = engine.play(add("a", prompt, 2))["a"].prompt_logprobs
    assert_positions(positions[:-1], SHORT, engine.checkpoint.reference(SHORT), 2)
    assert (positions[-1][1005].logprob, positions[-1][1005].rank) == (float("-inf"), 1000)


def test_data_parallel_dummies(engine):
    engine.assert_right(engine.play(add("a", LONG, 2), steps(1), dummy_step())["a"], 2)
    done = engine.run(probes.play_with_padding_prefills, [add("a", LONG, 2), add("b", SHORT, 0)])
    engine.assert_right(done["a"], 2)
    engine.assert_right(done["b"], 0)


def test_structured_output(engine):
    from vllm.sampling_params import StructuredOutputsParams

    options = {"max_tokens": 12, "ignore_eos": False}
    options["structured_outputs"] = StructuredOutputsParams(json={"enum": ["yes", "no"]})
    for prompt in (SHORT, LONG):
        output = engine.play(add("a", prompt, 2, **options))["a"]
        engine.assert_right(output, 2)
        assert json.loads(output.outputs[0].text) in ("yes", "no")


@pytest.mark.parametrize("max_tokens", [1, 3])
def test_a_long_prompt_beside_structured_output(engine, max_tokens):
    from vllm.sampling_params import StructuredOutputsParams

    options = {"max_tokens": 30, "structured_outputs": StructuredOutputsParams(regex="[ab]{40}")}
    done = engine.play(
        add("b", SHORT, 1, **options), until_decoding("b"), add("a", LONG, 2, max_tokens=max_tokens)
    )
    assert any(len(step) == 2 for step in done.schedule)
    engine.assert_right(done["a"], 2)
    engine.assert_right(done["b"], 1)
    engine.assert_greedy(done["a"], max_tokens)


@pytest.mark.parametrize(
    ("fault", "cause"), [("nan", "its scores are NaN"), ("shape", "the runner's prefill layout")]
)
def test_a_bad_forward_fails_that_request_alone(engine, fault, cause):
    bad = [*SHORT[:20], 999, *SHORT[20:]]
    assert 999 not in SHORT
    for _ in range(2):
        events = [add("before", SHORT, 1), add("bad", bad, 2, max_tokens=5), add("after", SHORT, 0)]
        done = engine.run(probes.play_with_bad_output, fault, 999, events)
        assert done["bad"].outputs[0].finish_reason == "error"
        engine.assert_right(done["before"], 1)
        engine.assert_right(done["after"], 0)
    assert cause in done["bad"].outputs[0].stop_reason
    (line,) = [line for line in engine.log.splitlines() if f"logprobs: {cause}" in line]
    assert "request 'bad'" in line
    engine.score((bad, 2))


def test_endings_that_arrive_together_compute_their_prefix_once(engine):
    done = engine.score(*((LONG + prompt_of(5, seed), 1) for seed in range(4)), max_tokens=1)
    assert sum(count for step in done.schedule for _, count in step.values()) == 605 + 3 * 93


@pytest.mark.parametrize("interruption", ["reset", "sleep"])
def test_no_score_outlives_the_weights_that_made_it(engine, interruption):
    halved = Checkpoint(engine.checkpoint.path)
    halved.model.lm_head.weight.data *= 0.5
    engine.score((LONG, 1))
    start = [add("a", LONG + SHORT * 9, 1), steps(1), scale_the_head(0.5)]
    try:
        done = engine.play(
            *start, reset() if interruption == "reset" else sleep(), add("b", LONG, 1)
        )
    finally:
        engine.play(scale_the_head(2))
    assert done.forced == ["a"]
    for output in done.values():
        engine.assert_right(output, 1, halved.reference(list(output.prompt_token_ids)))


def test_the_manuals_offline_recipe(engine):
    ids, scores = engine.run(probes.follow_the_offline_recipe, LONG)
    assert ids[:, 0].tolist() == LONG[1:]
    assert (
        abs(
            scores - engine.checkpoint.reference(LONG).numpy()[[[i] for i in range(599)], ids]
        ).max()
        < BF16
    )


def test_a_step_in_which_nobody_asks_issues_no_device_op(engine):
    _, ops, transfers, _ = engine.run(probes.play_recorded, [add("a", LONG, None, logprobs=2)])
    assert (ops, transfers) == (set(), [])
