"""Each case is right with the plugin, and shows its symptom if its workaround is switched off.

So a case that no longer fails that way shows that upstream has fixed the fault.
"""

import random
import re
from dataclasses import replace
from functools import partial

import pytest
from PIL import Image

from tests.runner import checkpoints, probes
from tests.runner.adapters import RANK, make_adapter
from tests.runner.environment import LAZY, UNFUSED, VLLM
from tests.runner.events import (
    add,
    limit_chunks,
    limit_steps,
    preempt,
    reset,
    scheduler_of,
    soil_kv_cache,
    steps,
    until_decoding,
)
from tests.runner.families import FAMILIES, MODEL_FAULTS, accepted, assert_refused, qwen3_processor
from tests.runner.harness import NGRAM, Engine
from tests.support.checks import BF16
from tests.support.models import Checkpoint, prompt_of
from vllm_gaudi_logprobs import settings
from vllm_gaudi_logprobs.plugin.install import WORKAROUNDS

CASES = {}
MERGED = {"VLLM_MERGED_PREFILL": "1"}
SHORT = prompt_of(40)
WRONG_SAMPLE = "a wrong token|sampled logprob is off"
SAMPLED = {"max_tokens": 4, "logprobs": 0}
ENDED_BY_0_28 = "reset_with_a_token|batched_prefill_stops_a_hybrid|cut_stops_a_hybrid_model$"
BEGUN_BY_0_28 = "__short_chunks|__before_an_image"
# Without one of these, scored requests are refused unless the fault is accepted.
REFUSING = "window_|merged_|decode_pad|stale_blocks|batched_|token_in|empty_all|drafts_|grammar_"


def case(symptom, env=None, model=None, **options):
    """A case has its workaround's name, and after a double underscore anything."""

    def register(function):
        CASES[function.__name__] = (function, symptom, env, model, options)

    return register


@case("not close", MERGED)
def merged_prefill_reads_past_context(engine, folder):
    done = engine.play(add("a", prompt_of(100), None), add("b", prompt_of(400), 1))
    assert done.schedule[1]["b"][0] == 156
    engine.assert_right(done["b"], 1)


@case(
    "dispatch_bgmv",
    MERGED,
    partial(Checkpoint.random, vocab_size=1024),
    enable_lora=True,
    max_lora_rank=RANK,
)
def batched_prefill_stops_lora_and_eagle(engine, folder):
    lora, merged = make_adapter(engine.checkpoint, folder, 1, ["v_proj", "down_proj"])
    done = engine.play(add("a", SHORT, 1, lora=lora), add("b", SHORT, 1))
    assert len(done.schedule[0]) == 2
    engine.assert_right(done["a"], 1, merged.reference(SHORT))
    engine.assert_right(done["b"], 1)


@case("not close", None, checkpoints.sliding_window)
def window_too_wide_across_chunks(engine, folder):
    # The second prompt's chunks start inside a KV block.
    done = engine.play(add("a", prompt_of(600), 1), add("b", prompt_of(700, 1), 1))
    assert done.schedule[1] == {"a": (256, 256)} and done.schedule[3]["b"][0] == 168
    for name in "ab":
        engine.assert_right(done[name], 1)


@case("size of tensor", UNFUSED, checkpoints.sliding_window)
def window_stops_unfused_attention(engine, folder):
    engine.score((prompt_of(600), 1), max_tokens=1)


def assert_right_with_a_window(engine):
    """Chunks that start inside a KV block, one with a window's length of padding, and a batch."""
    done = engine.play(limit_chunks(260), add("a", prompt_of(900), 1, max_tokens=1))
    assert done.schedule[1] == {"a": (260, 260)}
    engine.assert_right(done["a"], 1)
    engine.score((prompt_of(200), 1), (prompt_of(30), 1), max_tokens=1)


ALL_WINDOWS = {"model": FAMILIES["Mistral v0.1"].build, "max_num_batched_tokens": 512}
HYBRID = {"enable_prefix_caching": True, "max_num_batched_tokens": 1024}
SHORT_CHUNKS = {"long_prefill_token_threshold": 50}
ONE_IMAGE = {"limit_mm_per_prompt": {"image": 1, "video": 0}}
HYBRID_WITH_IMAGES = replace(FAMILIES["Qwen3.5"], processor=qwen3_processor)
BATCHED = {"VLLM_PROMPT_BS_BUCKET_MAX": "2"}


