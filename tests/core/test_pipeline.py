import pickle
from dataclasses import replace

import pytest
import torch

from tests.core.toy import Toy, whole
from tests.support.checks import assert_spoiled, assert_tensors
from tests.support.recorder import Recorder
from vllm_gaudi_logprobs import log
from vllm_gaudi_logprobs.accumulator import Result


def assert_right(toy, results, *chunks):
    for chunk in chunks:
        assert_tensors(results[chunk.req_id], chunk.prompt, toy.reference(chunk.prompt), chunk.k)


@pytest.mark.parametrize("fused", [False, True])
@pytest.mark.parametrize("flat", [False, True])
@pytest.mark.parametrize("merged", [False, True])
def test_requests_of_several_forwards_share_tiles(merged, flat, fused):
    toy = Toy(fused=fused, rows=256)
    first = [whole("a", 1, 1), whole("silent", 50, None), whole("b", 129, 20), whole("c", 2, 0)]
    second = [whole("d", 700, 3), whole("e", 127, 0)]
    results = toy.step(first, second, merged=merged, flat=flat)
    assert list(results) == ["a", "b", "c", "d", "e"]
    assert_right(toy, results, *(chunk for chunk in first + second if chunk.k is not None))
    assert len(toy.pipeline.accumulator) == 0


@pytest.mark.parametrize("cuts", [(0, 100, 300), (0, 299, 300), (0, 298, 299, 300), (0, 1, 300)])
def test_a_chunked_prompt_is_emitted_once_with_its_last_chunk(cuts):
    toy, chunk = Toy(), whole("a", 300, 2)
    for start, stop in zip(cuts, cuts[1:], strict=False):  # noqa: RUF007
        results = toy.step([replace(chunk, start=start, length=stop - start)])
        assert bool(results) == (stop == 300)
        assert toy.step() == {}  # a step without it
    assert_right(toy, results, chunk)


def test_skipped_positions_are_left_out():
    toy, chunk = Toy(), replace(whole("a", 300, 2), skip=150)
    toy.step([replace(chunk, start=64, length=64)])  # the first 64 came from a cache
    result = toy.step([replace(chunk, start=128, length=172)])["a"]
    assert_tensors(result, chunk.prompt[150:], toy.reference(chunk.prompt)[150:], 2)


@pytest.mark.parametrize("vocab", [1000, 2500])  # either side of the fused scorer's largest k
def test_minus_one_is_the_whole_vocabulary(vocab):
    toy, chunk, neighbour = Toy(max_k=-1, vocab=vocab), whole("a", 600, -1), whole("b", 9, 1)
    assert_right(toy, toy.step([chunk, neighbour]), replace(chunk, k=vocab), neighbour)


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


def test_a_result_owns_its_storage():
    result = Toy().step([whole("a", 3, 1), whole("b", 500, 20)])["a"]
    assert len(pickle.dumps(result)) < 2000


def test_a_rank_that_keeps_no_results_does_the_same_device_work():
    passes = []
    for keep in (True, False):
        toy, rows = Toy(keep_results=keep), []
        toy.project = lambda h, mask, t=toy, r=rows: r.append(len(h)) or Toy.project(t, h, mask)
        toy.step([replace(whole("a", 900, 1), start=100, length=700)])  # with a gap before it
        passes.append((rows, len(toy.pipeline.accumulator)))
    assert passes == [([512, 256], 1), ([512, 256], 0)]


def test_rows_that_were_never_computed_fail_that_request(logged):
    toy, chunk, neighbour = Toy(), whole("a", 300, 2), whole("b", 30, 2)
    results = toy.step([replace(chunk, start=128, length=172)], [neighbour])
    assert_spoiled(results["a"], chunk.prompt)
    assert_right(toy, results, neighbour)
    assert "'a' gets no prompt logprobs: part of the prompt was never computed" in logged.text


def test_a_recompute_fills_the_gap():
    toy, chunk = Toy(), whole("a", 300, 2)
    toy.step([replace(chunk, start=128, length=100)])
    assert_right(toy, toy.step([chunk]), chunk)


