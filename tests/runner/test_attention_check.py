"""The start-up check of attention, against a family of kernels.

With any kernel, unscored requests are served, and scored ones are right or refused. One engine
meets many kernels, since to start one takes longer than to search its model again.
"""

import inspect
import os
import re
from collections import Counter
from functools import partial
from unittest import mock

import pytest
import torch

from tests.runner import probes
from tests.runner.environment import LAZY, ON_A_CARD, SLICING, UNFUSED
from tests.runner.events import add, limit_chunks, play, reset, scheduler_of
from tests.runner.families import FAMILIES, assert_refused, refusing
from tests.runner.served import metric
from tests.runner.server import Server
from tests.support.checks import BF16
from tests.support.models import prompt_of
from tests.support.recorder import Recorder
from vllm_gaudi_logprobs import settings
from vllm_gaudi_logprobs.cli import main
from vllm_gaudi_logprobs.plugin.faults import attention_check, windows
from vllm_gaudi_logprobs.plugin.patching.fault import LoadedModel

pytestmark = pytest.mark.skipif(ON_A_CARD, reason="it changes the stand-in")

SINKS, WINDOW = "attention_sinks_ignored", "window_size_ignored"
SOFTMAX = "fast_softmax_on_long_prompts"
PROMPTS = {"short": prompt_of(100), "chunk": prompt_of(400, 1), "long": prompt_of(1000, 2)}
REPORTED = {"ignores window_size", "ignores sinks", "fast softmax fails on many keys"}
# A kernel's faults, and the plugin's faults that then remain, in a model that can have them.
KERNELS = {
    "right": (set(), []),
    **{fault: ({fault}, []) for fault in sorted(REPORTED)},
    "reported": (REPORTED, []),
    "aligned": ({"needs aligned lengths for window_size and sinks"}, []),
    "views": (REPORTED | {"misreads sliced keys"}, []),
    "raises": (REPORTED | {"raises on wide heads"}, [SINKS]),
    "fails late": (REPORTED | {"fails late on wide heads"}, [SINKS]),
    "keeps sinks, raises": ({"raises on wide heads"}, []),
    "only fast": ({"has only the fast softmax"}, []),
    "no softmax": (REPORTED | {"every softmax fails on many keys"}, [SOFTMAX]),
}
# As Intel's launch scripts for gpt-oss have it, so that its window is left to the kernel too.
KERNELS_WINDOW = {
    "PT_HPU_SDPA_QKV_SLICE_MODE_FWD": "1",
    "PT_HPU_SDPA_BC_FACTOR": "128",
    "VLLM_FUSEDSDPA_SLIDE_THLD": "128",
}
MODES = {
    "eager": ({}, {}),
    "lazy": (LAZY, {"enforce_eager": False}),
    "two ranks": ({}, {"tensor_parallel_size": 2}),
}


def _kernel():
    from habana_frameworks.torch.kernels import FusedSDPA

    return FusedSDPA


def _on_a_small_scale():
    """So that the prompts have several tiles, and the longest has too many keys."""
    attention_check.TILE, attention_check.FAST_KEYS, _kernel().many_keys = 256, 768, 897


def serve(name, path, env=None, **options):
    family, options = FAMILIES[name], {"before": _on_a_small_scale} | options
    env = (KERNELS_WINDOW if name == "gpt-oss" else {}) | (env or {})
    return family.serve(family.build(path), env, **{"max_num_batched_tokens": 512} | options)


def _kernels_of(runner):
    layers = runner.vllm_config.compilation_config.static_forward_context.values()
    return [it.impl.fused_scaled_dot_product_attention for it in layers if hasattr(it, "impl")]


