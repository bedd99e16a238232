"""Each fault in a model's forward: its mend in every mode, its refusal, and its symptom.

The sweep shows that each family is right, or refused, with no setting changed.
"""

import asyncio
import functools
import json
import os
import random
from concurrent.futures import ProcessPoolExecutor
from dataclasses import replace

import pytest
import requests
import torch
import transformers
from PIL import Image

from tests.runner import probes
from tests.runner.environment import ARRAYS, LAZY, ON_A_CARD, SLICING, VLLM, environment
from tests.runner.events import add, limit_steps
from tests.runner.families import FAMILIES, TOWER, accepted, assert_refused, mended, refusing
from tests.runner.harness import DEFAULTS, Engine
from tests.runner.processes import FORK, launching, settle
from tests.runner.served import metric
from tests.runner.server import Server
from tests.support.checks import BF16, assert_positions
from tests.support.models import prompt_of
from vllm_gaudi_logprobs import ScoringError, settings
from vllm_gaudi_logprobs.cli import main
from vllm_gaudi_logprobs.plugin.faults import attention_check
from vllm_gaudi_logprobs.plugin.install import FAULTS
from vllm_gaudi_logprobs.plugin.patching.hooks import wrap

OFF, ACCEPT = settings.WORKAROUNDS_OFF, settings.ACCEPT_FAULTS
PROMPT = prompt_of(700, vocab_size=900)
modelled = pytest.mark.skipif(ON_A_CARD, reason="it changes the stand-in")


def _on_a_small_scale():
    """So that PROMPT has several tiles, and more keys than the fast softmax takes."""
    attention_check.TILE = 256
    attention_check.FAST_KEYS = 512
    if not ON_A_CARD:
        from habana_frameworks.torch.kernels import FusedSDPA

        FusedSDPA.many_keys = 601


# A family with the fault, and what becomes of PROMPT if the fault is neither mended nor refused.
SYMPTOMS = {
    "attention_sinks_ignored": ("gpt-oss", "not close"),
    "attention_soft_cap_ignored": ("Gemma 2, unfused", "not close"),
    "expert_routing": ("Laguna", "not close"),
    "expert_weight_on_output": ("Llama 4", "not close"),
    "experts_renormalised": ("OLMoE", "not close"),
    "fast_softmax_on_long_prompts": ("Qwen3", "not close"),
    "fp8_bias_taken_for_a_scale": ("Qwen2.5, FP8 by block", "size of tensor"),
    "glm_experts_stop_on_batches": ("GLM-4.5V", "too many values to unpack"),
    "long_chunk_stops_gpt_oss": ("gpt-oss", "shape|size"),
    "longrope_stops_the_engine": ("Phi-4-mini", "Index is supposed to be a vector"),
    "router_bias_not_loaded": ("Laguna", "not close"),
    "window_size_ignored": ("Mistral v0.1", "not close"),
}
MENDED = list(dict.fromkeys(family for family, _ in SYMPTOMS.values()))


def serve(name, path, env=None, **options):
    family, options = FAMILIES[name], {"before": _on_a_small_scale} | options
    return family.serve(family.build(path), env, max_num_batched_tokens=512, **options)


def assert_right(engine, name, prompt=PROMPT):
    output = engine.play(add("a", prompt, 1, max_tokens=1))["a"]
    reference, tolerance = engine.checkpoint.reference(prompt), FAMILIES[name].tolerance
    assert_positions(output.prompt_logprobs, prompt, reference, 1, tolerance)


@pytest.mark.parametrize("fault", SYMPTOMS)
def test_without_its_mend_a_fault_refuses_what_would_go_wrong(fault, tmp_path):
    """A case that no longer shows its symptom means that upstream has mended the fault."""
    if not FAULTS[fault].is_needed():
        pytest.skip("this release does not have the fault")
    name, symptom = SYMPTOMS[fault]
    with serve(name, tmp_path, {OFF: fault}) as engine:
        assert fault in refusing(engine) and fault not in mended(engine)
        refused = engine.play(add("a", PROMPT, 1))["a"]
        assert_refused(refused, fault)
        assert f"Take it out of {OFF}." in refused.outputs[0].stop_reason
        engine.run(probes.accept, fault)
        with pytest.raises(Exception, match=symptom):
            assert_right(engine, name)


