"""Each device call of a scored step fails in turn, and its error comes late."""

import pytest

from tests.runner import probes
from tests.runner.environment import ARRAYS, LAZY, ON_A_CARD, VLLM
from tests.runner.events import add
from tests.runner.harness import Engine
from tests.support.arrays import ask_for
from tests.support.models import prompt_of
from vllm_gaudi_logprobs.scoring.failure import Failure

pytestmark = pytest.mark.skipif(ON_A_CARD, reason="only the stand-in can be made to fail")

# The first tile is launched between two forwards, and the second after the last.
ASKS = {"a": (40, 1), "b": (100, 1), "silent": (9, None), "c": (30, ask_for(30, m=2))}
EVENTS = [add(name, prompt_of(n), ask, max_tokens=1, logprobs=0) for name, (n, ask) in ASKS.items()]


@pytest.mark.parametrize("mode", ["eager", "lazy"])
@pytest.mark.parametrize(("ranks", "scorer"), [(1, "auto"), (2, "auto"), (2, "plain")])
def test_the_requests_at_risk_fail_and_the_engine_goes_on(llama, ranks, scorer, mode):
    env = {"VLLM_HPU_PROMPT_LOGPROBS_ROWS": "128", "VLLM_HPU_PROMPT_LOGPROBS_SCORER": scorer}
    env |= ARRAYS | (LAZY if mode == "lazy" else {})
    with Engine(llama, env, tensor_parallel_size=ranks, async_scheduling=False) as engine:

        def failed(call):
            done, calls = engine.run(probes.play_sabotaged, ranks - 1, call, EVENTS)
            names = [n for n in ASKS if done[n].outputs[0].stop_reason == Failure.DEVICE.message]
            for name in ASKS.keys() - names:
                engine.assert_right(done[name], ASKS[name][1])
                engine.assert_greedy(done[name], 1)
            return "".join(names), calls

        outcomes = {failed(call)[0] for call in range(failed(None)[1])}
        # With gathered logits, the second rank's last ops make numbers that nobody reads.
        # vLLM 0.24 has no array route, so there the plain scorer takes the tile with chosen ids.
        assert ("" in outcomes) == (scorer == "plain" or (ranks == 2 and VLLM < (0, 25)))
        assert {"ab", "bc"} <= outcomes <= {"", "a", "b", "c", "ab", "bc"}
        assert failed(None)[0] == "" and "out of device memory" in engine.log
