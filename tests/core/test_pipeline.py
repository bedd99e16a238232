from dataclasses import replace

import pytest
import torch

from tests.core.toy import Toy, whole
from tests.support.arrays import ask_for
from tests.support.checks import assert_rows, assert_tensors
from tests.support.recorder import Recorder
from vllm_gaudi_logprobs import log
from vllm_gaudi_logprobs.scoring.failure import Failure
from vllm_gaudi_logprobs.scoring.rows import Rows

AT_7, NAN = (torch.tensor([0]), torch.tensor([7])), torch.tensor(torch.nan)


def assert_right(toy, results, *chunks):
    for chunk in chunks:
        assert_rows(results[chunk.req_id], chunk.prompt, toy.reference(chunk.prompt), chunk.scoring)


@pytest.mark.parametrize("fused", [False, True])
@pytest.mark.parametrize("flat", [False, True])
@pytest.mark.parametrize("merged", [False, True])
def test_requests_of_several_forwards_share_tiles(merged, flat, fused):
    toy = Toy(fused=fused, rows=256, extras=True)
    first = [whole("a", 1, 1), whole("silent", 50, None), whole("b", 129, 20), whole("c", 2, 0)]
    second = [whole("d", 700, ask_for(700, 3, 150, 9)), whole("e", 127, ask_for(127, entropy=True))]
    results = toy.step(first, second, merged=merged, flat=flat)
    assert list(results) == ["a", "b", "c", "d", "e"]
    assert_right(toy, results, *(chunk for chunk in first + second if chunk.scoring))


@pytest.mark.parametrize("fused", [False, True])
def test_temperatures_share_a_tile_and_leave_each_other_alone(fused):
    def chunks(*temperatures):
        asks = [ask_for(100, 5, 10, 3, entropy=True, temperature=t) for t in temperatures]
        return [whole(str(number), 100, ask) for number, ask in enumerate(asks)]

    toy, mixed = Toy(fused=fused, extras=True), chunks(0.3, 1, 2)
    with Recorder() as recorder:
        results = toy.step(mixed)
    assert recorder.head_rows == [384]
    assert_right(toy, results, *mixed)
    for ours, among_equals in zip(results["1"], toy.step(chunks(1, 1, 1))["1"], strict=True):
        assert ours.tobytes() == among_equals.tobytes()


@pytest.mark.parametrize("cuts", [(0, 100, 300), (0, 299, 300), (0, 298, 299, 300), (0, 1, 300)])
def test_a_chunked_prompt(cuts):
    toy, chunk = Toy(), whole("a", 300, ask_for(300, 2, m=3, entropy=True))
    for start, stop in zip(cuts, cuts[1:], strict=False):  # noqa: RUF007
        results = toy.step([replace(chunk, start=start, length=stop - start)])
        assert toy.step() == {}  # a step without it
    assert_right(toy, results, chunk)


def test_skipped_positions_are_left_out():
    toy, chunk = Toy(), whole("a", 300, ask_for(300, 2, 150, m=2))
    toy.step([replace(chunk, start=64, length=64)])  # the first 64 came from a cache
    with Recorder() as recorder:
        assert_right(toy, toy.step([replace(chunk, start=128, length=172)]), chunk)
    assert recorder.head_rows == [256]


@pytest.mark.parametrize("vocab", [1000, 2500])  # either side of the fused scorer's largest k
def test_the_whole_vocabulary(vocab):
    """A model's configuration may list more tokens than its head has logits."""
    toy, chunk, neighbour = Toy(max_k=-1, vocab=vocab), whole("a", 600, vocab + 8), whole("b", 9, 1)
    assert_right(toy, toy.step([chunk, neighbour]), whole("a", 600, vocab), neighbour)


@pytest.mark.parametrize("fused", [False, True])
def test_raw_logits(fused):
    toy, chunk = Toy(fused=fused, raw_logits=True), whole("a", 40, 5)
    assert_tensors(toy.step([chunk])["a"], chunk.prompt, toy.reference(chunk.prompt, True), 5)


def test_each_row_is_scored_with_its_own_adapter_while_that_is_loaded():
    toy, seen = Toy(), []
    project = toy.project
    toy.project = lambda hidden, mask: seen.append(mask[:, 0].tolist()) or project(hidden, None)
    masks = [torch.tensor([[1.0], [2.0]]), torch.tensor([[3.0]])]
    toy.step([whole("a", 3, 0), whole("b", 4, 0)], [whole("c", 3, 0)], lora_masks=masks)
    assert [seen[0][:5], seen[1][:2]] == [[1, 1, 2, 2, 2], [3, 3]]


