"""Quantized formats, each against transformers in fp32 with the same rounded weights."""

import importlib.util
import json

import pytest
import torch

from tests.runner import probes
from tests.runner.environment import ARRAYS, ON_A_CARD, STOCK, UNFUSED, VLLM
from tests.runner.events import add, limit_chunks, scheduler_of
from tests.runner.families import assert_refused
from tests.runner.harness import Engine
from tests.runner.tiny import Tiny
from tests.support.arrays import ask_for, rows_of_output
from tests.support.checks import BF16, assert_rows
from tests.support.formats import quantize
from tests.support.models import prompt_of
from vllm_gaudi_logprobs import settings

# Limits in nats: of any error, and of the mean error of any 32 rows in a run. The reference rounds
# no activations, keys or values. A misplaced row is off by about 2.
WEIGHTS_ONLY, FP8 = (BF16, 0.03), (0.8, 0.15)
FP8_CACHE = {"kv_cache_dtype": "fp8_inc"}
_EXPERTS = {"num_experts_per_tok": 2, "moe_intermediate_size": 64}
MODELS = {
    "qwen2": {"head_dim": 16},  # its attention's projections have biases
    "mistral": {"sliding_window": 128},
    "olmoe": _EXPERTS | {"head_dim": 16, "num_experts": 4, "norm_topk_prob": False},
    "deepseek_v3": {
        **_EXPERTS,
        **{"n_routed_experts": 4, "first_k_dense_replace": 1, "n_group": 1, "topk_group": 1},
        **{"topk_method": "noaux_tc", "scoring_func": "sigmoid"},
        "num_key_value_heads": 4,
        **dict.fromkeys(["kv_lora_rank", "q_lora_rank", "v_head_dim"], 32),
        **dict.fromkeys(["qk_nope_head_dim", "qk_rope_head_dim"], 32),
    },
    "gpt_oss": {"num_local_experts": 4, "num_experts_per_tok": 2, "sliding_window": 128},
}
PROMPTS = [prompt_of(length) for length in (40, 700, 150, 260)]
needs_inc = pytest.mark.skipif(
    not importlib.util.find_spec("neural_compressor"), reason="Intel Neural Compressor is absent"
)


def build(model_type, name, folder):
    if model_type == "gpt_oss" and VLLM < (0, 25):
        pytest.skip("v0.24.0 cannot start with this model")
    model = Tiny(model_type, MODELS[model_type])
    for key, weight in model.model.named_parameters():
        if key.endswith(("q_proj.weight", "q_b_proj.weight")):
            weight /= 2  # sharp attention would magnify the rounding of activations
    return quantize(model.save(folder / "source").path, folder, name)


def score(engine):
    """In chunks that begin inside KV blocks, beside a request that decodes."""
    requests = [add(str(n), it, ask_for(len(it), 5), max_tokens=1) for n, it in enumerate(PROMPTS)]
    done = engine.play(add("decodes", prompt_of(20), None, max_tokens=6), *requests)
    return [done[str(number)] for number in range(len(PROMPTS))]


def errors_of(engine, output):
    """[rows, 6]: of the target and the top 5."""
    assert output.outputs[0].finish_reason == "length", output.outputs[0].stop_reason
    ids, scores = map(torch.as_tensor, rows_of_output(output)[:2])
    reference = engine.checkpoint.reference(list(output.prompt_token_ids))
    return (reference.gather(1, ids.long()) - scores).abs()


def assert_right(engine, limits):
    largest, mean = limits
    for prompt, output in zip(PROMPTS, score(engine), strict=True):
        assert errors_of(engine, output).mean(1).unfold(0, 32, 1).mean(1).max() < mean
        reference, params = engine.checkpoint.reference(prompt), ask_for(len(prompt), 5)
        assert_rows(rows_of_output(output), prompt, reference, params, largest)


def assert_refused_and_wrong(fault, serve):
    """`serve` starts an engine with the environment that it is given."""
    with serve({}) as engine:
        assert all(fault in output.outputs[0].stop_reason for output in score(engine))
    with serve({settings.ACCEPT_FAULTS: fault}) as engine:
        assert max(errors_of(engine, output).max() for output in score(engine)) > 2