def _search_again(worker, faults, rank):
    """Only that rank's kernel has the faults, if a rank is given."""
    from vllm_gaudi_logprobs.plugin.core.worker import model_faults

    runner, has_them = worker.model_runner, rank in (None, worker.rank)
    _kernel().faults = faults if has_them else REPORTED
    for kernel in _kernels_of(runner):
        vars(kernel).pop("forward", None)
    vars(runner.model.metadata_processor).pop("gaudi_logprobs_narrows", None)
    status = model_faults.search_and_mend(runner)
    runner.model_status |= {name: status[name] for name in ("unmended_faults", "attention_checks")}
    return status["unmended_faults"], status["attention_checks"]


def _restart(llm, faults, rank=None):
    """As if the engine had started on this kernel. Returns the faults that remain, and results."""
    first, *others = llm.collective_rpc(_search_again, args=(faults, rank))
    assert all(other == first for other in others), "the ranks disagree"
    scheduler_of(llm).score_keeper.workers.__init__()
    torch._dynamo.reset()
    return list(first[0]), first[1]


def assert_right_or_refused(engine, remaining, names=PROMPTS):
    for name in names:
        # The long prompt's chunks start inside a KV block.
        events = [reset(), limit_chunks(450), add("a", PROMPTS[name], 1, max_tokens=1)]
        done = engine.play(*events, add("unscored", PROMPTS[name][::-1], None, max_tokens=1))
        engine.assert_right(done["unscored"], None)
        if SINKS in remaining or (SOFTMAX in remaining and name == "long"):
            assert_refused(done["a"], remaining[0])
        else:
            engine.assert_right(done["a"], 1)


def meet(engine, family, kernel, **options):
    print(f"the kernel: {kernel}")
    faults, expected = KERNELS[kernel]
    remaining, results = engine.run(_restart, faults)
    assert remaining == [it for it in expected if it != SINKS or family == "gpt-oss"]
    assert ("failed" in results.values()) == bool(remaining)
    assert_right_or_refused(engine, remaining, **options)


@pytest.mark.parametrize("mode", MODES)
@pytest.mark.parametrize("family", ["gpt-oss", "Mistral v0.1"])
def test_every_kernel(family, mode, tmp_path):
    env, options = MODES[mode]
    with serve(family, tmp_path, env, **options) as engine:
        for kernel in KERNELS:
            meet(engine, family, kernel)
        if mode == "two ranks" and family == "gpt-oss":
            remaining, _ = engine.run(_restart, KERNELS["raises"][0], 1)
            assert remaining == [SINKS]
            assert_right_or_refused(engine, remaining)


@pytest.mark.parametrize("family", ["gpt-oss", "Mistral v0.1"])
def test_every_kernel_under_torch_compile(family, tmp_path):
    """Each kernel compiles the model anew, so FAMILIES=all is needed for all of them."""
    with serve(family, tmp_path) as engine:
        engine.run(probes.compile_the_layers)
        for kernel in KERNELS if os.environ.get("FAMILIES") == "all" else ["views"]:
            meet(engine, family, kernel, names=["long"])
        assert engine.run(probes.count_graphs)


def _sampled_logprobs(llm):
    from vllm import SamplingParams

    params = SamplingParams(max_tokens=3, logprobs=5, temperature=0)
    (output,) = llm.generate({"prompt_token_ids": PROMPTS["chunk"][:128]}, params)
    return output.outputs[0].logprobs


def _with_faults(faults):
    _kernel().faults = faults


def test_a_mend_that_raises_is_taken_off_and_unscored_requests_run_as_on_stock(tmp_path):
    before, outputs = partial(_with_faults, KERNELS["raises"][0]), []
    for env in ({}, {settings.SCORER: "stock"}):
        with serve(
            "gpt-oss",
            tmp_path,
            {"VLLM_FLATTEN_INPUT": "1", "VLLM_FUSEDSDPA_SLIDE_THLD": "8192"} | env,
            before=before,
        ) as engine:
            outputs.append(engine.run(_sampled_logprobs))
            if not env:
                assert refusing(engine) == [SINKS]
                lines = re.findall("attention check of (.*?): (.*?)\\. With", engine.log)
                kinds = ["window 128, sinks, 4/2 heads of 32", "full, sinks, 4/2 heads of 32"]
                assert lines == [(kind, "failed") for kind in kinds]
    assert outputs[0] == outputs[1]


