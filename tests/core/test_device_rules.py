import ast
import random
import weakref
from pathlib import Path

import pytest
import torch

import vllm_gaudi_logprobs
from tests.core.toy import HIDDEN, Toy, whole
from tests.support.recorder import Recorder
from vllm_gaudi_logprobs import reductions, warmup


@pytest.mark.parametrize("fused", [False, True])
def test_no_rule_is_broken_and_no_shape_is_new_after_warm_up(fused):
    toy, choose = Toy(fused=False, dtype=torch.bfloat16), random.Random(0)
    with Recorder() as warm:
        for width in range(128, 1025, 128):
            output = torch.zeros(1, width, HIDDEN, dtype=torch.bfloat16)
            warmup.rehearse_selection(toy.pipeline, output, None)
        if fused:
            toy.check()
        warmup.compile_plain_shapes(toy.pipeline, toy.probe)
    assert bool(toy.pipeline.fused) == fused
    with Recorder() as live:
        for _ in range(60):
            lengths = [
                choose.randint(1, choose.choice([40, 1024])) for _ in range(choose.randint(1, 4))
            ]
            toy.step(*([whole(str(i), n, choose.randint(0, 20))] for i, n in enumerate(lengths)))
    assert warm.breaches == live.breaches == []
    assert set(live.head_rows) == {128, 256, 384, 512}
    assert set(live.ops) - set(warm.ops) == set()


def test_short_prompts_share_passes_and_all_are_launched_before_any_is_read():
    toy = Toy()
    with Recorder() as recorder:
        toy.step(*([whole(str(i), 31, 1)] for i in range(32)))
    assert recorder.head_rows == [512, 512]
    after_token_ids = recorder.transfers[32:]
    assert after_token_ids[-2:] == ["download"] * 2 and "download" not in after_token_ids[:-2]


def test_large_summaries_do_not_pile_up_on_the_device():
    toy = Toy(max_k=-1, vocab=4096)
    with Recorder() as recorder:
        toy.step([whole("a", 1100, -1)])
    assert "".join(transfer[0] for transfer in recorder.transfers) == "d" + "uuud" * 3


def test_a_step_in_which_nobody_asks_touches_no_tensor():
    toy = Toy(mark=lambda: pytest.fail("mark_step"))
    with Recorder() as recorder:
        assert toy.step([whole("a", 40, None)]) == {}
    assert recorder.ops == recorder.transfers == []


@pytest.mark.parametrize("fused", [False, True])
def test_lazy_graphs_end_after_each_selection_and_tile_with_no_logits_alive(fused):
    events, made = [], []
    toy = Toy(fused=fused, mark=lambda: events.append(f"mark {sum(r() is not None for r in made)}"))

    def project(hidden, mask):
        logits = Toy.project(toy, hidden, mask)
        events.append("tile")
        made.append(weakref.ref(logits))
        return logits

    toy.project = project
    toy.step([whole("a", 600, 2)])
    assert events == ["mark 0"] + ["mark 0", "tile", "mark 0"] * 2  # first, the forward's graph


@pytest.mark.parametrize(
    ("breach", "rule"),
    [
        (lambda x: x.to("cpu", non_blocking=True), "non-blocking"),
        (lambda x: torch.empty(x.shape, dtype=torch.float64).copy_(x), "copy other than"),
        (lambda x: torch.cat([x.long(), x.long()]), "int64 concatenation"),
        (lambda x: x.bfloat16().exp(), "not in fp32"),
        (lambda x: x.topk(1), "a sort"),
        (lambda x: x.gather(1, torch.zeros(1, 1, dtype=torch.long)), "mixed"),
        (lambda x: x.index_select(0, x.new_zeros(0, dtype=torch.long)), "negative or empty"),
        (lambda x: x.sum().item(), "leaves the device"),
    ],
)
def test_the_recorder_notices(breach, rule, monkeypatch):
    plain = reductions.plain
    monkeypatch.setattr(reductions, "plain", lambda x, *rest: (breach(x), plain(x, *rest))[1])
    toy = Toy(fused=False)
    with Recorder() as recorder:
        toy.step([whole("a", 9, 2)])
    assert any(rule in noted for noted in recorder.breaches)


def test_only_the_plugin_folder_imports_vllm_or_the_bridge():
    root = Path(vllm_gaudi_logprobs.__file__).parent
    for path in root.rglob("*.py"):
        imported = set()
        for node in ast.walk(ast.parse(path.read_text())):
            if isinstance(node, ast.Import):
                imported |= {alias.name.split(".")[0] for alias in node.names}
            elif isinstance(node, ast.ImportFrom) and not node.level:
                imported.add(node.module.split(".")[0])
        if path.parent.name != "plugin":
            assert not imported & {"vllm", "vllm_gaudi", "habana_frameworks"}, path
        if path.name in ("layout.py", "settings.py", "compat.py"):
            assert "torch" not in imported, path