def assert_scores_and_tokens(engine, name):
    """A first chunk, a chunk with context, and a batch of decodes."""
    assert_right(engine, name)
    done = engine.play(*(add(f"{n}", PROMPT[n : n + 300], None, logprobs=0) for n in (1, 2)))
    for output in done.values() if FAMILIES[name].decodes_rightly else ():
        engine.assert_greedy(output, 2)


@pytest.mark.parametrize("name", MENDED)
def test_a_mend_compiles(name, tmp_path):
    if name not in ("gpt-oss", "Llama 4") and os.environ.get("FAMILIES") != "all":
        pytest.skip("FAMILIES=all compiles every mend")
    with serve(name, tmp_path) as engine:
        engine.run(probes.compile_the_layers)
        assert_right(engine, name, PROMPT if name in ("gpt-oss", "Qwen3") else PROMPT[:500])
        assert engine.run(probes.count_graphs)


@pytest.mark.parametrize("name", MENDED)
def test_a_mend_keeps_the_device_rules_in_lazy_mode(name, tmp_path):
    with serve(name, tmp_path, LAZY, enforce_eager=False) as engine:
        assert_scores_and_tokens(engine, name)
        _, _, transfers, breaches = engine.run(probes.play_recorded, [add("a", PROMPT[::-1], None)])
    assert breaches == [] and "download" not in transfers


@pytest.mark.parametrize(("name", "splits_experts"), [("Laguna", True), ("Llama 4", False)])
def test_the_mends_of_experts_on_two_ranks(name, splits_experts, tmp_path):
    ranks = {"tensor_parallel_size": 2, "enable_expert_parallel": splits_experts}
    with serve(name, tmp_path, **ranks) as engine:
        assert_scores_and_tokens(engine, name)


def _as_if_upstream_had_mended_llama_4():
    from vllm_gaudi.extension.ops import VllmMixtureOfExpertsOp

    def weigh_inputs(call, op, x, ids, weights):
        return call(x=x * weights, weights=torch.ones_like(weights))

    wrap(VllmMixtureOfExpertsOp, "forward", weigh_inputs)


def test_llama_4_is_not_weighed_twice_by_a_release_that_has_mended_it(tmp_path):
    with serve("Llama 4", tmp_path, before=_as_if_upstream_had_mended_llama_4) as engine:
        engine.score((PROMPT, 1), max_tokens=1)


def _with_a_kernel_that_keeps_sinks():
    from habana_frameworks.torch.kernels import FusedSDPA

    FusedSDPA.faults -= {"ignores sinks"}


@modelled
def test_the_probe_leaves_a_kernel_that_keeps_sinks_alone(tmp_path):
    with serve("gpt-oss", tmp_path, before=_with_a_kernel_that_keeps_sinks) as engine:
        assert mended(engine) == ["long_chunk_stops_gpt_oss"] and not refusing(engine)
        engine.score((PROMPT, 1), max_tokens=1)


def test_slicing_without_its_mend_refuses_what_would_go_wrong(tmp_path):
    fault, prompt = "slicing_drops_the_window", prompt_of(1900)
    options = {"before": None, "max_model_len": 2000}
    with serve("Mistral v0.1", tmp_path, SLICING | {OFF: fault}, **options) as engine:
        assert refusing(engine) == [fault]
        assert_refused(engine.play(add("a", prompt, 1))["a"], fault)
        engine.run(probes.accept, fault)
        with pytest.raises(AssertionError, match="not close"):
            engine.score((prompt, 1), max_tokens=1)


def _with_the_cards_cosine():
    """While vLLM builds the model, which it does on the card, large angles go wrong."""
    from unittest import mock

    from vllm_gaudi.v1.worker import hpu_model_runner

    def build(call):
        with mock.patch.object(torch.Tensor, "cos", lambda x: torch.cos(x) * (x < 135_000)):
            return call()

    wrap(hpu_model_runner, "get_model", build)


