"""The engine refuses a scored request that an unmended fault reaches, and no other."""

import asyncio
from unittest import mock

import numpy as np
import pytest
from vllm import SamplingParams
from vllm.v1.engine.async_llm import AsyncLLM
from vllm.v1.outputs import LogprobsLists

from tests.engine.loop import Loop
from tests.support.checks import FP32, assert_positions
from tests.support.models import prompt_of
from vllm_gaudi_logprobs.plugin.patching import plan
from vllm_gaudi_logprobs.plugin.patching.fault import Fault

SHORT, LONG = prompt_of(20), prompt_of(50)
FAULT = Fault(
    "made_up",
    "long prompts are off",
    at_risk=lambda model: 30,
    reaches=lambda request, longest: request.num_prompt_tokens > longest,
    remedy="Send shorter ones.",
)


@pytest.fixture(params=["sync", "async"])
def new_loop(request, register, llama, monkeypatch):
    def make(**environment):
        register(**environment)
        plan.applied[FAULT] = plan.Verdict(plan.State.ON)
        return Loop(llama, is_async=request.param == "async")

    return make


@pytest.mark.parametrize("is_alone", [True, False])
def test_it_is_refused_before_it_runs(new_loop, llama, is_alone):
    loop = new_loop()
    loop.add("reached", LONG, 1, logprobs=1)
    if not is_alone:
        loop.add("short", SHORT, 1)
        loop.add("unscored", LONG, None)
    done = loop.run()
    end = done.pop("reached").outputs[0]
    assert (end.finish_reason, loop.computed) == ("error", 0 if is_alone else 70)
    assert all(part in end.stop_reason for part in ("known_fault", "made_up", FAULT.remedy))
    assert [output.outputs[0].finish_reason for output in done.values()] == ["length"] * len(done)
    if not is_alone:
        assert_positions(done["short"].prompt_logprobs, SHORT, llama.reference(SHORT), 1, FP32)


def test_a_neighbour_keeps_its_sampled_logprobs(new_loop, monkeypatch):
    """From vLLM 0.36 on they travel in one array, which has a place for each output."""
    loop = new_loop()
    step = loop.runner.step

    def with_logprobs(scheduled):
        output = step(scheduled)
        rows = len(output.req_ids)
        ids, scores = np.full((rows, 1), 7), np.full((rows, 1), -2.5, np.float32)
        output.logprobs = LogprobsLists(ids, scores, np.ones(rows, int)) if rows else None
        return output

    monkeypatch.setattr(loop.runner, "step", with_logprobs)
    loop.add("neighbour", SHORT, None, logprobs=0)
    loop.add("reached", LONG, 1, logprobs=0)
    done = loop.run()
    assert done["neighbour"].outputs[0].logprobs[0][7].logprob == -2.5
    assert not done["reached"].outputs[0].logprobs


def test_an_accepted_fault_refuses_nothing_and_is_announced(new_loop):
    loop = new_loop(ACCEPT_FAULTS="all")
    loop.add("reached", LONG, 1)
    assert loop.run()["reached"].outputs[0].finish_reason == "length"
    assert loop.scheduler.score_keeper.workers.accepted_faults == {"made_up": FAULT.without}


def test_a_stream_of_inputs_is_refused_before_any_of_it_is_rendered(register, llama):
    """vLLM would note its images as sent, in a task whose errors we do not see."""

    async def inputs():
        yield

    register()
    engine = mock.Mock(model_config=Loop(llama).runner.model_config)
    with pytest.raises(ValueError, match="the whole prompt at once"):
        asyncio.run(AsyncLLM.add_request(engine, "a", inputs(), SamplingParams(prompt_logprobs=1)))


def test_an_unknown_name_stops_start_up(register):
    with pytest.raises(ValueError, match=r"ACCEPT_FAULTS names no fault with typo\. .* longrope"):
        register(ACCEPT_FAULTS="typo")