@pytest.fixture(scope="module")
def gpt_oss(tmp_path_factory):
    with serve("gpt-oss", tmp_path_factory.mktemp("model")) as engine:
        yield engine


def _errors(llm, faults, off=()):
    """For each fault, its results and its largest error in tolerances, with those mends empty."""
    from vllm_gaudi_logprobs.plugin.core.worker import model_faults
    from vllm_gaudi_logprobs.plugin.faults import kernel_calls

    empty = dict.fromkeys(off, lambda call, **_: call())
    with (
        mock.patch.dict(vars(kernel_calls), empty),
        mock.patch.object(model_faults, "_sum_up") as sum_up,
    ):
        _search_again(llm.llm_engine.model_executor.driver_worker.worker, faults, None)
    checks = [item for call in sum_up.call_args_list for item in call.args[1].items()]
    return {name: max(it.error for fault, it in checks if fault == name) for name, _ in checks}


def test_a_rough_kernel_raises_no_false_alarm(gpt_oss):
    exact = gpt_oss.run(_errors, REPORTED)
    rough = gpt_oss.run(_errors, REPORTED | {"rounds as FP8 does"})
    print(exact, rough)
    assert exact.keys() >= {SINKS, WINDOW, SOFTMAX} and max(exact.values()) < 0.1
    assert 0.1 < max(rough.values()) < 1


@pytest.fixture(scope="module")
def mistral(tmp_path_factory):
    with serve("Mistral v0.1", tmp_path_factory.mktemp("model")) as engine:
        yield engine


@pytest.mark.parametrize(
    ("fault", "refused"),
    [("ignores masks", WINDOW), ("misreads unaligned lengths", "window_on_every_layer")],
)
def test_a_kernel_that_no_mend_of_windows_suits(fault, refused, mistral):
    assert refused in mistral.run(_restart, REPORTED | {fault})[0]
    done = mistral.play(add("a", PROMPTS["chunk"], 1), add("unscored", PROMPTS["long"], None))
    assert_refused(done["a"], refused)
    mistral.assert_right(done["unscored"], None)


def _with_mask_ops_that_raise():
    windows._positions = mock.Mock(side_effect=RuntimeError("the device lacks this op"))


@pytest.mark.parametrize("family", ["Mistral v0.1", "Gemma 3"])
def test_a_hook_on_masks_that_raises_is_taken_off(family, tmp_path):
    with serve(family, tmp_path, before=_with_mask_ops_that_raise) as engine:
        (fault,) = refusing(engine)
        done = engine.play(add("a", PROMPTS["long"], 1), add("unscored", PROMPTS["long"], None))
        assert_refused(done["a"], fault)
        engine.assert_right(done["unscored"], None)


@pytest.mark.parametrize(
    ("fault", "faults", "off"),
    [
        (SINKS, {"ignores sinks"}, ["with_sink_keys"]),
        (SOFTMAX, {"fast softmax fails on many keys"}, ["accurate_if_long"]),
        (WINDOW, {"ignores window_size"}, ["window_as_mask"]),
        (
            WINDOW,
            set(),
            ["window_as_mask"],
        ),  # by the manual, the kernel's window is one token too wide
    ],
)
def test_a_lost_feature_costs_about_ten_tolerances(fault, faults, off, gpt_oss, mistral):
    errors = (mistral if fault == WINDOW else gpt_oss).run(_errors, faults, off)
    assert errors.pop(fault) > 9
    assert max(errors.values()) < 1, "it fails another fault's check too"