def test_a_rank_that_keeps_no_results_does_the_same_device_work():
    passes = []
    for keep in (True, False):
        toy, rows = Toy(keep_results=keep), []
        toy.project = lambda h, mask, t=toy, r=rows: r.append(len(h)) or Toy.project(t, h, mask)
        with Recorder() as recorder:
            toy.step([replace(whole("a", 900, 1), start=100, length=700)])
        passes.append((rows, "download" in recorder.transfers))
    assert passes == [([512, 256], True), ([512, 256], False)]


def test_rows_that_were_never_computed_fail_that_request():
    toy, chunk, neighbour = Toy(), whole("a", 300, 2), whole("b", 30, 2)
    results = toy.step([replace(chunk, start=128, length=172)], [neighbour])
    assert results["a"] is Failure.MISSING
    assert_right(toy, results, neighbour)


def test_a_recompute_fills_the_gap():
    toy, chunk = Toy(), whole("a", 300, 2)
    toy.step([replace(chunk, start=128, length=100)])
    assert_right(toy, toy.step([chunk]), chunk)


@pytest.mark.parametrize(
    ("spoil", "cause"),
    [
        (lambda output: output.transpose(0, 1), "gave an output of shape [128, 1, 16]"),
        (lambda output: (output,), "gave an output of shape []"),
    ],
)
def test_a_bad_forward_fails_its_requests_alone_and_is_logged_once(spoil, cause, logged):
    toy, chunk, neighbour = Toy(), whole("a", 30, 2), whole("b", 30, 2)
    for _ in range(3):
        results = toy.step([chunk], [neighbour], spoil=lambda n, x: x if n else spoil(x))
        assert results["a"] is Failure.LAYOUT
        assert_right(toy, results, neighbour)
    (message,) = logged.messages
    assert cause in message


def test_nan_in_one_row_fails_its_request_alone():
    toy, chunk, neighbour = Toy(), whole("a", 30, 2), whole("b", 30, 2)
    results = toy.step([chunk, neighbour], spoil=lambda n, x: x.index_put_(AT_7, NAN))
    assert results["a"] is Failure.NAN
    assert_right(toy, results, neighbour)


@pytest.mark.parametrize(
    ("forwards", "cause"),
    [
        (lambda tokens: [(["a"], tokens.flip(1))], "not at row 0"),
        (lambda tokens: [(["a"], tokens.clone())], "was not seen"),
        (lambda tokens: [(["a"], None)], "have another form"),
    ],
)
def test_inputs_of_another_form_fail_the_request(forwards, cause, logged):
    toy, chunk = Toy(), whole("a", 30, 2)
    tokens = torch.tensor([chunk.prompt])
    toy.pipeline.begin([chunk])
    toy.pipeline.expect(forwards(tokens), {"a": 30})
    toy.pipeline.collect(tokens, toy.hidden(chunk.prompt))
    assert toy.finish([chunk])["a"] is Failure.LAYOUT
    assert cause in logged.text


def test_a_host_without_memory_fails_the_request(monkeypatch):
    allocate = Rows.allocate
    monkeypatch.setattr(Rows, "allocate", lambda n, ask: allocate(n << 40 * (ask.k == 20), ask))
    toy, chunk, neighbour = Toy(), whole("a", 30, 20), whole("b", 30, 2)
    results = toy.step([chunk, neighbour])
    assert results["a"] is Failure.HOST_MEMORY
    assert_right(toy, results, neighbour)


def test_a_result_over_the_limit_that_no_front_end_refused_costs_its_neighbour_nothing():
    toy, neighbour = Toy(max_k=-1, max_host_mb=1), whole("b", 30, 1)
    with Recorder() as alone:
        toy.step([whole("a", 200, None), neighbour])
    with Recorder() as beside:
        results = toy.step([whole("a", 200, 1000), neighbour])
    assert results["a"] is Failure.HOST_MEMORY
    assert_right(toy, results, neighbour)
    assert beside.ops == alone.ops


def test_the_count_of_held_back_messages_comes_with_the_next_one(monkeypatch, logged):
    for number in range(3):
        log.report("kind", f"number {number}.")
    monkeypatch.setattr(log, "_QUIET_SECONDS", 0)
    log.report("kind", "number 3.")
    assert [message.removeprefix("vllm-gaudi-logprobs: ") for message in logged.messages] == [
        "number 0.",
        "2 more of the kind 'kind' were not logged.",
        "number 3.",
    ]
