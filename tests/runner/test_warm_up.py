import random
from dataclasses import replace

import pytest

from tests.runner import probes
from tests.runner.environment import ARRAYS, LAZY, VLLM, WARM_UP
from tests.runner.events import add
from tests.runner.harness import Engine
from tests.support.arrays import ask_for
from tests.support.models import Checkpoint, prompt_of

SMALL = {"enforce_eager": False, "max_model_len": 640, "max_num_batched_tokens": 512}


def random_requests(count, with_extras=False):
    choose = random.Random(0)
    lengths = [choose.randint(1, choose.choice([60, 60, 630])) for _ in range(count)]
    asks = [choose.randint(0, 20) for _ in lengths]
    for i in range(0, count, 8) if with_extras else ():
        asks[i] = ask_for(lengths[i], asks[i], m=choose.choice([0, 1, 5, 20]), entropy=True)
        asks[i] = replace(asks[i], temperature=choose.choice([0.5, 1, 2]))
    return [(prompt_of(length, i), asks[i]) for i, length in enumerate(lengths)]


@pytest.mark.parametrize(
    ("env", "lora", "count"),
    [
        ({}, False, 1000),
        (
            {"VLLM_HPU_PROMPT_LOGPROBS_SCORER": "plain", "VLLM_PROMPT_BS_BUCKET_MAX": "4"},
            False,
            100,
        ),
        ({}, True, 100),
    ],
    ids=["fused", "plain and batched", "lora"],
)
def test_no_op_shape_is_new_after_warm_up(llama, env, lora, count, tmp_path):
    model = Checkpoint.random(tmp_path, vocab_size=1024) if lora else llama
    has_route = VLLM >= (0, 25)
    env, requests = env | LAZY | WARM_UP | ARRAYS, random_requests(count, with_extras=has_route)
    with Engine(model, env, probes.record_start_up, enable_lora=lora, **SMALL) as engine:
        shapes = "28 shapes (up to 512 rows, k in [0, 1, 8, 20], with and without"
        assert (shapes if has_route else "16 shapes") in engine.log
        warm_ops, warm_breaches = engine.run(probes.start_up_record)
        events = [add(f"r{i}", prompt, k, max_tokens=1) for i, (prompt, k) in enumerate(requests)]
        done, ops, _, breaches = engine.run(probes.play_recorded, events)
        for i, (_, k) in enumerate(requests):
            engine.assert_right(done[f"r{i}"], k)
    assert warm_breaches == breaches == []
    assert len(ops) > 50 and ops - warm_ops == set()


def test_dynamo_compiles_nothing_more_after_a_full_warm_up(llama):
    env = WARM_UP | {"VLLM_FULL_WARMUP": "1"}
    with Engine(llama, env, **SMALL | {"max_num_seqs": 2}) as engine:
        assert "fused scorer on 1" in engine.log
        assert engine.run(probes.compiled_graphs) == 16
        engine.score(*random_requests(40), max_tokens=1)
        assert engine.run(probes.compiled_graphs) == 16
