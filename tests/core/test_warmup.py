import pytest
import torch

from tests.core.toy import Toy, whole
from tests.support.checks import assert_tensors
from vllm_gaudi_logprobs import reductions


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])  # bf16 has many ties
@pytest.mark.parametrize("max_k", [0, 20, -1])
def test_a_sound_fused_scorer_is_adopted(max_k, dtype):
    toy = Toy(fused=False, rows=256, max_k=max_k, dtype=dtype)
    toy.check()
    assert toy.pipeline.fused is not None


@pytest.mark.parametrize(
    ("column", "reason"),
    [(3, "target scores"), (1, "ranks"), (4, "top scores"), (24, "top ids"), (99, "an exception")],
)
@pytest.mark.parametrize("every_shape", [False, True])
def test_a_faulty_one_is_not(every_shape, column, reason, monkeypatch, logged):
    fused = reductions.fused

    def faulty(logits, target, k):
        summary = fused(logits, target, k)
        if k == 20:
            summary[100, column] += 1
        return summary

    monkeypatch.setattr(reductions, "fused", faulty)
    toy, chunk = Toy(fused=False), whole("a", 200, 20)
    toy.check(every_shape)
    assert toy.pipeline.fused is None
    assert "failed its start-up check" in logged.text and reason in logged.text
    assert_tensors(toy.step([chunk])["a"], chunk.prompt, toy.reference(chunk.prompt), 20)


@pytest.mark.parametrize("bad_k", [0, 1, 8])
def test_each_k_is_checked_even_when_warm_up_is_skipped(bad_k, monkeypatch, logged):
    fused = reductions.fused
    monkeypatch.setattr(reductions, "fused", lambda x, t, k: fused(x + (k == bad_k), t, k))
    toy = Toy(fused=False)
    toy.check(every_shape=False)
    assert toy.pipeline.fused is None and f"k = {bad_k}" in logged.text


@pytest.mark.parametrize("fused_fits", [True, False])
def test_a_device_with_room_for_only_the_fused_scorer_keeps_it(fused_fits, monkeypatch, logged):
    def short_of_memory(reduce):
        return lambda logits, *rest: reduce(logits, *rest) if len(logits) <= 256 else 1 / 0

    for name in ["plain"] if fused_fits else ["plain", "fused"]:
        monkeypatch.setattr(reductions, name, short_of_memory(getattr(reductions, name)))
    toy, chunk = Toy(fused=False), whole("a", 600, 2)
    toy.check()
    assert (toy.pipeline.fused is not None) == fused_fits
    assert "the plain scorer failed at [384, 512] rows" in logged.text
    if fused_fits:
        assert_tensors(toy.step([chunk])["a"], chunk.prompt, toy.reference(chunk.prompt), 2)


def test_a_failure_of_the_reference_is_named_as_such(monkeypatch, logged):
    monkeypatch.setattr(reductions, "plain", lambda *args: 1 / 0)
    toy = Toy(fused=False)
    toy.check()
    assert toy.pipeline.fused is None and "the plain scorer failed too" in logged.text