@case("not close", None, **ALL_WINDOWS)
def window_on_every_layer(engine, folder):
    assert_right_with_a_window(engine)


@case("not close", BATCHED | UNFUSED, **ALL_WINDOWS)
def window_on_every_layer__unfused(engine, folder):
    assert_right_with_a_window(engine)


@case("not close", MERGED | LAZY, **ALL_WINDOWS)
def window_on_every_layer__merged(engine, folder):
    assert_right_with_a_window(engine)


@case(
    "decodes changed the scores",
    None,
    FAMILIES["Qwen3-Next"].build,
    enable_prefix_caching=False,
    num_gpu_blocks_override=12,
)
def decode_padding_in_a_live_block(engine, folder):
    # Three decodes are padded to four. In each round the prompt gets other blocks of the pool.
    long = [limit_chunks(128), add("long", prompt_of(900), 1, max_tokens=1)]
    decodes = [add(f"d{n}", prompt_of(9, n), None, max_tokens=10) for n in range(3)]
    alone = engine.play(*long)["long"]
    engine.assert_right(alone, 1)
    for _ in range(4):
        done = engine.play(*decodes, steps(1), *long)
        assert len(done.schedule[7]) == 4
        is_same = done["long"].prompt_logprobs == alone.prompt_logprobs
        assert is_same, "decodes changed the scores"


@case("context_lens", model=FAMILIES["Qwen3-Next"].build, **HYBRID)
def cut_stops_a_hybrid_model(engine, folder):
    done = engine.score(*((prompt_of(length), 1) for length in (400, 520, 200, 101)), max_tokens=1)
    assert list(done.schedule[0]) == ["r0", "r1", "r2"]  # there was room for 56 tokens of the last


@case("context_lens", model=FAMILIES["Qwen3-Next"].build, **HYBRID, **SHORT_CHUNKS)
def cut_stops_a_hybrid_model__short_chunks(engine, folder):
    done = engine.score((prompt_of(400), 1), max_tokens=1)
    assert done.schedule[0] == {"r0": (0, 128)}


def _add_images(llm, done):
    from vllm import SamplingParams

    for seed in range(2):
        image = Image.frombytes("RGB", (448, 448), random.Random(seed).randbytes(3 * 448**2))
        text = f"{seed}{'a' * 150}<|vision_start|><|image_pad|><|vision_end|> It shows noise."
        inputs = {"prompt": text, "multi_modal_data": {"image": image}}
        params = SamplingParams(prompt_logprobs=1, max_tokens=1)
        llm.llm_engine.add_request(f"image{seed}", inputs, params)


def _limit_the_encoder(llm, done):
    scheduler_of(llm).max_num_encoder_input_tokens = 200  # room for one image in a step


@case("context_lens", None, HYBRID_WITH_IMAGES.build, **HYBRID, **ONE_IMAGE)
def cut_stops_a_hybrid_model__before_an_image(engine, folder):
    cut = engine.play(_limit_the_encoder, _add_images)
    assert cut.schedule[0]["image1"] == (0, 128)
    whole = engine.play(_add_images)  # the encoder has kept both images
    assert whole.schedule[0]["image1"] == (0, 256)
    ids = cut["image1"].prompt_token_ids[-10:]  # the text after the image
    scores = [
        [at[token].logprob for at, token in zip(it.prompt_logprobs[-10:], ids, strict=True)]
        for it in (cut["image1"], whole["image1"])
    ]
    assert scores[0] == pytest.approx(scores[1], abs=BF16)


@case(
    "must be >= chunk_size",
    model=checkpoints.hybrid,
    enable_prefix_caching=True,
    max_num_batched_tokens=1024,
)
def fallback_bucket_stops_a_hybrid_model(engine, folder):
    engine.score((prompt_of(1025), 1), max_tokens=1)


def _two_prompts(engine, folder):
    done = engine.score((SHORT, 1), (prompt_of(45, 2), 1), max_tokens=1)
    assert len(done.schedule[0]) == 2


