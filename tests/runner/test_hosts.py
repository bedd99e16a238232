"""Scores are right, and the engine stays up, on hosts whose runner an operator has patched."""

import pytest

from tests.runner import checkpoints, hosts
from tests.runner.environment import ARRAYS
from tests.runner.events import add, limit_chunks, preempt, steps
from tests.runner.harness import NGRAM, Engine
from tests.support.arrays import ask_for
from tests.support.models import prompt_of

LONG, SHORT = prompt_of(600), prompt_of(40)


def _listed_as_scored(llm):
    return llm.collective_rpc(lambda worker: [*worker.model_runner.input_batch.num_prompt_logprobs])


def test_a_port_learns_from_the_runner_that_all_rows_are_needed(llama):
    with Engine(llama, ARRAYS, hosts.with_a_port_that_skips_rows) as engine:
        engine.score((LONG, 1), (SHORT, None))
        engine.score((prompt_of(300, 1), ask_for(300, 2)))


def _note_who_is_listed(llm, done):
    (done["listed"],) = _listed_as_scored(llm)


@pytest.mark.parametrize(("count", "listed"), [(2, ["a"]), (5, [])])
def test_a_request_is_listed_until_its_prompt_ends_as_on_stock(llama, count, listed):
    with Engine(llama, async_scheduling=False) as engine:
        done = engine.play(add("a", LONG, 1, max_tokens=9), steps(count), _note_who_is_listed)
    assert done["listed"] == listed


def test_the_runner_indexes_listed_prompts_that_share_a_line(llama):
    with Engine(llama, {"VLLM_MERGED_PREFILL": "1"}) as engine:
        assert (
            len(engine.score((SHORT, None), (prompt_of(1), 1), (prompt_of(30), 1)).schedule[0]) == 3
        )


def test_chunks_beside_drafts_where_a_grammar_forces_no_row(llama):
    patch = hosts.with_no_row_for_a_chunk_in_mid_prompt
    with Engine(llama, before=patch, speculative_config=NGRAM) as engine:
        engine.assert_greedy(engine.score((LONG, 1), max_tokens=4)["r0"], 4)


def _call_it_mtp(llm):
    """The runner serves both with one drafter."""
    llm.llm_engine.vllm_config.speculative_config.method = "mtp"


def test_mtp_with_batched_prefill(llama, tmp_path):
    config = checkpoints.eagle_config(llama, tmp_path)
    with Engine(llama, {"VLLM_PROMPT_BS_BUCKET_MAX": "4"}, speculative_config=config) as engine:
        engine.run(_call_it_mtp)
        done = engine.score((prompt_of(30), 1), (SHORT, 2), max_tokens=4)
        assert done.schedule[0] == {"r0": (0, 30), "r1": (0, 40)}


@pytest.mark.parametrize("ranks", [1, 2])
def test_the_last_of_two_pipeline_stages_scores(llama, ranks):
    options = {
        "pipeline_parallel_size": 2,
        "tensor_parallel_size": ranks,
        "async_scheduling": False,
    }
    prompts = {name: prompt_of(300 + 70 * number, name) for number, name in enumerate("abc")}
    with Engine(llama, before=hosts.with_pipeline_stages, **options) as engine:
        requests = [add(name, prompt, 2, max_tokens=3) for name, prompt in prompts.items()]
        unscored = add("unscored", SHORT, None, max_tokens=3)
        done = engine.play(limit_chunks(100), *requests, unscored, steps(3), preempt())
        assert done.preempted and engine.log.count("vocabulary shard(s)") == ranks
        for name in prompts:
            engine.assert_right(done[name], 2)
        for output in done.values():
            engine.assert_greedy(output, 3)
