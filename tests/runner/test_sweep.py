"""The faults that the sweep has found: each one's mend or refusal, and its symptom without that.

`python -m tests.runner.sweep` runs the whole sweep.
"""

import functools
from concurrent.futures import ThreadPoolExecutor, wait
from dataclasses import replace

import pytest
import requests
import transformers
from PIL import Image

from tests.runner import probes, sweep
from tests.runner.architectures import BACK_END, Case, case_of
from tests.runner.checkpoints import picture
from tests.runner.environment import LAZY, UNFUSED, VLLM
from tests.runner.events import add
from tests.runner.families import FAMILIES, assert_refused, mended, qwen3_processor, refusing
from tests.runner.server import Server
from tests.runner.sweep import REFUSED, RIGHT, STOPS, TEXT, WRONG
from vllm_gaudi_logprobs.plugin.patching.hooks import wrap
from vllm_gaudi_logprobs.settings import ACCEPT_FAULTS, WORKAROUNDS_OFF

# A fault, a case that has it, and what becomes of that case if it is neither mended nor refused.
MENDS = [
    ("attention_chunks_ignored", "llama4_text", WRONG),
    ("attention_temperature_ignored", "llama4", WRONG),
    ("back_end_stops_on_batches", "smollm3", STOPS),
    ("head_bias_dropped", "phimoe", WRONG),
    ("large_blocks_lose_the_context", "qwen3_next with large blocks", WRONG),
    *(
        ("model_stops_on_batches", name, STOPS)
        for name in ("afmoe", "gemma4_text", "hy_v3", "mellum", "minicpm3")
    ),
    ("query_scale_ignored", "ministral3", WRONG),
    ("query_scale_nan_in_padding", "ministral3 with Mistral's config", "NaN"),
    ("query_scale_nan_in_padding", "deepseek_v3 with Mistral Large 3's scale", "NaN"),
    ("yarn_scale_ignored", "ministral3", WRONG),
]
REFUSALS = [
    ("alibi_ignored", "bloom, unfused"),
    ("back_end_experts", "minimax_m3_vl_text"),
    ("back_end_head", "granite, back end"),
    ("back_end_rope", "phi3 with LongRoPE, back end"),
    ("back_end_state", "minimax"),
    ("dynamic_rope", "llama with dynamic RoPE"),
    ("sparse_attention_runs_dense", "deepseek_v32"),
    ("windows_not_as_configured", "dots1 with an idle window"),
    ("windows_not_as_configured", "mellum without use_sliding_window"),
]


@pytest.fixture
def run(tmp_path):
    def run(name, env=None, before=None, **options):
        case = case_of(name)
        return sweep.run(replace(case, options=case.options | options), tmp_path, env, before)

    return run


def assert_refused_for(fault, outcome):
    assert (outcome.result, outcome.cause) == (REFUSED, f"`{fault}`"), outcome.detail


@pytest.mark.parametrize(("fault", "name", "symptom"), MENDS)
def test_a_mend(fault, name, symptom, run):
    """A case that no longer shows its symptom means that upstream has mended the fault."""
    assert run(name).result == RIGHT
    bare = run(name, {WORKAROUNDS_OFF: fault, ACCEPT_FAULTS: fault})
    assert bare.result == symptom or symptom in bare.cause, bare.detail
    if symptom != STOPS:  # there, the unscored requests stop the engine
        assert_refused_for(fault, run(name, {WORKAROUNDS_OFF: fault}))


@pytest.mark.parametrize(("fault", "name"), REFUSALS)
def test_a_refusal(fault, name, run):
    if name.startswith(("dots1", "minimax")) and VLLM >= (0, 28):
        pytest.skip("here the back end's experts stop the engine, on stock too")
    assert_refused_for(fault, run(name))
    assert run(name, {ACCEPT_FAULTS: fault}).result == WRONG, "upstream has mended the fault"


def test_a_cap_on_the_logits_is_refused_only_where_the_back_end_drops_it(run):
    name = "gemma3_text with a soft cap, back end"
    is_dropped = run(name, {ACCEPT_FAULTS: "back_end_head"}).result == WRONG
    assert is_dropped == (VLLM < (0, 28))
    assert run(name).result == (REFUSED if is_dropped else RIGHT)


@pytest.mark.parametrize("name", ["llama4_text", "ministral3", "gemma4_text", "smollm3", "phimoe"])
def test_a_mend_in_lazy_mode(name, run):
    outcome = run(name, LAZY, enforce_eager=False)
    assert outcome.result == RIGHT, outcome.detail


@pytest.mark.parametrize("name", sorted({*{fault: name for fault, name, _ in MENDS}.values()}))
def test_a_mend_keeps_the_device_rules(name, tmp_path):
    case = case_of(name)
    with case.serve(case.build(tmp_path), LAZY) as engine:
        events = [add("a", sweep.PROMPTS["several chunks"], None)]
        _, _, transfers, breaches = engine.run(probes.play_recorded, events)
    assert breaches == [] and "download" not in transfers


def test_the_heads_bias_reaches_each_shard(tmp_path):
    case = case_of("phimoe")
    with case.serve(case.build(tmp_path), tensor_parallel_size=2) as engine:
        assert "fused scorer on 2 vocabulary shard(s)" in engine.log
        engine.score((TEXT[:99], 5), max_tokens=1)


def test_sparse_attention_is_refused_from_the_first_row_that_is_wrong(tmp_path):
    case = case_of("glm_moe_dsa")
    with case.serve(case.build(tmp_path)) as engine:
        engine.score((TEXT[:129], 5), max_tokens=1)
        assert_refused(engine.play(add("a", TEXT[:130], 5))["a"], "sparse_attention_runs_dense")