def _error_in_the_rope_table(llm):
    rope = probes.runner_of(llm).get_model().model.layers[0].self_attn.rotary_emb
    fastest = torch.arange(len(rope.cos_sin_cache), dtype=torch.float64).cos()
    return (rope.cos_sin_cache[:, 0].cpu() - fastest).abs().max().item()


@modelled
@pytest.mark.skipif(VLLM >= (0, 30), reason="this release builds the table on the host")
@pytest.mark.parametrize("mode", ["eager", "lazy", "compiled", "off"])
def test_far_positions(mode, tmp_path):
    family = replace(FAMILIES["Qwen3"], settings={"max_position_embeddings": 140_000})
    options = {"max_model_len": 140_000, "num_gpu_blocks_override": 1100}
    options["enforce_eager"], is_on = mode != "lazy", mode != "off"
    env = {"lazy": LAZY, "off": {OFF: "far_positions"}}.get(mode)
    with family.serve(family.build(tmp_path), env, before=_with_the_cards_cosine, **options) as it:
        error = it.run(_error_in_the_rope_table)
        if mode == "compiled":
            it.run(probes.compile_the_layers)
        assert error < 0.005 if is_on else error > 0.9
        it.score((PROMPT, 1), max_tokens=1)
        if not is_on:
            assert_refused(it.play(add("far", [5] * 131_073, 1))["far"], "far_positions")


def _generate(llm, *prompts):
    from vllm import SamplingParams

    inputs = [{"prompt_token_ids": prompt} for prompt in prompts]
    try:
        return None, llm.generate(inputs, SamplingParams(prompt_logprobs=1, max_tokens=1))
    except ScoringError as error:
        return str(error), error.outputs


def test_longrope_refuses_up_to_the_original_length_and_llm_raises(tmp_path):
    family = FAMILIES["Phi-4-mini"]
    model = family.build(tmp_path)
    with family.serve(model) as engine:
        message, (long, short) = engine.run(_generate, PROMPT[:257], PROMPT[:256])
        engine.assert_right(long, 1)
        assert_refused(short, "longrope")
        assert all(x in message for x in ("known_fault", "--max-model-len", f"{ACCEPT}=longrope"))
        engine.assert_right(engine.play(add("unscored", PROMPT[:9], None))["unscored"], None)
        engine.run(probes.accept, "longrope")
        with pytest.raises(AssertionError, match="not close"):
            engine.score((PROMPT[:256], 1), max_tokens=1)
    with family.serve(model, max_model_len=256) as engine:  # the remedy
        assert not refusing(engine)
        engine.score((PROMPT[:200], 1), max_tokens=1)


def _stream_a_short_prompt(variables, log, path):
    settle(variables, log, is_eager=True)
    from vllm import AsyncEngineArgs, SamplingParams
    from vllm.v1.engine.async_llm import AsyncLLM

    async def stream():
        engine = AsyncLLM.from_engine_args(AsyncEngineArgs(path, **DEFAULTS))
        inputs, params = {"prompt_token_ids": PROMPT[:9]}, SamplingParams(prompt_logprobs=1)
        try:
            return [output async for output in engine.generate(inputs, params, "a")]
        except ScoringError as error:
            return str(error)
        finally:
            engine.shutdown()

    return asyncio.run(stream())


def test_async_llm_raises_a_refusal(tmp_path):
    model, variables = FAMILIES["Phi-4-mini"].build(tmp_path), environment(**FORK)
    with launching(variables) as context, ProcessPoolExecutor(1, context) as pool:
        sent = pool.submit(_stream_a_short_prompt, variables, tmp_path / "log", model.path)
        assert "(known_fault)" in sent.result(timeout=600)