for _name, _family, _env, _caches, _symptom in [
    ("caching", "Qwen3-Next", BATCHED, True, r"len\(contents.req_ids\) == 1"),
    ("merged", "Qwen3-Next", MERGED, False, "out of bounds"),
    ("mamba", "Granite 4-H", BATCHED, False, "padded_batch"),
]:
    _options = HYBRID | {"enable_prefix_caching": _caches}
    _case = (_two_prompts, _symptom, _env, FAMILIES[_family].build, _options)
    CASES[f"batched_prefill_stops_a_hybrid_model__{_name}"] = _case


@case("NaN", model=FAMILIES["Qwen3-Next"].build)
def nan_outlives_its_request(engine, folder):
    done = engine.run(probes.play_with_nan_embedding, 7, [add("bad", [7] * 9, None)])
    assert done["bad"].finished
    engine.score((SHORT, 1))


def _fill_kv_cache_with_nan(llm, blocks):
    for layer in probes.runner_of(llm).kv_caches:
        layer[0].data.unflatten(0, (-1, 128))[blocks] = float("nan")


@case("NaN", None)
def nan_in_masked_slots__rest_of_a_block(engine, folder):
    engine.run(_fill_kv_cache_with_nan, slice(-1))
    done = engine.play(limit_chunks(140), add("a", prompt_of(150), 1, max_tokens=1))
    assert done.schedule[1] == {"a": (140, 10)}
    engine.assert_right(done["a"], 1)


@case("NaN", None)
def nan_in_masked_slots__spare_block(engine, folder):
    engine.run(_fill_kv_cache_with_nan, -1)
    done = engine.play(limit_chunks(128), add("a", prompt_of(1000), 1, max_tokens=1))
    engine.assert_right(done["a"], 1)


def assert_prompts_are_apart(engine):
    done = engine.score(*((prompt_of(60, seed), 1) for seed in range(3)), max_tokens=1)
    assert len(done.schedule[0]) == 3


@case("not close", MERGED, checkpoints.sliding_window)
def merged_prompts_see_each_other__window(engine, folder):
    assert_prompts_are_apart(engine)


@case(
    "not close",
    MERGED,
    FAMILIES["Llama 4 without experts"].build,
    language_model_only=True,
)
def merged_prompts_see_each_other__chunks(engine, folder):
    assert_prompts_are_apart(engine)


@case("not close", async_scheduling=False)
def stale_blocks_after_a_reset(engine, folder):
    for length, after in ((600, 1), (1000, 3)):
        start = [add("b", SHORT, None, max_tokens=9), add("a", prompt_of(length), 1)]
        done = engine.play(*start, steps(after), reset())
        assert done.forced == ["b", "a"]
        engine.assert_right(done["a"], 1)
        engine.assert_greedy(done["b"], 9)


@case("discard_latest_async_tokens", async_scheduling=True)
def reset_with_a_token_in_flight(engine, folder):
    for after in range(1, 6):
        start = [add("b", SHORT, 1, max_tokens=9), add("a", prompt_of(600, after), 1, max_tokens=4)]
        done = engine.play(*start, steps(after), reset())
        for name, count in (("a", 4), ("b", 9)):
            engine.assert_right(done[name], 1)
            engine.assert_greedy(done[name], count)


@case(WRONG_SAMPLE, async_scheduling=False, max_num_batched_tokens=1024)
def prefix_read_before_its_prefill(engine, folder):
    decodes = [add(f"d{n}", prompt_of(9, n), None, max_tokens=(2, 2, 9)[n]) for n in range(3)]
    pair = [add(name, prompt_of(385) + prompt_of(2, name), None, **SAMPLED) for name in "ab"]
    done = engine.play(soil_kv_cache(), *decodes, steps(2), *pair)
    assert done.schedule[2].keys() == {"d2", "a", "b"} and done["b"].num_cached_tokens == 384
    engine.assert_greedy(done["a"], 4)
    engine.assert_greedy(done["b"], 4)


@case(WRONG_SAMPLE, async_scheduling=False)
def prefix_read_before_its_decode(engine, folder):
    # The first sampled token is the block's last, and it is computed in the second step.
    first = add("a", prompt_of(127), None, max_tokens=4, allowed_token_ids=[5])
    prompt = [*prompt_of(127), 5, *prompt_of(20)]
    done = engine.play(soil_kv_cache(), first, steps(1), add("b", prompt, None, **SAMPLED))
    assert done.schedule[1].keys() == {"a", "b"}
    engine.assert_greedy(done["b"], 4)
    assert engine.play(add("c", prompt[:140], None))["c"].num_cached_tokens == 128