def _generate_on(rank, url):
    body = {"prompt": TEXT[: 9 + 800 * rank], "max_tokens": 20, "ignore_eos": True}
    headers = {"X-data-parallel-rank": str(rank)}
    requests.post(f"{url}/v1/completions", json=body, headers=headers, timeout=300)


def test_a_hybrid_model_under_data_parallelism(tmp_path):
    """Each rank gets prompts of another length, so one of them runs dummy prefills."""
    fault, model = "data_parallel_stops_a_hybrid_model", case_of("qwen3_next").build(tmp_path)
    flags = ("--enforce-eager", "--data-parallel-size", "2", "--api-server-count", "1")
    with ThreadPoolExecutor(2) as pool, Server(model.path, *flags) as server:
        refused = server.post(prompt=TEXT, prompt_logprobs=1)
        assert refused.status_code == 400 and fault in refused.text
        sent = [pool.submit(_generate_on, rank, server.url) for rank in (0, 1)]
        stop = "KeyError: '-1'"
        while stop not in server.log and wait(sent, timeout=0.2).not_done:
            pass  # once one rank has stopped, the other would hang for a minute
        assert stop in server.log, "upstream has mended the fault"


IMAGES = [picture(seed).resize((96, 64), Image.Resampling.NEAREST) for seed in range(2)]


def _caption(count):
    return "See <|vision_start|><|image_pad|><|vision_end|>. " * count + "It is nothing but noise."


def _add_images(count, llm, done):
    from vllm import SamplingParams

    inputs = {"prompt": _caption(count), "multi_modal_data": {"image": IMAGES[:count]}}
    llm.llm_engine.add_request("a", inputs, SamplingParams(prompt_logprobs=5, max_tokens=1))


def send_images(engine, count):
    return engine.play(functools.partial(_add_images, count))["a"]


def assert_right_with_images(engine, count):
    model = engine.checkpoint
    processor = transformers.AutoProcessor.from_pretrained(model.path)
    inputs = processor(IMAGES[:count], _caption(count), return_tensors="pt")
    reference = model.model(**inputs).logits[0, :-1].log_softmax(-1)
    engine.assert_right(send_images(engine, count), 5, reference)


def test_images_with_unfused_attention(tmp_path):
    fault, family = "image_stops_unfused_attention", FAMILIES["Qwen3.5"]
    model = replace(family, processor=qwen3_processor).build(tmp_path)
    options = {"limit_mm_per_prompt": {"image": 2, "video": 0}}
    serve = functools.partial(Case("qwen3_5", processor=qwen3_processor).serve, model, **options)
    with serve(UNFUSED) as engine:
        assert_right_with_images(engine, 2)
    with serve(UNFUSED | {WORKAROUNDS_OFF: fault}) as engine:
        assert_refused(send_images(engine, 2), fault)
    bare = serve(UNFUSED | {WORKAROUNDS_OFF: fault, ACCEPT_FAULTS: fault})
    with bare, pytest.raises(Exception, match=r"dim|shape"):
        send_images(bare, 2)


# Doubt refuses: each of these hosts hides from a search what it looks for.


def _with_longrope_renamed():
    from vllm.model_executor.layers.rotary_embedding import Phi3LongRoPEScaledRotaryEmbedding

    Phi3LongRoPEScaledRotaryEmbedding.__name__ = "Renamed"


def test_longrope_that_is_not_found(tmp_path):
    case = case_of("phi3 with LongRoPE")
    with case.serve(case.build(tmp_path), before=_with_longrope_renamed) as engine:
        assert {"longrope", "longrope_stops_the_engine"} <= set(refusing(engine))


def _with_the_bias_kept_from_the_hook():
    from vllm.model_executor.models.laguna import LagunaForCausalLM

    def drop(call, model, weights):
        return call(weights=(it for it in weights if "correction_bias" not in it[0]))

    wrap(LagunaForCausalLM, "load_weights", drop)


def test_a_router_bias_that_the_hook_never_sees(run):
    outcome = run("laguna", before=_with_the_bias_kept_from_the_hook)
    assert_refused_for("router_bias_not_loaded", outcome)


FAR = {"max_model_len": 140_000, "num_gpu_blocks_override": 1100}


def _as_if_vllm_were_later():
    from vllm_gaudi_logprobs.plugin.patching import compat

    is_before = compat.is_before
    compat.is_before = lambda *release: (
        release > (0, 30) or (release < (0, 30) and is_before(*release))
    )


@pytest.mark.parametrize("options", [{}, BACK_END], ids=["a later vLLM", "no table"])
def test_far_positions_are_cleared_by_no_version_and_no_missing_table(options, tmp_path):
    case = Case("qwen3", {"max_position_embeddings": 140_000}, options=FAR | options)
    with case.serve(case.build(tmp_path), before=_as_if_vllm_were_later) as engine:
        assert "far_positions" in (refusing if options else mended)(engine)


def _normalising_in_the_tower(llm):
    """As a release that has mended the fault may, below the place of our hook."""
    model = probes.runner_of(llm).get_model()

    def normalise(call, pixels):
        return call(pixels=model.input_norm(pixels, pixels.dtype))

    wrap(model.visual, "pre_attn", normalise)


@pytest.mark.skipif(VLLM < (0, 28), reason="this vLLM normalises pixels on the host")
def test_pixels_are_not_normalised_twice(tmp_path):
    family = FAMILIES["Qwen2.5-VL"]
    with family.serve(family.build(tmp_path)) as engine:
        engine.run(_normalising_in_the_tower)
        assert_right_with_images(engine, 1)