@pytest.mark.parametrize(
    ("spoil", "cause"),
    [
        (lambda output: output.transpose(0, 1), "gave an output of shape [128, 1, 16]"),
        (lambda output: (output,), "gave an output of shape []"),
        (lambda output: output.index_fill(1, torch.tensor([7]), torch.nan), "scores are NaN"),
    ],
)
def test_a_bad_forward_fails_its_requests_alone_and_is_logged_once(spoil, cause, logged):
    toy, chunk, neighbour = Toy(), whole("a", 30, 2), whole("b", 30, 2)
    for _ in range(3):
        results = toy.step([chunk], [neighbour], spoil=lambda n, x: x if n else spoil(x))
        assert_spoiled(results["a"], chunk.prompt)
        assert_right(toy, results, neighbour)
    (message,) = logged.messages
    assert "request 'a'" in message and cause in message


@pytest.mark.parametrize(
    ("forwards", "cause"),
    [
        (lambda tokens: [(["a"], tokens.flip(1))], "not at row 0"),
        (lambda tokens: [(["a"], tokens.clone())], "was not seen"),
        (lambda tokens: [(["a"], None)], "unreadable prefill inputs"),
        (lambda tokens: [(["a"], tokens.to("meta"))], "unreadable prefill inputs"),  # copy fails
    ],
)
def test_inputs_of_another_form_fail_the_request(forwards, cause, logged):
    toy, chunk = Toy(), whole("a", 30, 2)
    tokens = torch.tensor([chunk.prompt])
    toy.pipeline.begin([chunk])
    toy.pipeline.expect(forwards(tokens), {"a": 30})
    toy.pipeline.collect(tokens, toy.hidden(chunk.prompt))
    assert_spoiled(toy.pipeline.finish()["a"], chunk.prompt)
    assert cause in logged.text


@pytest.mark.parametrize("op", ["index_select", "gather", "amax", "split"])
def test_an_exception_at_any_stage_fails_the_request_and_the_next_is_served(
    op, monkeypatch, logged
):
    toy, chunk = Toy(), whole("a", 30, 2)
    with monkeypatch.context() as patch:
        patch.setattr(torch.Tensor, op, lambda *args, **kwargs: 1 / 0)
        assert_spoiled(toy.step([chunk])["a"], chunk.prompt)
    assert "ZeroDivisionError" in logged.text
    assert_right(toy, toy.step([chunk]), chunk)


def test_recovering_from_a_full_device_allocates_nothing_there(monkeypatch, logged):
    toy, chunk = Toy(fused=False, max_k=-1), whole("a", 30, -1)
    with monkeypatch.context() as patch, Recorder() as recorder:
        patch.setattr(toy, "project", lambda *args: recorder.ops.clear() or 1 / 0)
        assert_spoiled(toy.step([chunk])["a"], chunk.prompt)
    assert recorder.ops == []


def test_a_host_without_memory_fails_the_request(monkeypatch, logged):
    allocate = Result.allocate
    monkeypatch.setattr(Result, "allocate", lambda ids, k: allocate(ids, 2**50 if k == 20 else k))
    toy, chunk, neighbour = Toy(), whole("a", 30, 20), whole("b", 30, 2)
    results = toy.step([chunk, neighbour])
    assert_spoiled(results["a"], chunk.prompt)
    assert_right(toy, results, neighbour)
    assert "than the host can allocate" in logged.text


def test_so_does_a_result_over_the_limit_that_no_front_end_refused(logged):
    toy, chunk = Toy(max_k=-1, max_host_mb=1), whole("a", 200, -1)
    result = toy.step([chunk])["a"]
    assert_spoiled(result, chunk.prompt)
    assert "MAX_HOST_MB allows" in logged.text and "[1.5 MiB]" in logged.text


def test_held_back_messages_are_counted_in_the_next(monkeypatch, logged):
    for now in (0, 1, 59, 61):
        monkeypatch.setattr(log.time, "monotonic", lambda now=now: now)
        log.report("kind", f"at {now}.")
    assert logged.messages == [
        "vllm-gaudi-logprobs: at 0.",
        "vllm-gaudi-logprobs: at 61. (2 more like this were not logged.)",
    ]