@case(
    WRONG_SAMPLE,
    async_scheduling=False,
    scheduling_policy="priority",
    max_model_len=640,
    max_num_batched_tokens=512,
    num_gpu_blocks_override=6,
    scheduler_reserve_full_isl=False,
)
def prefix_cached_but_never_written(engine, folder):
    # In the third step "late" gets the last two blocks, and then "urgent" needs one.
    late = add("late", prompt_of(520), None, priority=1, **SAMPLED)
    start = [
        soil_kv_cache(),
        limit_chunks(128),
        late,
        steps(1),
        add("urgent", prompt_of(140), None),
    ]
    done = engine.play(*start, steps(1), limit_chunks(256))
    assert done.preempted == ["late"]
    engine.assert_greedy(done["late"], 4)


@case(f"{WRONG_SAMPLE}|IndexError", async_scheduling=False)
def extra_tokens_after_preemption(engine, folder):
    done = engine.play(
        add("a", prompt_of(140), None, max_tokens=12, logprobs=0), steps(5), preempt()
    )
    assert done.preempted == ["a"] and {"a": (128, 17)} in done.schedule
    engine.assert_greedy(done["a"], 12)


@case(WRONG_SAMPLE, async_scheduling=True)
def decode_reads_a_stale_token(engine, folder):
    # With one token a step, "b" decodes again only after "a" has ended. First it just misses
    # steps. Then it resumes from its one cached block with one token left, which takes one step
    # more where vLLM drops a token in flight.
    for seed, events in enumerate(([steps(2)], [steps(1), preempt()], [steps(2), preempt()])):
        prompts = {name: prompt_of(128, f"{name}{seed}") for name in "ab"}
        pair = [add(name, prompts[name], None, **SAMPLED) for name in "ab"]
        done = engine.play(limit_steps(256), *pair, *events, limit_steps(1))
        assert {"b": (129, 1)} in done.schedule
        for name in "ab":
            engine.assert_greedy(done[name], 4)


def tokens(engine, *events, name="a"):
    return list(engine.play(reset(), *events)[name].outputs[0].token_ids)


def assert_as_alone(engine, request, *before, after=()):
    assert tokens(engine, *before, request, *after) == tokens(engine, request), "not as alone"


SEEDED = {"max_tokens": 8, "temperature": 1.0, "seed": 1}


@case("sampling_metadata", speculative_config=NGRAM)
def token_in_mid_prompt(engine, folder):
    engine.assert_greedy(engine.score((prompt_of(600), 1), max_tokens=4)["r0"], 4)
    seeded = add("a", prompt_of(200), None, **SEEDED | {"max_tokens": 1, "n": 6})
    draws = [
        [sample.token_ids for sample in engine.play(reset(), limit_chunks(n), seeded)["a"].outputs]
        for n in (0, 30)
    ]
    assert draws[0] == draws[1], "a token that was thrown away used up a seeded draw"


@case("broadcast shape", speculative_config=NGRAM, max_num_batched_tokens=1024)
def drafts_stop_on_sampling_options(engine, folder):
    drafting = add("b", list(range(1000)), None, max_tokens=12)  # any token has a draft
    for prompt, options in (
        (SHORT, {"temperature": 1.0}),
        (SHORT[:1], {}),
        (SHORT, {"logprobs": 1}),
    ):
        request = add("a", prompt, 1, max_tokens=1, **options)
        done = engine.play(reset(), drafting, steps(1), request)
        assert done.schedule[1]["b"][1] == 1, "drafts go on"
        assert done.schedule[2]["b"][1] > 1, "drafts do not resume"
        engine.assert_right(done["a"], 1)
        engine.assert_greedy(done["b"], 12)


@case("UnboundLocalError", speculative_config=NGRAM)
def grammar_stops_speculation(engine, folder):
    from vllm.sampling_params import StructuredOutputsParams

    try:
        engine.play(add("a", SHORT, 1, structured_outputs=StructuredOutputsParams(regex="[ab]")))
    except ValueError as refusal:
        assert "cannot apply structured_outputs" in str(refusal)
    engine.score((SHORT, 1))


def swap(engine, first, second):
    """The first decodes in slot 1. The second then takes slot 0, which the runner swaps with it."""
    start = [add("ends", SHORT, None, max_tokens=2), add("a", prompt_of(30), None, **first)]
    return engine.play(reset(), *start, steps(2), add("b", prompt_of(20), 1, **second))


