"""In a process of its own, with a bridge and a vllm-gaudi that fail if they are imported."""

import json
import os
import subprocess
import sys

import pytest
import vllm

from vllm_gaudi_logprobs import settings

PROGRAM = """
import sys
from vllm_gaudi_logprobs.cli import main
code = main(sys.argv[1:])
heavy = "torch vllm vllm_gaudi habana_frameworks numpy requests prometheus_client"
assert not set(heavy.split()) & sys.modules.keys()
sys.exit(code)
"""


@pytest.fixture
def doctor(double):
    (double.parent / "habana_frameworks.py").write_text("raise SystemExit('took the card')")
    metadata = double.parent / "vllm_gaudi-0.26.0.dist-info"
    metadata.mkdir()
    (metadata / "METADATA").write_text("Name: vllm_gaudi\nVersion: 0.26.0\n")
    (metadata / "entry_points.txt").write_text(
        "[vllm.platform_plugins]\nhpu = vllm_gaudi:register\n"
        "[vllm.general_plugins]\n02.hpu_custom_ops = vllm_gaudi:register_ops\n"
    )

    def run(prelude="", flags=(), **variables):
        env = {name: value for name, value in os.environ.items() if name != "VLLM_PLUGINS"}
        env |= {"PYTHONPATH": str(double.parent), "PT_HPU_LAZY_MODE": "", **variables}
        command = [sys.executable, "-c", prelude + PROGRAM, "doctor", *flags]
        text, as_json = (
            subprocess.run([*command, *flag], env=env, capture_output=True, text=True)
            for flag in ([], ["--json"])
        )
        report = json.loads(as_json.stdout)
        assert text.returncode == as_json.returncode and "Traceback" not in text.stderr
        assert report["active"] == (text.returncode == 0)
        return text.returncode, text.stdout, report

    return run


def test_a_sound_installation(doctor):
    plugins = "hpu,gaudi_logprobs"
    code, text, report = doctor(
        PT_HPU_LAZY_MODE="1", VLLM_PLUGINS=plugins, **{settings.ROWS: "300"}
    )
    assert code == 0 and "would use the plugin" in text
    assert (report["mode"], report["versions"]["vllm-gaudi"]) == ("lazy", "0.26.0")
    assert report["settings"] == {
        settings.ROWS: 256,
        settings.MAX_HOST_MB: 16384,
        settings.SCORER: "auto",
        settings.MAX_ENTRIES: 2**25,
        settings.CACHE_MB: 1024,
        settings.MAX_PENDING_MB: 4096,
        settings.WORKAROUNDS_OFF: "",
        settings.ACCEPT_FAULTS: "",
    }
    (warning,) = report["warnings"]
    assert "leaves out vllm-gaudi's own 02.hpu_custom_ops" in warning and warning in text


@pytest.mark.skipif(vllm.__version__.startswith("0.24."), reason="it has no endpoint plugins")
def test_it_gives_the_value_that_turns_the_array_route_on(doctor):
    _, text, report = doctor()
    value = report["array_route"]["VLLM_PLUGINS"]
    assert not report["array_route"]["on"] and f"export VLLM_PLUGINS={value}\n" in text
    others = {"hpu", "02.hpu_custom_ops", "gaudi_logprobs", "lora_filesystem_resolver"}
    assert others | {"gaudi_logprobs_arrays"} <= set(value.split(","))
    code, _, report = doctor(VLLM_PLUGINS=value)
    assert (code, report["array_route"]["on"], report["warnings"]) == (0, True, [])
    _, text, report = doctor(VLLM_PLUGINS=value, **{settings.SCORER: "stock"})
    assert not report["array_route"]["on"] and "/v1/prompt_logprobs is off" in text
    _, _, report = doctor(VLLM_LORA_RESOLVER_HF_REPO_LIST="some/adapters")
    assert "lora_hf_hub_resolver" not in report["array_route"]["VLLM_PLUGINS"]


@pytest.mark.parametrize("route", ["", ",gaudi_logprobs_arrays"])
def test_it_says_what_the_rust_front_end_lacks(doctor, route):
    plugins = f"hpu,02.hpu_custom_ops,gaudi_logprobs{route}"
    code, text, report = doctor(VLLM_USE_RUST_FRONTEND="1", VLLM_PLUGINS=plugins)
    (warning,) = report["warnings"]
    assert code == 0 and warning in text and settings.MAX_ENTRIES in warning
    assert "/v1/prompt_logprobs is off" in text and "export" not in text


def test_a_drifted_workaround_is_a_warning(doctor, double):
    source = double / "v1/worker/hpu_model_runner.py"
    source.write_text(source.read_text().replace("_make_attn_bias", "_mask"))
    code, text, report = doctor()
    assert code == 0 and not report["drift"]
    assert "_make_attn_bias is gone" in text and "may get wrong numbers" in text