def _calls(llm):
    """The kernel's calls during a search, with the recorder's findings."""
    from vllm_gaudi_logprobs.plugin.faults import attention_probe

    runner, state = probes.runner_of(llm), torch.get_rng_state()
    caches = [part.clone() for layer in runner.kv_caches for part in layer[:2]]
    with (
        mock.patch.object(attention_probe, "build", wraps=attention_probe.build) as build,
        Recorder() as recorder,
    ):
        _restart(llm, REPORTED)
    after = [part for layer in runner.kv_caches for part in layer[:2]]
    assert all(map(torch.equal, caches, after)) and torch.equal(state, torch.get_rng_state())
    return {call.args[:2] for call in build.call_args_list}, recorder.breaches


def test_the_check_keeps_the_device_rules_and_leaves_no_trace(gpt_oss, mistral):
    for engine, count in ((gpt_oss, 2), (mistral, 1)):
        shapes, breaches = engine.run(_calls)
        by_kind = Counter(kind for kind, _ in shapes)
        assert breaches == [] and len(by_kind) == count and max(by_kind.values()) <= 12


def test_a_model_that_needs_no_mend_is_not_checked(tmp_path):
    with serve("Llama 3.1", tmp_path, before=None) as engine:
        assert engine.run(_calls)[0] == set() and "attention check" not in engine.log


def _without_window_size_or_sinks():
    """As Intel Neural Compressor's kernel, which also rounds."""
    from vllm_gaudi.extension import utils

    def forward(self, q, k, v, mask, dropout, is_causal, scale, mode, recompute, lengths, side):
        return _kernel().apply(q, k, v, mask, dropout, is_causal and mask is None, scale)

    _on_a_small_scale()
    utils.ModuleFusedSDPA.forward, utils.ModuleFusedSDPA.__name__ = forward, "Patched"


@pytest.mark.parametrize("family", ["gpt-oss", "Mistral v0.1", "Phi-3 4k"])
def test_the_mends_suit_an_fp8_kernels_signature(family, tmp_path):
    with serve(family, tmp_path, before=_without_window_size_or_sinks) as engine:
        assert not refusing(engine)
        assert_right_or_refused(engine, [])


def _slices(llm, events):
    from vllm_gaudi.extension.utils import SlicedFusedSDPA

    sliced, forward = set(), SlicedFusedSDPA.forward
    with mock.patch.object(
        SlicedFusedSDPA, "forward", lambda *it: sliced.add(it[0]) or forward(*it)
    ):
        return play(llm, events)["a"], len(sliced)


@pytest.mark.parametrize(
    ("family", "full_layers"),
    [("Mistral v0.1", 0), ("Gemma 3", 1), ("Llama 4", 1), ("Llama 3.1", 2)],
)
def test_only_full_attention_keeps_vllm_gaudis_slicing(family, full_layers, tmp_path):
    with serve(family, tmp_path, SLICING, before=None, max_model_len=2000) as engine:
        output, sliced = engine.run(_slices, [add("a", prompt_of(1900, 0, 900), 1, max_tokens=1)])
        engine.assert_right(output, 1)
        assert sliced == full_layers


@pytest.mark.parametrize("family", ["Llama 4", "Gemma 4"])
def test_local_attention_without_the_fused_kernel(family, tmp_path):
    with serve(family, tmp_path, UNFUSED) as engine:
        assert_right_or_refused(engine, [], ["long"])


@pytest.mark.parametrize("family", ["DeepSeek V3", "Qwen3-MoE"])
def test_many_keys_in_latent_attention_and_with_a_flat_input(family, tmp_path):
    with serve(family, tmp_path) as engine:
        assert f"{SOFTMAX} mended" in engine.log
        if family == "Qwen3-MoE":  # the runner hides the context's length from Dynamo
            engine.run(probes.compile_the_layers)
        assert_right_or_refused(engine, [], ["long"])