AWQ, GPTQ = {"quantization": "awq_hpu"}, {"quantization": "gptq_hpu"}
CHECKPOINTS = {
    "static FP8": ("qwen2", "fp8", FP8, {}),
    "static FP8, compressed-tensors, experts": ("olmoe", "compressed fp8", FP8, {}),
    "static FP8, compressed-tensors, FP8 cache": ("qwen2", "compressed fp8", FP8, FP8_CACHE),
    "FP8 by blocks, with biases": ("qwen2", "fp8 by blocks", FP8, {}),
    "ModelOpt": ("qwen2", "modelopt", FP8, {}),
    "FP8 cache, window": ("mistral", "bf16", (BF16, 0.05), FP8_CACHE),
    "FP8 cache, latent attention": ("deepseek_v3", "bf16", FP8, FP8_CACHE),
    "MXFP4": ("gpt_oss", "mxfp4", WEIGHTS_ONLY, {}),
    "INT8": ("qwen2", "int8", WEIGHTS_ONLY, {}),
    "INT4": ("qwen2", "int4", WEIGHTS_ONLY, {}),
    "INT4, experts": ("olmoe", "int4", WEIGHTS_ONLY, {}),
    "AWQ": ("qwen2", "awq", WEIGHTS_ONLY, AWQ),
    "GPTQ": ("qwen2", "gptq", WEIGHTS_ONLY, GPTQ),
}


@pytest.mark.parametrize("name", CHECKPOINTS)
def test_format(name, tmp_path):
    model_type, saved_as, limits, options = CHECKPOINTS[name]
    with Engine(build(model_type, saved_as, tmp_path), **options) as engine:
        assert_right(engine, limits)


def test_an_fp8_cache_turns_reuse_off_since_a_hit_moves_the_scores(tmp_path):
    model, prompt = build("qwen2", "bf16", tmp_path), prompt_of(200)

    def moved_by_a_hit(env, **options):
        with Engine(model, env, **options) as engine:
            request = add("a", prompt, ask_for(200), max_tokens=1)
            fresh, again = (rows_of_output(engine.play(request)["a"]).scores for _ in range(2))
            return abs(fresh - again).max()

    assert moved_by_a_hit({}, **FP8_CACHE) == 0
    assert moved_by_a_hit({settings.ACCEPT_FAULTS: "fp8_cache"}, **FP8_CACHE) > 0.02


def test_gptqs_second_format_is_refused(tmp_path):
    model = build("qwen2", "gptq_v2", tmp_path)
    assert_refused_and_wrong("gptq_v2_read_as_v1", lambda env: Engine(model, env, **GPTQ))


def _import_as_under_inc():
    """vllm-gaudi reads QUANT_CONFIG as it is imported, which the fork server has done already."""
    from vllm_gaudi.extension import ops

    ops.USING_INC = True


def _save_measurements(llm):
    llm.collective_rpc(lambda worker: worker.model_runner.shutdown_inc())


def under_inc(model, folder, config, env=None, **options):
    """The measurements are in `folder`."""
    folder.mkdir(exist_ok=True)
    file = folder / "config.json"
    file.write_text(json.dumps(config | {"dump_stats_path": str(folder / "ranges")}))
    env = {"QUANT_CONFIG": str(file), **(env or {})}
    return Engine(model, env, _import_as_under_inc, **options)


MEASURE = {"mode": "MEASURE", "calibration_sample_interval": 1}
STATIC = {"mode": "QUANTIZE", "scale_method": "maxabs_hw"}
DYNAMIC = {
    "mode": "QUANTIZE",
    "scale_method": "act_maxabs_pcs_pow2_weight_maxabs_pts_pow2_hw",
    "scale_format": "CONST",
    "dynamic_quantization": True,
}
BF16_CACHE = {"blocklist": {"types": ["Matmul", "B2BMatmul", "VLLMKVCache"]}}
DYNAMIC_CACHE = {"VLLM_DYNAMIC_KV_QUANT": "1"} | ({} if ON_A_CARD else {"VLLM_BUILD": "1.24.1.0"})
INC = {"quantization": "inc"}


@needs_inc
@pytest.mark.parametrize(
    ("model_type", "env"),
    [
        ("qwen2", {}),
        ("qwen2", UNFUSED),
        ("mistral", {}),
        ("olmoe", {}),
        ("deepseek_v3", {}),
    ],
    ids=["fused", "unfused", "mistral", "experts", "latent attention"],
)
def test_inc_calibrates_and_then_serves(model_type, env, tmp_path):
    """With INC's defaults, which quantize the head, the attention and the KV cache too."""
    model = build(model_type, "bf16", tmp_path)
    with under_inc(model, tmp_path / "inc", MEASURE, env, **INC) as engine:
        assert_right(engine, WEIGHTS_ONLY)
        engine.run(_save_measurements)
    with under_inc(model, tmp_path / "inc", STATIC, env, **INC, **FP8_CACHE) as engine:
        assert_right(engine, FP8)


