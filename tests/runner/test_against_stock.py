"""What stock vllm-gaudi gets wrong. Each case passes with the plugin, and fails without it."""

import re

import pytest

from tests.runner import probes
from tests.runner.adapters import RANK, make_adapter
from tests.runner.environment import LAZY, STOCK
from tests.runner.events import add, limit_chunks, steps
from tests.runner.harness import NGRAM, Engine
from tests.support.models import Checkpoint, prompt_of

CASES = {}
WRONG = "raised in checks.py"


def case(symptom, env=None, vocab_size=1000, **options):
    def register(function):
        CASES[function.__name__] = (function, symptom, env or {}, vocab_size, options)

    return register


def head_rows(engine, *requests):
    events = [add(f"r{i}", prompt, 1, max_tokens=1) for i, prompt in enumerate(requests)]
    done, rows = engine.run(probes.play_counting_head_rows, events)
    for output in done.values():
        engine.assert_right(output, 1)
    return rows


@case("number of dimensions", {"VLLM_FLATTEN_INPUT": "1"})
def flat_output(engine, folder):
    engine.score((prompt_of(300), 2), (prompt_of(9), 0))


@case("out of bounds", {"VLLM_MERGED_PREFILL": "1"}, enable_prefix_caching=False)
def merged_prefill(engine, folder):
    done = engine.score((prompt_of(20), None), (prompt_of(30), 2), (prompt_of(40), 1))
    assert len(done.schedule[0]) == 3


@case("not close", LAZY, enforce_eager=False)
def graph_replay(engine, folder):
    engine.score(*((prompt_of(50, seed), 1) for seed in range(3)))


@case("999", max_num_batched_tokens=1024)
def long_chunk(engine, folder):
    assert head_rows(engine, prompt_of(1000)) == [512, 512]


@case("40 <= 4", max_num_batched_tokens=1024)
def many_lengths(engine, folder):
    shapes = len({rows for n in range(40) for rows in head_rows(engine, prompt_of(5 + 17 * n))})
    assert shapes <= 4, f"{shapes} <= 4"


@case("out of range", max_logprobs=-1)
def whole_vocabulary(engine, folder):
    done, rows = engine.run(probes.play_counting_head_rows, [add("a", prompt_of(300), -1)])
    engine.assert_right(done["a"], 1000)
    assert max(rows) <= 512


@case("not close", logprobs_mode="raw_logits")
def raw_logits(engine, folder):
    prompt = prompt_of(300)
    reference = engine.checkpoint.reference(prompt, raw_logits=True)
    engine.assert_right(engine.play(add("a", prompt, 2))["a"], 2, reference)


@case(WRONG)
def missed_step(engine, folder):
    first, second = add("a", prompt_of(500), None), add("b", prompt_of(600), 1)
    done = engine.play(limit_chunks(128), first, second, steps(1), limit_chunks(0))
    assert ["b" in step for step in done.schedule[:3]] == [True, False, True]
    engine.assert_right(done["b"], 1)


@case("499 entries", num_gpu_blocks_override=7, max_model_len=512, max_num_batched_tokens=1024)
def preemption(engine, folder):
    assert engine.score(*((prompt_of(250, seed), 1) for seed in range(3)), max_tokens=40).preempted


@case("dispatch_bgmv", vocab_size=1024, enable_lora=True, max_loras=3, max_lora_rank=RANK)
def lora(engine, folder):
    base, prompt = engine.checkpoint, prompt_of(70)
    engine.score((prompt, 2))
    adapters = {
        "layers": make_adapter(base, folder, 1, ["v_proj", "down_proj"]),
        "none": (None, base),
        "head": make_adapter(base, folder, 2, ["lm_head", "o_proj"]),
    }
    done = engine.play(*(add(name, prompt, 2, lora=lora) for name, (lora, _) in adapters.items()))
    assert len(done.schedule[0]) == 3
    for name, (_, merged) in adapters.items():
        engine.assert_right(done[name], 2, merged.reference(prompt))
        assert name == "none" or (merged.reference(prompt) - base.reference(prompt)).std() > 1


@case(WRONG)
def cached_prefix(engine, folder):
    prompt = prompt_of(300)
    engine.score((prompt, None))
    assert engine.score((prompt, None))["r0"].num_cached_tokens == 256
    engine.score((prompt, 1), skip_reading_prefix_cache=False)


@case("32 passes", max_num_batched_tokens=1024, max_num_seqs=32)
def short_prompts(engine, folder):
    rows = head_rows(engine, *(prompt_of(31, seed) for seed in range(32)))
    assert rows == [512, 512], f"{len(rows)} passes"


@case("sampling_metadata", speculative_config=NGRAM)
def several_chunks_with_drafts(engine, folder):
    engine.assert_greedy(engine.score((prompt_of(600), 1), max_tokens=4)["r0"], 4)


@case("entries for 600", async_scheduling=False)
def several_chunks_after_structured_output(engine, folder):
    from vllm.sampling_params import StructuredOutputsParams

    grammar = StructuredOutputsParams(regex="[ab]{9}")
    engine.score((prompt_of(9), None), structured_outputs=grammar)
    engine.assert_greedy(engine.score((prompt_of(600), 1), max_tokens=1)["r0"], 1)


@pytest.mark.parametrize("runner", ["plugin", "stock"])
@pytest.mark.parametrize("name", CASES)
def test_case(name, runner, llama, tmp_path):
    scenario, symptom, env, vocab_size, options = CASES[name]
    if vocab_size != llama.model.config.vocab_size:
        llama = Checkpoint.random(tmp_path / "model", vocab_size=vocab_size)
    with Engine(
        llama, env | STOCK if runner == "stock" else env, probes.blank_new_buffers, **options
    ) as engine:
        if runner == "plugin":
            scenario(engine, tmp_path)
            return
        with pytest.raises(Exception) as failure:
            scenario(engine, tmp_path)
    origin = failure.traceback[-1].path.name
    assert re.search(symptom, f"{failure.value}\n{failure.value.__cause__}\nraised in {origin}")
