"""Nothing that ran before may change a prompt's scores, as on stock, which computes each afresh."""

import shutil

import pytest
from safetensors.torch import load_file

from tests.runner import checkpoints, probes
from tests.runner.adapters import make_adapter
from tests.runner.environment import ARRAYS
from tests.runner.events import add, flip_weights, pause_for_new_weights, send_new_weights, steps
from tests.runner.families import FAMILIES
from tests.runner.harness import CONNECTOR, NGRAM, Engine
from tests.support.models import Checkpoint, prompt_of
from vllm_gaudi_logprobs.plugin.patching.finder import after_import
from vllm_gaudi_logprobs.plugin.patching.seams import RUNNER_MODULE
from vllm_gaudi_logprobs.scoring.params import ScoringParams

CONTEXT = prompt_of(260)
PROMPT = CONTEXT + prompt_of(40)


def scored(name, prompt=PROMPT, ask=1):
    return add(name, prompt, ask, max_tokens=1)


def cached(engine, prompt=PROMPT, ask=1, model=None):
    """Scores the prompt, and returns how many of its tokens were not computed."""
    output = engine.play(scored("a", prompt, ask))["a"]
    engine.assert_right(output, ask, model and model.reference(prompt))
    return output.num_cached_tokens


def test_a_padded_decode_beside_drafts_changes_no_score(llama):
    prompt = prompt_of(129) + prompt_of(60)

    def scores(done):
        return [p[t].logprob for p, t in zip(done.prompt_logprobs[1:], prompt[1:], strict=True)]

    with Engine(llama, speculative_config=NGRAM, max_num_batched_tokens=2048) as engine:
        first = engine.play(scored("a", prompt))["a"]
        drafting = add("drafts", list(range(1000)), None, max_tokens=12)  # any token has a draft
        done = engine.play(drafting, add("shares", prompt[:135], None, max_tokens=6))
        assert any(s["drafts"][1] > s["shares"][1] for s in done.schedule[1:3]), "none is padded"
        again = engine.play(scored("a", prompt))["a"]
        assert scores(again) == pytest.approx(scores(first), abs=1e-3)
        assert again.num_cached_tokens == 128
        # Beside a decode, vLLM would pad a prompt that has one token left with drafts.
        done = engine.play(drafting, steps(2), scored("a", prompt[:129]))
        engine.assert_right(done["a"], 1)
        engine.assert_greedy(done["a"], 1)


@pytest.mark.parametrize("neighbours_k", [None, 1])
def test_a_decode_that_spoils_its_first_block_changes_no_score(llama, neighbours_k):
    with Engine(llama) as engine:
        cached(engine)
        neighbour = add("generates", CONTEXT, neighbours_k, max_tokens=3)
        engine.run(probes.play_with_spoiling_decodes, [neighbour])
        assert cached(engine) == 256


@pytest.mark.parametrize("change", [pause_for_new_weights, send_new_weights])
def test_new_weights_without_a_cache_reset(llama, change):
    trained = Checkpoint(llama.path)
    flip_weights(trained.model)
    with Engine(llama) as engine:
        cached(engine)
        engine.play(change())
        assert [cached(engine, model=trained) for _ in range(2)] == [0, 256]


def _load_weights(llm, path, part):
    """As a trainer in the engine's process does it."""
    model, weights = probes.runner_of(llm).get_model(), load_file(path)
    weights = {name: weight for name, weight in weights.items() if "mlp.down_proj" in name}
    if part:
        model, weights = model.model, {n.removeprefix("model."): w for n, w in weights.items()}
    model.load_weights(weights.items())


def test_new_weights_through_load_weights(llama, tmp_path):
    trained = Checkpoint(llama.path)
    flip_weights(trained.model)
    trained.model.save_pretrained(tmp_path)
    with Engine(llama) as engine:
        cached(engine)
        for model, folder, part in ((trained, tmp_path, False), (llama, llama.path, True)):
            engine.run(_load_weights, f"{folder}/model.safetensors", part)
            assert [cached(engine, model=model) for _ in range(2)] == [0, 256]


def test_an_adapter_that_is_read_from_disk_again(tmp_path):
    def cached_with(lora, model):
        output = engine.play(add("a", PROMPT, 1, lora, max_tokens=1))["a"]
        engine.assert_right(output, 1, model.reference(PROMPT))
        return output.num_cached_tokens

    llama = Checkpoint.random(tmp_path / "model", vocab_size=1024)  # LoRA needs such a size
    made = [make_adapter(llama, tmp_path, number, ["down_proj"]) for number in (1, 2, 3)]
    (first, old), other, (newer, new) = made
    with Engine(llama, enable_lora=True, max_loras=1, max_lora_rank=8) as engine:
        assert [cached_with(first, old) for _ in range(2)] == [0, 256]
        shutil.copytree(newer.lora_path, first.lora_path, dirs_exist_ok=True)
        cached_with(*other)  # the worker keeps one adapter
        assert [cached_with(first, new) for _ in range(2)] == [0, 256]


@pytest.mark.parametrize("is_together", [False, True], ids=["before", "together"])
def test_a_prompt_that_gives_nan_fails_no_other_with_its_context(llama, is_together):
    events = [scored("bad", [*CONTEXT, 1003, 5]), *[scored("healthy")] * is_together]
    with Engine(llama, max_num_batched_tokens=1024, async_scheduling=False) as engine:
        done = engine.run(probes.play_with_nan_embedding, 1003, events)
        assert "NaN" in done.pop("bad").outputs[0].stop_reason
        for output in done.values():
            engine.assert_right(output, 1)
        assert [cached(engine) for _ in range(2)] == [256 * is_together, 256]


def test_a_start_offset_reads_no_block_that_a_windowed_decode_wrote(tmp_path):
    """vllm-gaudi's decode rounds a window to whole KV blocks."""
    model = checkpoints.sliding_window(tmp_path)
    with Engine(model, ARRAYS | {"VLLM_PROMPT_USE_FUSEDSDPA": "1"}) as engine:
        output = engine.play(add("a", CONTEXT, None, max_tokens=130, temperature=1.0))["a"]
        prompt, ask = (
            [*CONTEXT, *output.outputs[0].token_ids, *prompt_of(60)],
            ScoringParams(1, 385),
        )
        assert [cached(engine, prompt, ask) for _ in range(2)] == [0, 384]
        assert [cached(engine, prompt) for _ in range(2)] == [0, 384]


def _show_a_connector_no_caches():
    """The runner cannot lay a hybrid model's caches out for a connector, and stops at start-up."""
    after_import(
        [RUNNER_MODULE],
        lambda module: setattr(module.HPUModelRunner, "get_kv_caches_4D", lambda *args: {}),
    )


def assert_never_hit(engine):
    asks = (1, ScoringParams(1, 890), 1)
    assert [cached(engine, prompt_of(900), ask) for ask in asks] == [0, 0, 0]
    assert "reuse is off, since this model has recurrent state" in engine.log


def test_a_hybrid_model_gets_no_hit_below_a_start_offset(tmp_path):
    family = FAMILIES["Qwen3.5"]
    with family.serve(family.build(tmp_path), ARRAYS) as engine:
        assert_never_hit(engine)


def test_a_hybrid_model_gets_no_hit_from_a_connector(tmp_path):
    options = {"enable_prefix_caching": True, "max_num_batched_tokens": 1024}
    options |= {"kv_transfer_config": CONNECTOR, "before": _show_a_connector_no_caches}
    with Engine(checkpoints.hybrid(tmp_path), ARRAYS, **options) as engine:
        assert_never_hit(engine)