def test_a_refusal_over_http(tmp_path):
    model, short, long = FAMILIES["Phi-4-mini"].build(tmp_path), PROMPT[:99], PROMPT[:300]
    with Server(model.path, "--enforce-eager", env=ARRAYS) as server:
        chat = {"model": model.path, "messages": [{"role": "user", "content": "Hello"}]}
        responses = [
            server.post(prompt=short, prompt_logprobs=1),
            server.post(prompt=short, echo=True, logprobs=1, max_tokens=0),
            server.post(prompt=short, prompt_logprobs=1, n=2, temperature=1),
            requests.post(f"{server.url}/v1/chat/completions", json=chat | {"prompt_logprobs": 1}),
        ]
        if VLLM >= (0, 25):
            body = {"model": model.path, "prompt": short}
            responses.append(requests.post(f"{server.url}/v1/prompt_logprobs", json=body))
        for response in responses:
            assert response.status_code == 400, response.text
            assert all(x in response.text for x in ("known_fault", "longrope:", "--max-model-len"))
        assert server.post(prompt=short).ok
        (choice,) = server.post(prompt=long, prompt_logprobs=1).json()["choices"]
        assert_positions(choice["prompt_logprobs"], long, model.reference(long), 1)
        refusals = metric(server, "gaudi_logprobs_refusals_total", "cause")
        assert refusals == {"known_fault": len(responses)}
        assert not metric(server, "gaudi_logprobs_failures_total", "cause")
        assert not metric(server, "gaudi_logprobs_known_fault", "fault") and not accepted(server)


@pytest.mark.parametrize("is_mended", [False, True], ids=["accepted", "mended"])
def test_only_an_accepted_fault_gets_a_notice_and_a_gauge(is_mended, tmp_path, capsys):
    env = {ACCEPT: "all", OFF: "" if is_mended else "experts_renormalised"}
    with Server(FAMILIES["OLMoE"].build(tmp_path).path, "--enforce-eager", env=env) as server:
        lines = [line for line in server.log.splitlines() if "known fault" in line]
        gauge = metric(server, "gaudi_logprobs_known_fault", "engine", "fault")
        capsys.readouterr()
        code = main(["verify", "--url", server.url, "--tolerance", str(BF16), "--json"])
        faults = json.loads(capsys.readouterr().out)["known_faults"]
    if is_mended:
        assert (code, lines, gauge, faults) == (0, [], {}, [])
        return
    (line,), (fault,) = lines, faults
    assert code == 1 and gauge == {"0 experts_renormalised": 1}
    assert "WARNING" in line and "Reproduced on a CPU" in line and "/pull/1922" in line
    assert f"vllm-gaudi-logprobs: known fault {fault['fault']}: {fault['effect']}." in line


def _with_a_renamed_setting():
    FAULTS["expert_routing"].in_model = lambda model: model.setting("renamed")


def test_a_search_that_raises_does_not_stop_the_engine(llama):
    with Engine(llama, before=_with_a_renamed_setting) as engine:
        assert "the search for known faults raised an exception" in engine.log
        engine.score((prompt_of(40), 1))


def _with_a_drifted_mend():
    FAULTS["experts_renormalised"].seams = {"vllm.envs": "RENAMED"}


def test_a_mend_that_has_drifted_refuses(tmp_path):
    with serve("OLMoE", tmp_path, before=_with_a_drifted_mend) as engine:
        assert "vllm.envs.RENAMED is gone" in engine.log
        done = engine.play(limit_steps(256), add("a", PROMPT, 1), add("unscored", PROMPT, None))
        assert_refused(done["a"], "experts_renormalised")
        engine.assert_right(done["unscored"], None)


def gemma_processor(tokenizer):
    tokenizer.add_tokens(["\n" * count for count in range(1, 5)])  # vLLM looks these up
    marks = {"boi_token": "<boi>", "eoi_token": "<eoi>", "image_token": "<image>"}
    tokenizer = transformers.PreTrainedTokenizerFast(
        tokenizer_object=tokenizer.backend_tokenizer, eos_token="<end>", extra_special_tokens=marks
    )
    images = transformers.Gemma3ImageProcessor(size={"height": 40, "width": 40})
    return transformers.Gemma3Processor(images, tokenizer, image_seq_length=100)