@case("restricted", async_scheduling=False)
def options_on_the_wrong_row__allowed_ids(engine, folder):
    for a, b in (({}, {"allowed_token_ids": [5, 6]}), ({"allowed_token_ids": [5, 6]}, {})):
        done = swap(engine, {"max_tokens": 8} | a, {"max_tokens": 4} | b)
        for name, options in (("a", a), ("b", b)):
            last = done[name].outputs[0].token_ids[-1]
            assert (last in (5, 6)) == bool(options), "the wrong one is restricted"


@case("inherited", async_scheduling=False)
def options_on_the_wrong_row__vacated_slot(engine, folder):
    # When the first ends, the second moves from slot 1 to slot 0. The third then takes slot 1.
    second = add("b", prompt_of(30), None, max_tokens=9, allowed_token_ids=[5, 6])
    third = add("a", prompt_of(20), 1, max_tokens=4)
    got = tokens(engine, add("ends", SHORT, None, max_tokens=2), second, steps(4), third)
    assert got == tokens(engine, third), "it inherited the allowed ids"


@case("not as alone", async_scheduling=False, max_num_batched_tokens=64)
def options_on_the_wrong_row__stale_rows(engine, folder):
    # The long prompt samples nothing in the step of the swap, so its row is not uploaded.
    start = [add("ends", SHORT, None, max_tokens=2), add("b", prompt_of(9), None, max_tokens=20)]
    assert_as_alone(engine, add("a", prompt_of(100), 1, **SEEDED), *start, steps(2))


@case("not as alone", async_scheduling=False)
def options_on_the_wrong_row__grammar(engine, folder):
    from vllm.sampling_params import StructuredOutputsParams

    grammar = StructuredOutputsParams(regex="[a-z]{40}")
    request = add("a", SHORT, None, structured_outputs=grammar, **SEEDED)
    neighbour = add("b", prompt_of(9), 1, allowed_token_ids=[5])
    done = engine.play(request, until_decoding("a"), neighbour)
    assert done["b"].outputs[0].token_ids == [5, 5], "not as alone"
    assert done["a"].outputs[0].token_ids == tokens(engine, request), "not as alone"


@case("not as alone", async_scheduling=False)
def options_on_the_wrong_row__padding(engine, folder):
    others = [add(name, prompt_of(9, name), 1, max_tokens=8) for name in "bc"]
    assert_as_alone(engine, add("a", SHORT, None, **SEEDED), after=others)


@case("IndexError", async_scheduling=False)
def options_on_the_wrong_row__bad_words(engine, folder):
    options = {"allowed_token_ids": [65, 66], "bad_words": ["a"], "max_tokens": 4}  # "a" and "b"
    done = engine.play(add("a", SHORT, 1), add("b", prompt_of(30), 1, **options))
    assert done["b"].outputs[0].text == "bbbb"
    engine.assert_greedy(done["a"], 2)


@case("IndexError", speculative_config=NGRAM, max_num_batched_tokens=1024)
def options_on_the_wrong_row__bad_words_beside_drafts(engine, folder):
    # With drafts the options are padded to more rows than are sampled. Stock serves this alone.
    drafting = add("a", list(range(1000)), None, max_tokens=6, bad_words=["a"])
    done = engine.play(drafting)
    assert done.schedule[1]["a"][1] > 1, "no drafts"
    engine.assert_greedy(done["a"], 6)
    engine.play(add("b", SHORT, 1), add("c", prompt_of(30), 1, bad_words=["a"]))


def assert_top_logprobs(engine, k, count):
    output = engine.play(add("a", SHORT, 1, max_tokens=2, logprobs=k))["a"]
    rows = engine.checkpoint.reference([*SHORT, *output.outputs[0].token_ids])[-2:]
    for row, entries in zip(rows, output.outputs[0].logprobs, strict=True):
        assert all(abs(e.logprob - row[i]) < BF16 for i, e in entries.items()), "a corrupt id"
        assert {entry.rank for entry in entries.values()} >= set(range(1, count + 1))
    engine.assert_greedy(output, 2)


@case("a corrupt id", LAZY, enforce_eager=False)
def corrupt_ids_in_sampled_logprobs(engine, folder):
    for k in (0, 1, 5):
        assert_top_logprobs(engine, k, k)