def test_it_leads_with_its_verdict_and_lists_each_patch_only_if_asked(doctor, double):
    source = double / "v1/worker/hpu_model_runner.py"
    source.write_text(source.read_text().replace("_make_attn_bias", "_mask"))
    _, text, report = doctor()
    verdict, warning = text.splitlines()[:2]
    assert verdict == "`vllm serve` would use the plugin." and "_make_attn_bias is gone" in warning
    states = {it["name"]: it["state"] for it in report["workarounds"]}
    assert states["merged_prefill_reads_past_context"] == "drifted"
    assert states["grammar_stops_speculation"] == "not needed here"
    on = {name for name, state in states.items() if state == "on"}
    assert {it["by"] for it in report["patches"]} & states.keys() == on
    _, verbose, _ = doctor(flags=["--verbose"])
    for patch in report["patches"]:
        assert patch["target"] in verbose and patch["purpose"] in verbose
        assert patch["purpose"] not in text


def test_a_healthy_host_gets_one_screen(doctor):
    code, text, report = doctor(**{settings.CACHE_MB: "7"})
    assert code == 0 and len(text.splitlines()) <= 24 and "this shell's environment" in text
    assert [name for name in settings.NAMES if name in text] == [settings.CACHE_MB]
    assert f"Workarounds: {sum(it['on'] for it in report['workarounds'])} on, " in text
    assert [it["name"] for it in report["workarounds"] if it["name"] in text] == []


def test_it_names_a_workaround_that_is_switched_off_and_all_only_if_asked(doctor):
    off = {settings.WORKAROUNDS_OFF: "empty_all_gather"}
    code, text, report = doctor(**off)
    assert code == 0 and "empty_all_gather (switched off). Without it: with tensor" in text
    named = [(it["name"], it["state"]) for it in report["workarounds"] if it["name"] in text]
    assert named == [("empty_all_gather", "switched off")]
    assert all(it["on"] == (it["state"] == "on") for it in report["workarounds"])
    _, verbose, _ = doctor(flags=["--verbose"], **off)
    for it in report["workarounds"]:
        assert f"{it['name']} ({it['state']}). Without it: {it['symptom']}" in verbose


def test_a_misspelt_setting_is_a_warning(doctor):
    code, text, report = doctor(**{f"{settings.PREFIX}ROW": "256"})
    (warning,) = report["warnings"]
    assert code == 0 and warning in text
    assert f"{settings.PREFIX}ROW is no setting" in warning and warning.endswith(settings.ROWS)


@pytest.mark.parametrize(
    ("variables", "remedy"),
    [
        ({"VLLM_PLUGINS": "hpu, gaudi_logprobs"}, "leaves out gaudi_logprobs. Add that"),
        ({"VLLM_PLUGINS": ""}, "leaves out hpu,gaudi_logprobs"),
        ({settings.SCORER: "Stock"}, "is stock. Unset it"),
        ({settings.WORKAROUNDS_OFF: "typo"}, "names no workaround with typo"),
        ({settings.ROWS: "lots"}, "must be a positive integer"),
        (
            {"prelude": "import importlib.util as u; u.find_spec = lambda name: None"},
            "vllm-gaudi is not",
        ),
        ({"prelude": "import importlib.metadata as m; m.entry_points = None"}, "cannot be read"),
    ],
)
def test_what_keeps_the_plugin_out_is_exit_1(doctor, variables, remedy):
    code, text, _ = doctor(**variables)
    assert code == 1 and "would NOT" in text and remedy in text


@pytest.mark.parametrize(
    ("old", "new", "named"),
    [
        ("def get_model", "def model", "HPUModelRunner.get_model is gone"),
        ("def ", "df ", "cannot be read"),
    ],
)
def test_drift_is_exit_2(doctor, double, old, new, named):
    source = double / "v1/worker/hpu_model_runner.py"
    source.write_text(source.read_text().replace(old, new))
    code, text, report = doctor()
    assert code == 2 and named in text and named in report["drift"][0]


def test_vllm_gaudi_that_is_only_on_the_path_is_exit_1(doctor, double):
    (double.parent / "vllm_gaudi-0.26.0.dist-info" / "entry_points.txt").unlink()
    code, text, _ = doctor()
    assert code == 1 and "no entry point for vllm-gaudi" in text


def test_a_closed_pipe_is_no_traceback():
    reader, writer = os.pipe()
    os.close(reader)
    command = [sys.executable, "-m", "vllm_gaudi_logprobs", "doctor"]
    finished = subprocess.run(command, stdout=writer, stderr=subprocess.PIPE)
    os.close(writer)
    assert finished.stderr == b""
