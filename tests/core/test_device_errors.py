"""Each device call of a step fails in turn, on the stand-in's model of late errors."""

import runpy
import sys
import threading
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from types import SimpleNamespace

import pytest

from tests.core.toy import Toy, whole
from tests.support.arrays import ask_for
from tests.support.checks import assert_rows
from tests.support.groups import ThreadGroup
from tests.support.sabotage import Sabotage
from vllm_gaudi_logprobs.hpu import hpu_execution
from vllm_gaudi_logprobs.scoring.failure import Failure

FAULTS = Path(__file__).parents[1] / "standin/habana_frameworks/torch/faults.py"
# Two tiles: "b" is in both, and the second takes rows from two forwards.
FORWARDS = [whole("a", 40, 2)], [whole("b", 100, 1)], [whole("c", 30, ask_for(30, m=2))]


@pytest.fixture(params=["0", "1"], ids=["eager", "lazy"])
def new_device(request, monkeypatch):
    """Makes a device's state of errors, and the plugin's way to settle that device."""
    monkeypatch.setenv("PT_HPU_LAZY_MODE", request.param)

    def make():
        faults = SimpleNamespace(**runpy.run_path(str(FAULTS)))
        bridge = SimpleNamespace(core=faults, utils=SimpleNamespace(internal=faults))
        bridge.hpu = SimpleNamespace(Event=lambda: SimpleNamespace(record=faults.join))
        monkeypatch.setitem(sys.modules, "habana_frameworks", SimpleNamespace(torch=bridge))
        monkeypatch.setitem(sys.modules, "habana_frameworks.torch", bridge)
        return faults, hpu_execution(may_compile=False).settle

    return make


def step(toy, faults, target=None, is_late=True):
    def runner_goes_on(number, output):
        faults.join()  # raises if an error of ours is still under way
        return output

    with Sabotage(faults, target, is_late) as sabotage:
        results = toy.step(*FORWARDS, spoil=runner_goes_on)
    faults.join()
    return results, sabotage.calls


def failed(toy, results):
    """The names of the requests that failed. All others must be right."""
    for (chunk,) in FORWARDS:
        if results[chunk.req_id] is not Failure.DEVICE:
            assert_rows(
                results[chunk.req_id], chunk.prompt, toy.reference(chunk.prompt), chunk.scoring
            )
    return "".join(name for name, result in results.items() if result is Failure.DEVICE)


@pytest.mark.parametrize("is_late", [False, True])
@pytest.mark.parametrize("fused", [False, True])
def test_on_one_rank(new_device, fused, is_late, logged):
    faults, settle = new_device()
    toy = Toy(fused=fused, rows=128, extras=True, settle=settle)
    calls = step(toy, faults)[1]
    outcomes = {failed(toy, step(toy, faults, call, is_late)[0]) for call in range(calls)}
    assert outcomes == {"a", "b", "c", "ab", "bc"}
    assert failed(toy, step(toy, faults)[0]) == ""
    assert "out of device memory" in logged.text


@pytest.mark.parametrize("failing_rank", [0, 1])
def test_on_one_of_two_ranks(new_device, failing_rank):
    posted, barrier, devices = [None] * 2, threading.Barrier(2), [new_device(), new_device()]
    options = {"rows": 128, "extras": True, "shard_size": 512}
    toys = [
        Toy(
            ranks=ThreadGroup(rank, posted, barrier),
            settle=settle,
            keep_results=not rank,
            **options,
        )
        for rank, (_, settle) in enumerate(devices)
    ]

    def both(call):
        targets = [call if rank == failing_rank else None for rank in range(2)]
        done = list(pool.map(step, toys, [faults for faults, _ in devices], targets))
        return failed(toys[0], done[0][0]), done[failing_rank][1]

    with ThreadPoolExecutor(2) as pool:
        outcomes = {both(call)[0] for call in range(both(None)[1])}
        assert {"ab", "bc"} <= outcomes and not {"", "abc"} & outcomes
        assert both(None)[0] == ""


def test_an_error_of_the_runners_own_stays_the_runners(new_device):
    """Swallowed, it would leave the runner sampling from garbage."""
    faults, settle = new_device()
    with pytest.raises(RuntimeError, match="the device failed"):
        Toy(settle=settle).step(FORWARDS[0], spoil=lambda number, output: faults.fail(output))