@case("IndexError", max_logprobs=-1)
def all_logprobs_stop_the_engine(engine, folder):
    assert_top_logprobs(engine, -1, 1000)


@case("out of range", max_logprobs=5000)
def all_logprobs_stop_the_engine__above_the_vocabulary(engine, folder):
    assert_top_logprobs(engine, 1001, 1000)


@case("tensor_data is empty", tensor_parallel_size=2, async_scheduling=False)
def empty_all_gather(engine, folder):
    engine.assert_greedy(engine.score((prompt_of(600), 1), max_tokens=4)["r0"], 4)


@pytest.mark.parametrize("is_on", [True, False], ids=["on", "off"])
@pytest.mark.parametrize("name", CASES)
def test_case(name, is_on, llama, tmp_path):
    scenario, symptom, env, model, options = CASES[name]
    checkpoint = model(tmp_path / "model") if model else llama
    if not is_on and re.match(ENDED_BY_0_28, name) and VLLM >= (0, 28):
        pytest.skip("upstream has ended this fault")
    if re.search(BEGUN_BY_0_28, name) and VLLM < (0, 28):
        pytest.skip("this vLLM does not make such a cut")
    off = "" if is_on else name.partition("__")[0]
    env = (env or {}) | {settings.WORKAROUNDS_OFF: off, settings.ACCEPT_FAULTS: off}
    with Engine(checkpoint, env, **options) as engine:
        if is_on:
            engine.run(probes.start_recording)
            scenario(engine, tmp_path)
            assert engine.run(probes.read_record)[1] == [], "a device rule is broken"
            return
        assert accepted(engine) == [off] * bool(re.match(REFUSING, off))
        with pytest.raises(Exception) as failure:
            scenario(engine, tmp_path)
        seen = f"{failure.value!r}\n{failure.value.__cause__}"
    print(seen)
    assert re.search(symptom, seen)


def test_a_workaround_that_is_off_refuses_the_scored_prompts_that_need_it(tmp_path):
    fault = "window_too_wide_across_chunks"
    env = {settings.WORKAROUNDS_OFF: fault}
    with Engine(checkpoints.sliding_window(tmp_path), env) as engine:
        assert_refused(engine.play(add("a", prompt_of(129), 1))["a"], fault)
        engine.score((prompt_of(128), 1), (prompt_of(600), None), max_tokens=1)


def test_every_workaround_in_a_worker_or_the_scheduler_has_a_case():
    """Those in the API server are switched off in the tests of the server and of the options."""
    elsewhere = {*MODEL_FAULTS, "grammar_stops_speculation"}
    wanted = {
        name
        for name, it in WORKAROUNDS.items()
        if name not in elsewhere and not it.patches[0].hook.__module__.endswith(".http")
    }
    assert wanted <= {name.partition("__")[0] for name in CASES}


@pytest.mark.parametrize("ranks", [1, 2])
def test_the_workarounds_keep_the_device_rules(ranks, tmp_path):
    """With one rank: async scheduling and its upload. With two: sync, and the empty all-gather."""
    model, env = checkpoints.sliding_window(tmp_path), LAZY | MERGED
    options = {"tensor_parallel_size": ranks, "async_scheduling": ranks == 1}
    events = [
        add("ends", SHORT, None, max_tokens=2),
        add("a", SHORT, None, max_tokens=12, logprobs=1),
    ]
    events += [steps(3), add("b", prompt_of(600), None, logprobs=5, allowed_token_ids=[5])]
    events += [add("c", SHORT, None, max_tokens=9), limit_chunks(100), steps(2)]
    events += [limit_steps(1), steps(1), limit_steps(256)]  # "c" misses a step
    with Engine(model, env, enforce_eager=False, **options) as engine:
        engine.play(*events)
        engine.play(reset())
        ops, breaches = engine.run(probes.play_recorded_in_the_workers, events)
    assert breaches == []
    names = {op.partition("(")[0] for op in ops}
    assert names >= {
        "masked_fill_",
        "topk",
        "max",
        "upload into a buffer" if ranks == 1 else "new_zeros",
    }


def test_the_window_workarounds_compile(tmp_path):
    with Engine(checkpoints.sliding_window(tmp_path), enforce_eager=False) as engine:
        engine.score((prompt_of(400), 1), max_tokens=1)