GEMMA_WITH_IMAGES = replace(
    FAMILIES["Gemma 3"],
    settings=FAMILIES["Gemma 3"].settings | {"vocab_size": 1024},
    processor=gemma_processor,
    tower={
        "vision_config": TOWER["vision_config"] | {"image_size": 40, "patch_size": 4},
        "mm_tokens_per_image": 100,
        "boi_token_index": 1000,
        "eoi_token_index": 1001,
        "image_token_index": 1002,
    },
)


IMAGE = Image.frombytes("RGB", (224, 168), random.Random(0).randbytes(3 * 224 * 168))
CAPTION = "Here is a picture. {} It shows noise, and nothing but noise."


def _add(mark, k, llm, done):
    from vllm import SamplingParams

    inputs = {"prompt": CAPTION.format(mark), "multi_modal_data": {"image": IMAGE}}
    llm.llm_engine.add_request("image", inputs, SamplingParams(prompt_logprobs=k, max_tokens=1))


def send_an_image(engine, mark, k=20):
    return engine.play(functools.partial(_add, mark, k))["image"]


def error_after_an_image(engine, mark, **changes):
    """Each change is a function of one of transformers' inputs."""
    output, model = send_an_image(engine, mark), engine.checkpoint
    processor = transformers.AutoProcessor.from_pretrained(model.path)
    inputs = dict(processor(IMAGE, CAPTION.format(mark), return_tensors="pt"))
    assert inputs["input_ids"][0].tolist() == output.prompt_token_ids
    inputs |= {name: change(inputs[name]) for name, change in changes.items()}
    reference = model.model(**inputs).logits[0, -31:-1].log_softmax(-1)
    pairs = zip(reference, output.prompt_logprobs[-30:], strict=True)
    return max(abs(row[i].item() - at[i].logprob) for row, at in pairs for i in at)


def test_gemma_refuses_an_image_and_serves_text(tmp_path):
    fault = "images_masked_causally"
    with GEMMA_WITH_IMAGES.serve(GEMMA_WITH_IMAGES.build(tmp_path)) as engine:
        assert_refused(send_an_image(engine, "<boi>"), fault)
        # The front end sends a picture only once, so the engine must have kept the refused one.
        engine.assert_right(send_an_image(engine, "<boi>", None), None)
        engine.score((PROMPT, 1), max_tokens=1)
        engine.run(probes.accept, fault)
        least = BF16 if VLLM < (0, 25) else 2 * BF16  # on v0.24.0 this model is 0.36 off
        assert error_after_an_image(engine, "<boi>") > least, "upstream has mended the fault"
        assert error_after_an_image(engine, "<boi>", token_type_ids=torch.zeros_like) < BF16


QWEN, QWEN_MARK = FAMILIES["Qwen2.5-VL"], "<|vision_start|><|image_pad|><|vision_end|>"


@pytest.mark.parametrize("mode", ["eager", "compiled", "lazy"][: 3 if VLLM >= (0, 28) else 1])
def test_qwen_is_right_after_an_image(mode, tmp_path):
    env, is_eager = LAZY if mode == "lazy" else {}, mode == "eager"
    with QWEN.serve(QWEN.build(tmp_path), env, enforce_eager=is_eager) as engine:
        assert error_after_an_image(engine, QWEN_MARK) < BF16
        flipped = error_after_an_image(engine, QWEN_MARK, pixel_values=torch.flipud)
        assert flipped > 2 * BF16, "the image is idle"


@pytest.mark.skipif(VLLM < (0, 28), reason="this vLLM normalises pixels on the host")
def test_qwens_pixels_without_their_mend(tmp_path):
    fault = "pixels_not_normalised"
    with QWEN.serve(QWEN.build(tmp_path), {OFF: fault}) as engine:
        assert_refused(send_an_image(engine, QWEN_MARK), fault)
        engine.score((PROMPT, 1), max_tokens=1)
        engine.run(probes.accept, fault)
        assert error_after_an_image(engine, QWEN_MARK) > 2 * BF16, "upstream has mended the fault"
