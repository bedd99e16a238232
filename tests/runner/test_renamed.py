"""Renames each attribute of upstream that a hook reads, one at a time, on a model that needs it.

Scores must be right or refused, and an unscored request served. By default, each attribute of
vllm-gaudi that a fault reads is renamed once. RENAMED=all renames it for each fault that reads it,
and adds vLLM's attributes and those that the core reads.
"""

import os
import re
from functools import partial

import pytest

from tests.runner.architectures import case_of
from tests.runner.environment import HAS_RUNNER
from tests.runner.events import add, limit_chunks, reset, steps
from tests.runner.families import FAMILIES
from tests.runner.harness import Engine
from tests.runner.test_known_faults import SYMPTOMS, _on_a_small_scale
from tests.runner.test_sweep import MENDS
from tests.runner.test_workarounds import CASES
from tests.support.checks import BF16, assert_positions
from tests.support.models import prompt_of
from tests.support.renaming import rename_for_the_plugin
from vllm_gaudi_logprobs.plugin.core.feature import CORE
from vllm_gaudi_logprobs.plugin.install import FAULTS
from vllm_gaudi_logprobs.plugin.patching import drift
from vllm_gaudi_logprobs.plugin.reuse.feature import REUSE

IS_ALL = os.environ.get("RENAMED") == "all"
PROMPTS = {"long": prompt_of(600, vocab_size=900), "short": prompt_of(40, 1, vocab_size=900)}
# Without these workarounds, any request on that model stops the engine, as it does on stock.
STOPS_STOCK = re.compile("_stops?_(on_batches|gpt_oss|the_engine)|fp8_bias")
# The first case of each workaround, which has the model and the settings that need it.
FIRST_CASES = {name.partition("__")[0]: case for name, case in reversed(CASES.items())}
SWEPT = {fault: name for fault, name, _ in MENDS}


def names_of(feature):
    pairs = [pair for seams in feature.all_seams() for pair in seams.items()]
    names = {(place, name) for place, declared in pairs for name in drift.members(declared)}
    return {(place, name) for place, name in names if IS_ALL or place.startswith("vllm_gaudi.")}


def renamings():
    done = names_of(CORE)
    for fault in sorted({*FIRST_CASES, *SYMPTOMS} & FAULTS.keys()):
        if not HAS_RUNNER or FAULTS[fault].is_needed():  # that reads the runner's source
            yield from ((fault, *it) for it in sorted(names_of(FAULTS[fault]) - done))
            done |= set() if IS_ALL else names_of(FAULTS[fault])
    if IS_ALL:
        yield from ((None, *it) for it in sorted(names_of(CORE) | names_of(REUSE)))


def _start(place, name):
    _on_a_small_scale()
    rename_for_the_plugin(place, name)


@pytest.fixture(scope="module")
def host_for(llama, tmp_path_factory):
    """How to start an engine that needs a fault's hooks, and its tolerance."""
    hosts = {None: (partial(Engine, llama), BF16)}

    def find(fault):
        if fault in SYMPTOMS and fault not in hosts:
            family = FAMILIES[SYMPTOMS[fault][0]]
            model = family.build(tmp_path_factory.mktemp("model"))
            hosts[fault] = (
                partial(family.serve, model, max_num_batched_tokens=512),
                family.tolerance,
            )
        elif fault in SWEPT and fault not in hosts:
            case = case_of(SWEPT[fault])
            hosts[fault] = partial(case.serve, case.build(tmp_path_factory.mktemp("model"))), BF16
        elif fault not in hosts:
            _, _, env, build, options = FIRST_CASES[fault]
            model = build(tmp_path_factory.mktemp("model")) if build else llama
            hosts[fault] = partial(Engine, model, env, **options), BF16
        return hosts[fault]

    return find


def _is_async(llm):
    return llm.llm_engine.vllm_config.scheduler_config.async_scheduling


@pytest.mark.parametrize(("fault", "place", "name"), list(renamings()))
def test_right_or_refused(fault, place, name, host_for):
    start, tolerance = host_for(fault)
    with start(before=partial(_start, place, name)) as engine:
        assert "is gone" in engine.log, "the renaming went unnoticed"
        scored = [add(req_id, prompt, 1, max_tokens=1) for req_id, prompt in PROMPTS.items()]
        # Stock stops at a reset under async scheduling, whatever the requests are.
        upset = [] if engine.run(_is_async) else [steps(1), reset()]
        try:
            done = engine.play(limit_chunks(300), *scored, *upset)
        except ValueError as refusal:
            assert "(drift)" in str(refusal) and fault is None
            done = {}
        for req_id, output in done.items():
            if "(known_fault)" not in str(output.outputs[0].stop_reason):
                prompt = PROMPTS[req_id]
                reference = engine.checkpoint.reference(prompt)
                assert_positions(output.prompt_logprobs, prompt, reference, 1, tolerance)
        if not STOPS_STOCK.search(fault or ""):
            engine.assert_right(
                engine.play(add("unscored", PROMPTS["short"], None))["unscored"], None
            )
