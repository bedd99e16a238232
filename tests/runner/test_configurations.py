from importlib.metadata import version

import pytest

from tests.runner import probes
from tests.runner.adapters import RANK, make_adapter
from tests.runner.environment import ARRAYS, LAZY, STOCK, VLLM
from tests.runner.events import add, preempt, steps
from tests.runner.harness import CONNECTOR, NGRAM, Engine
from tests.support.arrays import ask_for
from tests.support.models import Checkpoint, prompt_of
from tests.support.renaming import assert_each_renaming_is_noticed
from vllm_gaudi_logprobs.plugin.install import FEATURES
from vllm_gaudi_logprobs.plugin.patching import plan
from vllm_gaudi_logprobs.settings import Settings

REQUESTS = [(prompt_of(600), 20), (prompt_of(31), 0), (prompt_of(50), None), (prompt_of(129), 1)]
BATCHED = {"VLLM_PROMPT_BS_BUCKET_MAX": "4"}
SOFT_CAP = {
    "family": "gemma2",
    "head_dim": 32,
    "layer_types": ["full_attention"] * 2,
    "query_pre_attn_scalar": 32,
    "attn_logit_softcapping": None,
    "final_logit_softcapping": 3.0,
    "tie_word_embeddings": True,
}
HEADS = {
    "plain": {},
    "soft cap": SOFT_CAP,
    "scale": {"family": "granite", "logits_scaling": 0.7, "attention_multiplier": 0.17},
    "bias": {"family": "gptj", "rotary_dim": 16},
}


@pytest.mark.parametrize(
    "env",
    [
        BATCHED,
        BATCHED | {"VLLM_FLATTEN_INPUT": "1"},
        {"VLLM_MERGED_PREFILL": "1"},
        {"VLLM_HPU_PROMPT_LOGPROBS_SCORER": "plain", "VLLM_HPU_PROMPT_LOGPROBS_ROWS": "128"},
    ],
    ids=["batched", "batched and flat", "merged", "plain scorer"],
)
def test_layouts(llama, env):
    with Engine(llama, env, max_num_batched_tokens=1024, enable_prefix_caching=False) as engine:
        engine.score(*REQUESTS)
        engine.score(*((prompt_of(20 + seed, seed), seed or None) for seed in range(7)))
        if env.keys() & BATCHED.keys():
            assert "('prompt', 4, 128, 0)" in engine.log


@pytest.mark.parametrize(
    "mode", ["raw_logprobs", "processed_logprobs", "raw_logits", "processed_logits"]
)
def test_logprobs_modes(llama, mode):
    prompt = prompt_of(300)
    with Engine(llama, logprobs_mode=mode) as engine:
        output = engine.play(add("a", prompt, 2, logprobs=0))["a"]
        reference = llama.reference(prompt, raw_logits=mode.endswith("logits"))
        engine.assert_right(output, 2, reference)
        ask = ask_for(300, 2, m=4, entropy=True)
        engine.assert_right(engine.play(add("a", prompt, ask))["a"], ask, reference)
    # vllm-gaudi ignores the mode for sampled tokens: their best logit would be positive.
    assert all(entry.logprob < 0 for entry in output.outputs[0].logprobs[0].values())


@pytest.mark.parametrize("async_scheduling", [False, True])
def test_sampling_is_as_without_the_plugin(llama, async_scheduling):
    events = [
        add(f"r{i}", prompt, k, max_tokens=8, logprobs=3, temperature=float(i % 2))
        for i, (prompt, k) in enumerate(REQUESTS)
    ]
    sampled = []
    for env in ({}, STOCK):
        with Engine(llama, env, async_scheduling=async_scheduling, seed=1) as engine:
            assert ("vllm-gaudi-logprobs: active" in engine.log) == (env != STOCK)
            done = engine.play(*events)
        sampled.append(
            {i: (o.outputs[0].token_ids, o.outputs[0].logprobs) for i, o in done.items()}
        )
    assert sampled[0] == sampled[1]


def test_speculative_decoding(llama):
    prompt = list(range(1000))  # whatever is sampled has a continuation to draft
    with Engine(llama, speculative_config=NGRAM) as engine:
        done = engine.play(add("a", prompt, 2, max_tokens=12), add("b", prompt_of(600), 1))
        assert any(
            start >= 1000 and tokens > 1
            for step in done.schedule
            for start, tokens in step.values()
        )
        engine.assert_right(done["a"], 2)
        engine.assert_right(done["b"], 1)
        engine.assert_greedy(done["a"], 12)


def assert_reuses_and_gives_arrays(engine, model=None, lora=None):
    """In several chunks; then after a preemption, from cached scores, and from a start offset."""
    prefix, cached = prompt_of(400, "shared"), []
    for number, options in enumerate([{"m": 20}, {}, {"start": 300, "m": 3}]):
        prompt, ask = prefix + prompt_of(200, number), ask_for(600, 5, entropy=True, **options)
        done = engine.play(add("a", prompt, ask, lora=lora), steps(1), preempt())
        engine.assert_right(done["a"], ask, (model or engine.checkpoint).reference(prompt))
        cached.append(done["a"].num_cached_tokens)
        assert number or done.preempted
    assert cached == [0, 384, 256]


