"""Both reductions against fp64, whole and in shards."""

import itertools
import math
import threading
from concurrent.futures import ThreadPoolExecutor
from types import SimpleNamespace

import pytest
import torch

from tests.support.groups import ThreadGroup
from vllm_gaudi_logprobs.scoring import reductions
from vllm_gaudi_logprobs.scoring.device import Execution
from vllm_gaudi_logprobs.scoring.layout import Chunk, Span
from vllm_gaudi_logprobs.scoring.params import ScoringParams
from vllm_gaudi_logprobs.scoring.scorer import Head, Scorer
from vllm_gaudi_logprobs.scoring.shapes import Columns
from vllm_gaudi_logprobs.scoring.tiles import Inputs, Tile

ROWS = 16


def score(logits, targets, k, reduce=reductions.fused, shards=1, raw=False, project=None, **ask):
    """The logits stand in for the hidden states, and each rank's head cuts its shard from them."""
    vocab = logits.shape[1]
    size = vocab if shards == 1 else -(-vocab // (8 * shards)) * 8
    chunk = Chunk("a", [0, *targets], ScoringParams(k, **ask), 0, ROWS)
    columns = Columns(k, "chosen" in ask)
    tile = Tile([Span(chunk, range(ROWS), 0, 0)], Inputs(logits, None), ROWS, columns)
    posted, barrier = [None] * shards, threading.Barrier(shards)

    def run(rank):
        def cut(hidden, mask):
            return (project(rank, hidden) if project else hidden)[:, rank * size :][:, :size]

        head = Head(cut, vocab, ThreadGroup(rank, posted, barrier), size if shards > 1 else None)
        scorer = Scorer(head, reduce, Execution())
        summaries = scorer.launch(tile)
        return None if summaries is None else scorer.read(tile, summaries, raw)

    with ThreadPoolExecutor(shards) as pool:
        others = pool.map(run, range(1, shards))
        rows = run(0)  # in this thread, since Inductor's kernels can crash in another
    assert all((other is None) == (rows is None) for other in others)
    if rows is None:
        return None
    ids, scores, ranks, chosen, entropy = map(torch.from_numpy, rows)
    parts = {"target": scores[:, 0], "top": scores[:, 1:], "top_ids": ids[:, 1:]}
    return SimpleNamespace(**parts, rank=ranks[:, 0], chosen=chosen, entropy=entropy)


def logits_of(kind, vocab, dtype):
    random = torch.Generator().manual_seed(vocab)
    logits = torch.randn(ROWS, vocab, generator=random) * 3
    if kind == "offset":
        logits += 1e4
    elif kind == "peaked":
        logits[:, vocab // 3] = 25
    elif kind == "masked":  # also whole blocks and whole shards
        logits[torch.rand(ROWS, vocab, generator=random) < 0.5] = -math.inf
        logits[::2, : vocab * 2 // 3] = -math.inf
        logits[:, -1] = 0
    elif kind == "ties":
        logits = logits.round()
    elif kind == "bunched":  # the whole top k in one block and the tail
        logits[:, :10] += 20
        logits[:, -10:] += 20
    targets = torch.randint(vocab, (ROWS,), generator=random).tolist()
    return logits.to(dtype), [0, vocab - 1, int(logits[2].argmax()), *targets[3:]]


def error(scores, logits, targets):
    exact = logits.double().log_softmax(-1)
    got = torch.cat([scores.target[:, None], scores.top], 1)
    wanted = exact.gather(1, torch.cat([torch.tensor(targets)[:, None], scores.top_ids], 1))
    return (got - wanted).where(got != wanted, 0).abs().max().item()


def assert_exact(scores, logits, targets, k):
    target = logits.gather(1, torch.tensor(targets)[:, None])
    assert scores.rank.tolist() == (logits >= target).sum(-1).tolist()
    assert torch.equal(logits.gather(1, scores.top_ids.long()), logits.topk(k).values)
    assert (scores.top_ids.sort().values.diff() > 0).all()
    assert (scores.top == scores.target[:, None])[
        scores.top_ids == torch.tensor(targets)[:, None]
    ].all()
    plain = score(logits, targets, k, reductions.plain)
    assert error(plain, logits, targets) < 1e-3
    assert error(scores, logits, targets) <= error(plain, logits, targets) + 1e-5


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
@pytest.mark.parametrize("kind", ["normal", "offset", "peaked", "masked", "ties", "bunched"])
@pytest.mark.parametrize("vocab", [97, 128, 1021, 50257])
@pytest.mark.parametrize("shards", [1, 3])
def test_fused_is_as_exact_as_plain(shards, vocab, kind, dtype):
    logits, targets = logits_of(kind, vocab, dtype)
    for k in (0, 1, 16):
        assert_exact(score(logits, targets, k, shards=shards), logits, targets, k)


def assert_exact_extras(logits, targets, raw=False, **options):
    scaled = logits.double() / options.get("temperature", 1)
    chosen = torch.randint(logits.shape[1], (ROWS, 8), generator=torch.Generator().manual_seed(0))
    chosen[:, 0], chosen[::2, 5:] = torch.tensor(targets), -1
    scores = score(logits, targets, 8, chosen=chosen.int().numpy(), raw=raw, **options)
    exact = scaled if raw else scaled.log_softmax(-1)
    expected = exact.gather(1, chosen.clamp(min=0)).where(chosen >= 0, -math.inf)
    # The plain scorer is torch's own fp32 log-softmax, whose sum drops small terms beside a
    # large one. The fused scorer sums block by block. `rtol` is fp32's own rounding.
    is_plain = options.get("reduce") is reductions.plain
    close = {"atol": 1e-3 if is_plain else 2e-5, "rtol": 3e-7}
    torch.testing.assert_close(scores.chosen.double(), expected, **close)
    torch.testing.assert_close(scores.top.double(), exact.topk(8).values, **close)
    entropy = torch.special.entr(scaled.softmax(-1)).sum(-1, keepdim=True)
    torch.testing.assert_close(scores.entropy.double(), entropy, **close)
    assert torch.equal(scores.chosen[:, 0], scores.target)
    without = score(logits, targets, 8, raw=raw, **options)
    for name in ("target", "rank", "top", "top_ids"):
        assert torch.equal(getattr(scores, name), getattr(without, name))


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
@pytest.mark.parametrize("kind", ["normal", "offset", "peaked", "masked", "ties"])
@pytest.mark.parametrize("vocab", [97, 1021, 50257])
def test_entropy_and_chosen_ids_are_exact_and_change_nothing_else(vocab, kind, dtype):
    logits, targets = logits_of(kind, vocab, dtype)
    assert_exact_extras(logits, targets, reduce=reductions.plain)
    assert_exact_extras(logits, targets)
    assert_exact_extras(logits, targets, shards=3)
    assert_exact_extras(logits, targets, shards=2, raw=True)


def test_so_are_they_under_inductor():
    reduce = reductions.compiled_fused("inductor")
    for kind, temperature in itertools.product(("normal", "masked"), (1, 0.05, 2)):
        logits, targets = logits_of(kind, 50257, torch.float32)
        assert_exact_extras(logits, targets, reduce=reduce, temperature=temperature)


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
@pytest.mark.parametrize("kind", ["normal", "offset", "peaked", "masked", "ties"])
@pytest.mark.parametrize("temperature", [0.001, 0.7, 2, 1000])
def test_a_temperature_divides_the_logits(temperature, kind, dtype):
    logits, targets = logits_of(kind, 1021, dtype)
    for options in ({"reduce": reductions.plain}, {}, {"shards": 3}, {"shards": 2, "raw": True}):
        assert_exact_extras(logits, targets, temperature=temperature, **options)
    heated, usual = (score(logits, targets, 8, temperature=t) for t in (temperature, 1))
    assert torch.equal(heated.rank, usual.rank) and torch.equal(heated.top_ids, usual.top_ids)


@pytest.mark.parametrize(("reduce", "shards"), [(reductions.plain, 1), (reductions.fused, 3)])
def test_a_temperature_beyond_fp32_gives_its_limit_and_no_nan(reduce, shards):
    logits, targets = logits_of("masked", 1021, torch.float32)
    options = {"reduce": reduce, "shards": shards, "chosen": torch.zeros(ROWS, 2).int().numpy()}
    cold, hot = (score(logits, targets, 2, temperature=t, **options) for t in (5e-324, 1e308))
    assert cold.rank.all() and hot.rank.all()
    assert (cold.top.exp() == torch.tensor([1, 0])).all() and (cold.entropy == 0).all()
    uniform = logits.isfinite().sum(-1, keepdim=True).log()
    torch.testing.assert_close(hot.entropy, uniform)
    torch.testing.assert_close(hot.top, -uniform.expand(-1, 2))


@pytest.mark.parametrize("k", [1, 20])
def test_so_is_what_inductor_makes_of_it(k):
    reduce = reductions.compiled_fused("inductor")
    for kind in ("normal", "offset", "peaked", "masked", "ties", "bunched"):
        logits, targets = logits_of(kind, 50257, torch.float32)
        assert_exact(score(logits, targets, k, reduce), logits, targets, k)


def test_each_of_many_shapes_compiles_once():
    graphs = []
    reduce = reductions.compiled_fused(lambda graph, inputs: graphs.append(graph) or graph.forward)
    for scale in (1.0, 0.5):
        for rows in range(1, 13):  # more than Dynamo's limit for one function
            reduce(torch.zeros(rows, 128), torch.zeros(rows, 1), torch.full((rows, 1), scale), 0)
    assert len(graphs) == 12


@pytest.mark.parametrize("shards", [1, 2])
@pytest.mark.parametrize("raw", [False, True])
def test_a_target_beyond_the_logits_scores_minus_infinity(shards, raw):
    logits, targets = logits_of("normal", 1021, torch.float32)
    targets[:3] = [1021, 10**6, -1]
    scores = score(logits, targets, 1, shards=shards, raw=raw)
    assert scores.target[:3].tolist() == [-math.inf] * 3
    assert scores.rank[:3].tolist() == [1021] * 3
    assert scores.target[3:].isfinite().all() and scores.top.isfinite().all()


@pytest.mark.parametrize("raw", [False, True])
@pytest.mark.parametrize("poison", [math.nan, math.inf])
@pytest.mark.parametrize(("reduce", "shards"), [(reductions.plain, 1), (reductions.fused, 2)])
def test_one_bad_logit_spoils_its_row_alone(reduce, shards, poison, raw):
    logits, targets = logits_of("normal", 1021, torch.float32)
    logits[5, 700] = poison
    scores = score(logits, targets, 0, reduce, shards, raw)
    assert (scores.rank == 0).nonzero().flatten().tolist() == [5]


@pytest.mark.parametrize("reduce", [reductions.plain, reductions.fused])
def test_nan_is_found_on_a_device_whose_max_skips_it(reduce, monkeypatch):
    amax, lowest = torch.Tensor.amax, torch.finfo().min
    monkeypatch.setattr(
        torch.Tensor, "amax", lambda x, *a, **kw: amax(x.nan_to_num(lowest), *a, **kw)
    )
    logits, targets = logits_of("normal", 1021, torch.float32)
    logits[5, 700] = math.nan
    assert score(logits, targets, 0, reduce, raw=True).rank[5] == 0


def test_a_rank_that_raises_makes_all_give_the_tile_up(logged):
    def project(rank, logits):
        if rank == 1:
            raise RuntimeError("out of device memory")
        return logits

    logits, targets = logits_of("normal", 1021, torch.float32)
    assert score(logits, targets, 8, shards=2, project=project) is None
    assert "out of device memory" in logged.text
