import ast
import importlib.util
import random
import weakref
from dataclasses import replace
from pathlib import Path

import pytest
import torch

import vllm_gaudi_logprobs
from tests.core.toy import HIDDEN, Toy, whole
from tests.support.arrays import ask_for
from tests.support.recorder import Recorder
from vllm_gaudi_logprobs.scoring import reductions, warmup


@pytest.mark.parametrize("scorer", ["plain", "auto"])
def test_no_rule_is_broken_and_no_shape_is_new_after_warm_up(scorer):
    toy, choose = Toy(fused=False, dtype=torch.bfloat16, extras=True), random.Random(0)
    with Recorder() as warm:
        for width in range(128, 1025, 128):
            output = torch.zeros(1, width, HIDDEN, dtype=torch.bfloat16)
            warmup.rehearse_selection(toy.shapes, toy.execution, output, None)
        toy.check(scorer=scorer)
    assert bool(toy.pipeline.fused) == (scorer == "auto")

    def request(name):
        n, k = choose.randint(2, choose.choice([40, 1024])), choose.randint(0, 20)
        extras = ask_for(
            n, k, choose.randrange(n - 1), choose.randint(0, 20), choose.random() < 0.5
        )
        extras = replace(extras, temperature=choose.uniform(0.1, 3))
        return whole(name, n, choose.choice([k, k, extras]))

    with Recorder() as live:
        for _ in range(60):
            toy.step(*([request(str(i))] for i in range(choose.randint(1, 4))))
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
        toy.step([whole("a", 1100, 4096)])
    assert "".join(transfer[0] for transfer in recorder.transfers) == "d" + "uuuud" * 3


def test_a_step_in_which_nobody_asks_touches_no_tensor():
    toy = Toy(settle=lambda: pytest.fail("a device call"))
    with Recorder() as recorder:
        assert toy.step([whole("a", 40, None)]) == {}
    assert recorder.ops == recorder.transfers == []


@pytest.mark.parametrize("fused", [False, True])
def test_lazy_graphs_end_after_each_selection_and_tile_with_no_logits_alive(fused):
    events, made = [], []
    toy = Toy(
        fused=fused, settle=lambda: events.append(f"mark {sum(r() is not None for r in made)}")
    )

    def project(hidden, mask):
        logits = Toy.project(toy, hidden, mask)
        events.append("tile")
        made.append(weakref.ref(logits))
        return logits

    toy.project = project
    toy.step([whole("a", 600, 2)])
    assert " ".join(events).count("mark 0 tile mark 0") == 2 and "mark 1" not in events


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


def imports_of(path, root):
    """Absolute names, also of relative imports and of those inside functions."""
    package = ".".join(path.relative_to(root.parent).parts[:-1])
    for node in ast.walk(ast.parse(path.read_text())):
        if isinstance(node, ast.Import):
            yield from (alias.name for alias in node.names)
        elif isinstance(node, ast.ImportFrom):
            module = importlib.util.resolve_name("." * node.level + (node.module or ""), package)
            yield from (f"{module}.{alias.name}" for alias in node.names)


HOSTS, OURS = ("vllm.", "vllm_gaudi.", "habana_frameworks."), "vllm_gaudi_logprobs."
FORBIDDEN = {
    "*.py": ("vllm.", "vllm_gaudi.", f"{OURS}cli.doctor"),
    "scoring/*.py": (*HOSTS, f"{OURS}plugin.", f"{OURS}cli.", f"{OURS}hpu."),
    "cli/**/*.py": HOSTS,
    "plugin/**/*.py": ("habana_frameworks.", f"{OURS}cli."),
}


@pytest.mark.parametrize("pattern", FORBIDDEN)
def test_the_import_boundaries(pattern):
    root = Path(vllm_gaudi_logprobs.__file__).parent
    imports = [(path.name, name) for path in root.glob(pattern) for name in imports_of(path, root)]
    assert any(name.startswith(OURS) for _, name in imports)
    assert [pair for pair in imports if f"{pair[1]}.".startswith(FORBIDDEN[pattern])] == []
