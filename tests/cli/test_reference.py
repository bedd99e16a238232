"""The transformers reference: its attention, its memory, and FP8 checkpoints."""

import json
import os
import shutil
import signal
import subprocess
import sys
import tempfile
from types import SimpleNamespace

import pytest
import torch
import transformers

from tests.cli import oracle
from tests.cli.fake_server import FakeServer
from tests.support import fp8
from tests.support.models import Checkpoint, prompt_of
from vllm_gaudi_logprobs.cli import local, offload, text


@pytest.fixture(scope="module")
def gemma(tmp_path_factory):
    """Its attention logits are far above its soft cap."""
    options = {"head_dim": 32, "query_pre_attn_scalar": 1, "attn_logit_softcapping": 0.2}
    return Checkpoint.random(tmp_path_factory.mktemp("gemma"), "gemma2", **options)


def test_verify_tells_a_server_with_the_soft_cap_from_one_without(command, gemma):
    uncapped = Checkpoint(gemma.path)
    uncapped.model.set_attn_implementation("sdpa")
    for model, code in ((gemma, 0), (uncapped, 1)):
        with FakeServer(model, context=100) as server:
            assert command("verify", "--url", server.url)[0] == code


def test_score_keeps_the_soft_cap(score, gemma, tmp_path):
    (tmp_path / "a.txt").write_text(passage := text.built_in()[:200])
    expected = oracle.logprobs(gemma, [passage], 2047, 2046).mean().neg().exp().item()
    summary = score(tmp_path / "a.txt", "--model", gemma.path)
    assert summary["perplexity"] == pytest.approx(expected, rel=1e-4)


def test_a_long_window_gets_fused_attention_only_without_a_soft_cap(llama, gemma, monkeypatch):
    monkeypatch.setattr(local, "_EAGER_BYTES", 2**16)
    for exact, kind in ((llama, "sdpa"), (gemma, "eager")):
        model, ids = local.Checkpoint(exact.path), torch.tensor([prompt_of(100)])
        assert torch.allclose(model.hidden_states(ids), exact.model.base_model(ids)[0], atol=1e-4)
        assert model.model.config._attn_implementation == kind


@pytest.fixture(scope="module")
def experts(tmp_path_factory):
    options = {"num_experts": 4, "num_experts_per_tok": 2, "moe_intermediate_size": 64}
    return Checkpoint.random(tmp_path_factory.mktemp("experts"), "qwen3_moe", **options)


@pytest.fixture
def scratch(tmp_path, monkeypatch):
    (folder := tmp_path / "scratch").mkdir()
    monkeypatch.setattr(tempfile, "tempdir", str(folder))
    monkeypatch.setattr(offload, "_is_in_memory", lambda folder: False)
    return folder


@pytest.fixture
def verify(command, scratch):
    """Checks a server that runs `exact`, and that no copy of a weight is left behind."""

    def run(exact, *flags):
        with FakeServer(exact, context=700) as server:
            code, summary = command("verify", "--url", server.url, "--tolerance", 0.002, *flags)
        assert not list(scratch.glob("vllm-gaudi-logprobs-*"))
        return code, summary

    return run


SMALL = 0.0007  # GiB: these models' embeddings and head, and one weight more


@pytest.mark.parametrize("family", ["llama", "experts"])
def test_weights_past_the_bound_are_read_in_three_passes(
    verify, command, family, request, monkeypatch
):
    held, references = [], local.Checkpoint.references

    def measured(self, *args):
        def measure(*_):
            held.append(sum(w.nbytes for w in self.model.parameters() if not w.is_meta))

        self.model.register_forward_pre_hook(measure)
        return references(self, *args)

    monkeypatch.setattr(local.Checkpoint, "references", measured)
    assert verify(request.getfixturevalue(family), "--reference-memory", SMALL)[0] == 0
    assert len(held) == 3 and max(held) < SMALL * 2**30
    assert "will be read from disk" in command.notes and "6/6" in command.notes


def test_the_bound_holds_without_a_server(command, llama, scratch):
    assert command("verify", "--model", llama.path, "--reference-memory", SMALL)[0] == 0
    assert "will be read from disk" in command.notes


def test_the_default_is_half_of_what_is_available(llama, monkeypatch, scratch):
    size = sum(weight.nbytes for weight in llama.model.parameters())
    for free, fits in ((2 * size, True), (2 * size - 2, False)):
        monkeypatch.setattr(offload, "available_memory", lambda free=free: free)
        with (model := local.Checkpoint(llama.path)).within(None, [[1, 2]]):
            assert any(weight.is_meta for weight in model.model.parameters()) != fits


@pytest.mark.parametrize(
    ("free", "disk", "flags", "cause"),
    [
        (2**20, 2**30, [], "but 0.000977 GiB is available"),
        (2**20, 2**30, ["--reference-memory", 100], "but 0.000977 GiB is available"),
        (2**30, 2**30, ["--reference-memory", 1e-5], "needs a --reference-memory above 0.0006"),
        (2**30, 1000, ["--reference-memory", SMALL], "of disk, and"),
    ],
)
def test_what_cannot_fit_is_refused_before_loading(
    verify, experts, monkeypatch, free, disk, flags, cause
):
    monkeypatch.setattr(offload, "available_memory", lambda: free)
    monkeypatch.setattr(shutil, "disk_usage", lambda folder: SimpleNamespace(free=disk))
    monkeypatch.delattr(local.Checkpoint, "_load_weights")
    code, summary = verify(experts, *flags)
    assert code == 2 and cause in summary["error"]