@needs_inc
def test_inc_measures_what_it_does_on_stock(tmp_path):
    """No probe of ours may pass through a layer that records the range of its inputs."""
    model, measured = build("qwen2", "bf16", tmp_path), []
    for folder, env in ((tmp_path / "stock", STOCK), (tmp_path / "plugin", ARRAYS)):
        with under_inc(model, folder, MEASURE, env, **INC) as engine:
            engine.play(add("a", prompt_of(2), None))
            engine.run(_save_measurements)
        (file,) = folder.glob("ranges_hooks_maxabs_?_?.json")
        layers = json.loads(file.read_text())["Nodes"]  # one output is of unwritten memory
        measured.append({name: ranges["inputs"] for name, ranges in layers.items()})
    assert "lm_head" in measured[0] and measured[0] == measured[1]


@needs_inc
@pytest.mark.parametrize("saved_as", ["bf16", "fp8 by blocks"])
def test_inc_with_dynamic_scales(saved_as, tmp_path):
    model = build("qwen2", saved_as, tmp_path)
    with under_inc(model, tmp_path / "inc", DYNAMIC | BF16_CACHE) as engine:
        assert_right(engine, FP8)
        assert score(engine)[1].num_cached_tokens == 640
        assert_right(engine, FP8)


def _reuse_state(llm):
    executor = llm.llm_engine.engine_core.engine_core.model_executor
    return scheduler_of(llm).score_keeper.status(executor)["reuse"]


@needs_inc
def test_inc_turns_reuse_off_where_it_rounds_a_cache_of_bf16_tensors(tmp_path):
    """A CPU cannot write FP8 into such a cache, so this runs no prompt."""
    config = {"mode": "QUANTIZE", "scale_method": "unit_scale"}
    with under_inc(build("qwen2", "bf16", tmp_path), tmp_path / "inc", config) as engine:
        assert engine.run(_reuse_state) == "kv_cache"


@needs_inc
def test_incs_dynamic_cache_keeps_no_nan_for_a_later_prompt(tmp_path):
    model, healthy = build("qwen2", "bf16", tmp_path), prompt_of(100, vocab_size=900)
    options = FP8_CACHE | {"num_gpu_blocks_override": 20}
    with under_inc(model, tmp_path / "inc", DYNAMIC, DYNAMIC_CACHE, **options) as engine:
        assert_right(engine, FP8)
        spoiled = [add(str(n), [950] * 1000, 1, max_tokens=1) for n in range(4)]  # fill each block
        engine.run(probes.play_with_nan_embedding, 950, spoiled)
        done = engine.play(limit_chunks(20), add("a", healthy, ask_for(100, 5), max_tokens=1))
        assert errors_of(engine, done["a"]).max() < FP8[0]


@needs_inc
def test_incs_dynamic_cache_is_refused_with_contiguous_paged_attention(tmp_path):
    model, contiguous = build("qwen2", "bf16", tmp_path), {"VLLM_CONTIGUOUS_PA": "true"}

    def serve(env):
        env = DYNAMIC_CACHE | contiguous | env
        return under_inc(model, tmp_path / "inc", DYNAMIC, env, **FP8_CACHE)

    assert_refused_and_wrong("dynamic_fp8_cache_read_as_contiguous", serve)


@needs_inc
def test_gpt_oss_under_inc_is_right_but_refused_with_an_fp8_cache(tmp_path):
    model, folder = build("gpt_oss", "bf16", tmp_path), tmp_path / "inc"
    attention_only = {"blocklist": {"names": ["mlp"]}}  # the stand-in lacks these experts in FP8
    with under_inc(model, folder, MEASURE | attention_only, {}, **INC) as engine:
        assert_right(engine, WEIGHTS_ONLY)
        engine.run(_save_measurements)
    with under_inc(model, folder, STATIC | attention_only, {}, **INC, **FP8_CACHE) as engine:
        assert_refused(engine.play(add("a", PROMPTS[0], 1))["a"], "attention_sinks_ignored")
    no_cache = {"blocklist": {"names": ["mlp", "k_cache", "v_cache"]}}
    with under_inc(model, folder, STATIC | no_cache, {}, **INC) as engine:
        assert_right(engine, FP8)