@pytest.mark.parametrize("head", HEADS)
@pytest.mark.parametrize("ranks", [1, 2])
def test_heads(ranks, head, tmp_path):
    """1,000 tokens pad to two shards of 512."""
    model = Checkpoint.random(tmp_path, **HEADS[head])
    no_window = {"sliding_window": None}  # vllm-gaudi's unfused attention has no mask for one
    with Engine(
        model, ARRAYS, tensor_parallel_size=ranks, max_logprobs=-1, hf_overrides=no_window
    ) as engine:
        assert engine.log.count(f"fused scorer on {ranks} vocabulary shard(s)") == ranks
        engine.score(*REQUESTS)
        assert_reuses_and_gives_arrays(engine)
        engine.assert_right(engine.play(add("a", prompt_of(9), -1))["a"], 1000)
        if ranks == 2:
            _, gathered = engine.run(probes.play_noting_gathers, [add("a", prompt_of(600, 1), 8)])
            assert gathered == {4 + 2 * 8}


def assert_one_ranks_exception_fails_one_request(engine):
    engine.run(probes.break_the_last_ranks_head_once)
    assert (
        engine.play(add("hit", prompt_of(600, "hit"), 2))["hit"].outputs[0].finish_reason == "error"
    )
    assert "out of device memory" in engine.log
    engine.score(*REQUESTS)


@pytest.mark.parametrize("scorer", ["auto", "plain"])
def test_an_exception_in_one_ranks_head(llama, scorer):
    env = {"VLLM_HPU_PROMPT_LOGPROBS_SCORER": scorer}
    with Engine(llama, env, tensor_parallel_size=2) as engine:
        assert_one_ranks_exception_fails_one_request(engine)


def test_lora_on_two_ranks_gathers_the_logits(tmp_path):
    if version("vllm_gaudi").startswith("0.24."):
        pytest.skip("vllm-gaudi v0.24.0's own LoRA layers raise on two ranks")
    base, prompt = Checkpoint.random(tmp_path / "model", vocab_size=1024), prompt_of(300)
    lora, merged = make_adapter(base, tmp_path, 1, ["lm_head"])
    with Engine(base, tensor_parallel_size=2, enable_lora=True, max_lora_rank=RANK) as engine:
        assert "fused scorer on 1 vocabulary shard(s)" in engine.log
        done = engine.play(add("a", prompt, 2, lora=lora), add("b", prompt, 2))
        engine.assert_right(done["a"], 2, merged.reference(prompt))
        engine.assert_right(done["b"], 2)
        assert_reuses_and_gives_arrays(engine, merged, lora)
        assert_one_ranks_exception_fails_one_request(engine)


@pytest.mark.parametrize("fault", ["raise", "wrong numbers"])
def test_a_fault_on_one_rank_puts_both_on_the_plain_scorer(llama, fault):
    extension = "tests.runner.injected.Faults"
    env = {"FUSED_FAULT": fault}
    with Engine(llama, env, tensor_parallel_size=2, worker_extension_cls=extension) as engine:
        assert engine.log.count("failed its start-up check") == 2
        assert engine.log.count("plain scorer on 1 vocabulary shard(s)") == 2
        engine.score(*REQUESTS)


def test_two_ranks_in_lazy_mode(llama):
    with Engine(llama, LAZY, tensor_parallel_size=2, enforce_eager=False) as engine:
        engine.score(*REQUESTS)


@pytest.mark.parametrize("async_scheduling", [False, True])
def test_a_kv_connectors_hit_is_declined_unless_another_server_prefilled(llama, async_scheduling):
    prefilled = {"kv_transfer_params": {"do_remote_prefill": True}}
    odd = {"kv_transfer_params": "odd" if VLLM < (0, 33) else 0}  # later, vLLM itself raises on it
    with Engine(llama, kv_transfer_config=CONNECTOR, async_scheduling=async_scheduling) as engine:
        done = engine.play(
            add("remote prefill", prompt_of(201), 1, extra_args=prefilled),
            add("remote scored", prompt_of(202), 1, extra_args=odd),
            add("remote unscored", prompt_of(203), None),
        )
        if VLLM < (0, 33):
            assert "part of the prompt" in done["remote prefill"].outputs[0].stop_reason
        else:  # vLLM itself declines the hit
            engine.assert_right(done["remote prefill"], 1)
        engine.assert_right(done["remote scored"], 1)
        assert [done[f"remote {n}"].num_cached_tokens for n in ("scored", "unscored")] == [0, 128]
        engine.score(*REQUESTS)


def test_an_oversized_result_is_refused_offline(llama):
    with Engine(llama, {"VLLM_HPU_PROMPT_LOGPROBS_MAX_HOST_MB": "1"}, max_logprobs=-1) as engine:
        with pytest.raises(ValueError, match=r"needs 4\.6 MiB .*_MAX_HOST_MB is 1"):
            engine.play(add("a", prompt_of(600), -1))
        engine.score(*REQUESTS)


def test_no_seam_has_drifted_and_renaming_any_member_is_noticed(tmp_path, monkeypatch):
    assert [it.reasons for it in plan.decide(FEATURES, Settings()).values() if it.reasons] == []
    assert_each_renaming_is_noticed("vllm_gaudi", tmp_path, monkeypatch)


def test_the_double_has_the_real_signatures(llama):
    with Engine(llama) as engine:
        real, double = engine.run(probes.signatures)
    assert real == double