def test_a_dense_checkpoint_needs_no_disk(verify, llama, monkeypatch):
    monkeypatch.setattr(shutil, "disk_usage", lambda folder: SimpleNamespace(free=0))
    assert verify(llama, "--reference-memory", SMALL)[0] == 0


def test_a_folder_in_memory_is_no_disk(monkeypatch):
    mounts = [SimpleNamespace(mountpoint=p, fstype=t) for p, t in (("/", "xfs"), ("/a", "tmpfs"))]
    monkeypatch.setattr(offload.psutil, "disk_partitions", lambda all: mounts)
    assert offload._is_in_memory("/a/b/c") and not offload._is_in_memory("/ab/c")


def test_a_weight_that_was_not_read_is_no_reference(llama, monkeypatch, scratch):
    monkeypatch.setattr(
        transformers.models.llama.modeling_llama.LlamaMLP,
        "forward",
        lambda self, x: self.down_proj(torch.nn.functional.linear(x, self.up_proj.weight)),
    )
    with (model := local.Checkpoint(llama.path)).within(SMALL, [[1, 2, 3]]):  # noqa: SIM117
        with pytest.raises(local.CannotRun, match="cannot run from disk"):
            model.references([[1, 2, 3]], 1)


@pytest.mark.parametrize(
    ("membership", "folder", "limit", "use", "stat"),
    [
        ("0::/", "", "memory.max", "memory.current", "inactive_file 200"),
        ("0::/pod/box", "pod", "memory.max", "memory.current", "anon 9\nactive_file 200"),
        (
            "5:cpu,cpuacct:/docker/box\n4:memory:/docker/box",
            "memory",
            "memory.limit_in_bytes",
            "memory.usage_in_bytes",
            "inactive_file 7\ntotal_inactive_file 200",
        ),
    ],
)
def test_a_containers_limit_counts(tmp_path, monkeypatch, membership, folder, limit, use, stat):
    (tmp_path / "pod/box").mkdir(parents=True)
    (tmp_path / "pod/box/memory.max").write_text("max\n")
    (tmp_path / folder).mkdir(exist_ok=True)
    for name, content in ((limit, 1000), (use, 700), ("memory.stat", stat)):
        (tmp_path / folder / name).write_text(f"{content}\n")
    (tmp_path / "cgroup").write_text(f"{membership}\n")
    monkeypatch.setattr(offload, "_CGROUPS", tmp_path)
    monkeypatch.setattr(offload, "_MEMBERSHIP", tmp_path / "cgroup")
    assert offload.available_memory() == 500


@pytest.mark.parametrize("form", fp8.FORMATS)
@pytest.mark.parametrize("family", ["llama", "experts"])
def test_an_fp8_checkpoint_is_dequantized(family, form, request, tmp_path, scratch):
    source, prompt = request.getfixturevalue(family).path, prompt_of(50)
    exact = Checkpoint(fp8.copy(source, tmp_path / "exact", form, dequantized=True))
    expected = exact.reference(prompt)[range(49), prompt[1:]].tolist()
    path = str(fp8.copy(source, tmp_path / "fp8", form))
    for gib in (1, SMALL):
        with (model := local.Checkpoint(path)).within(gib, [prompt]):
            (found,) = model.references([prompt], 1)
        assert [position.logprob for position in found] == pytest.approx(expected, abs=1e-4)


def test_an_fp8_checkpoint_has_a_tolerance_of_its_own(command, server, llama, tmp_path):
    server.context, path = 40, fp8.copy(llama.path, tmp_path / "fp8", "rows")
    flags = ("verify", "--url", server.url, "--reference-model", path)
    code, summary = command(*flags)
    assert (code, summary["tolerance"]) == (0, 1.0) and "dequantized" in summary["reference"]
    assert command(*flags, "--tolerance", 0.002)[0] == 1


@pytest.mark.parametrize(
    ("quantization", "cause"),
    [
        (None, "it skips model.layers.0.mlp.down_proj.weight_scale"),
        ({"quant_method": "fp8", "weight_block_size": [48, 48]}, "do not fill it evenly"),
    ],
)
def test_fp8_weights_that_would_be_misread_are_refused(
    verify, llama, tmp_path, quantization, cause
):
    path = fp8.copy(llama.path, tmp_path / "fp8", "tensors")
    config = json.loads((path / "config.json").read_text())
    del config["quantization_config"]
    config |= {"quantization_config": quantization} if quantization else {}
    (path / "config.json").write_text(json.dumps(config))
    code, summary = verify(llama, "--reference-model", path)
    assert code == 2 and cause in summary["error"]


def test_sigterm_leaves_no_weights_on_disk(llama, tmp_path):
    script = (
        "import os, signal, sys\n"
        "from vllm_gaudi_logprobs.cli import local, main\n"
        "local.Checkpoint.references = lambda *given: os.kill(os.getpid(), signal.SIGTERM)\n"
        "main(sys.argv[1:])"
    )
    command = [sys.executable, "-c", script, "verify", "--model", llama.path]
    ended = subprocess.run(command, env=os.environ | {"TMPDIR": str(tmp_path)}, check=False)
    assert not list(tmp_path.glob("vllm-gaudi-logprobs-*"))
    assert ended.returncode == 128 + signal.SIGTERM