def test_the_log_the_metrics_and_verify_show_the_result(tmp_path, capsys):
    kind = "window 128, 4/2 heads of 32"
    with Server(FAMILIES["Mistral v0.1"].build(tmp_path).path, "--enforce-eager") as server:
        assert server.log.count(f"attention check of {kind}: mended.") == 1
        assert metric(server, "gaudi_logprobs_attention_check", "kind", "result") == {
            f"{kind} mended": 1
        }
        assert main(["verify", "--url", server.url, "--tolerance", str(BF16)]) == 0
    assert f"attention check {kind}: mended" in capsys.readouterr().out


def _remedies(llm, layer_types, tokens, length):
    from vllm_gaudi_logprobs.plugin.core.worker import model_faults

    runner = probes.runner_of(llm)
    config, runner.max_num_batched_tokens = runner.model_config, tokens
    config.max_model_len, config.enforce_eager = length, False
    config.hf_text_config.layer_types = layer_types
    model = LoadedModel(runner, config, [], {"prompt_attn_impl": "fsdpa_impl"}.get)
    return " ".join(model_faults._nan_remedies(model))


def test_a_nan_failure_names_the_settings_that_fit_the_server(tmp_path):
    with serve("Llama 3.1", tmp_path, SLICING, before=None) as engine:
        done = engine.run(probes.play_with_nan_embedding, 7, [add("a", [7] * 9, 1)])
        assert done["a"].outputs[0].stop_reason.endswith("VLLM_HPU_FSDPA_SLICE_ENABLED=false.")
        assert engine.run(_remedies, None, 8192, 131071) == ""
        assert engine.run(_remedies, None, 8192, 131072).endswith("-batched-tokens 4096.")
        assert engine.run(_remedies, ["linear_attention"], 512, 1100).endswith("INPUT_REUSE=0.")


def test_a_window_in_the_transformers_back_end(tmp_path):
    with serve("Mistral v0.1", tmp_path, model_impl="transformers") as engine:
        assert not refusing(engine)
        assert_right_or_refused(engine, [])


def _hide_the_layers(runner):
    from vllm_gaudi.attention.backends.hpu_attn import HPUAttentionImpl

    HPUAttentionImpl.__name__ = "Renamed"


def _move_the_layers_window(runner):
    for layer in runner.vllm_config.compilation_config.static_forward_context.values():
        layer.impl.sliding_window = None


def _rename_the_runners_flag(runner):
    del runner.interleaved_sliding_window


def _bypass_the_hooks_on_masks(runner):
    """As a release that has kept the methods, but builds its masks elsewhere."""
    masks = runner.model.metadata_processor
    for name in ("process_metadata", "_set_attn_bias_for_sliding_window"):
        setattr(masks, name, partial(inspect.unwrap(getattr(type(masks), name)), masks))


def _search_after(llm, change):
    """The faults that remain. The runner is then as before."""
    runner = probes.runner_of(llm)
    layers = runner.vllm_config.compilation_config.static_forward_context.values()
    impls = [it.impl for it in layers]
    states = [(it, dict(vars(it))) for it in (runner, runner.model.metadata_processor, *impls)]
    change(runner)
    remaining, _ = _restart(llm, REPORTED)
    type(impls[0]).__name__ = "HPUAttentionImpl"
    for owner, state in states:
        vars(owner).clear()
        vars(owner).update(state)
    return remaining


@pytest.mark.parametrize(
    ("family", "fault"),
    [("Mistral v0.1", "window_on_every_layer"), ("Cohere 2", "window_too_wide_across_chunks")],
)
def test_a_window_is_refused_if_upstream_has_changed(family, fault, tmp_path):
    changes = _hide_the_layers, _move_the_layers_window, _rename_the_runners_flag
    with serve(family, tmp_path, before=None) as engine:
        for change in (*changes, _bypass_the_hooks_on_masks):
            assert fault in engine.run(_search_after, change), change.__name__
            assert_refused(engine.play(add("a", PROMPTS["long"], 1))["a"], fault)
