"""Which heads may be scored shard by shard, with vLLM's own logits processor."""

import sys
import threading
from concurrent.futures import ThreadPoolExecutor
from types import SimpleNamespace

import pytest
import torch
from vllm.config import DeviceConfig, VllmConfig, set_current_vllm_config
from vllm.model_executor.layers.logits_processor import LogitsProcessor

from tests.support.groups import ThreadGroup
from vllm_gaudi_logprobs.plugin.core.worker import heads
from vllm_gaudi_logprobs.scoring.device import Alone, Execution
from vllm_gaudi_logprobs.scoring.warmup import Probe

VOCAB, SHARD = 100, 64
RANDOM = torch.Generator().manual_seed(0)
WEIGHT, BIAS, HIDDEN = (torch.randn(s, generator=RANDOM) for s in [(128, 8), (128,), (4, 8)])
PROBE = Probe(8, torch.float32, torch.device("cpu"))


class Model(torch.nn.Module):
    def __init__(self, rank, before=lambda x: x, after=lambda x: x, **head):
        super().__init__()
        self.before, self.after = before, after
        with set_current_vllm_config(VllmConfig(device_config=DeviceConfig("cpu"))):
            self.processor = LogitsProcessor(VOCAB, scale=0.5, soft_cap=3.0)
        self.bias = BIAS.split(SHARD)[rank]
        weight = WEIGHT.split(SHARD)[rank]
        self.lm_head = SimpleNamespace(
            quant_method=SimpleNamespace(apply=lambda layer, x, bias: x @ weight.T + bias),
            **{
                "tp_size": 2,
                "num_embeddings_per_partition": SHARD,
                "num_added_embeddings": 0,
                **head,
            },
        )

    def compute_logits(self, hidden):
        return self.after(self.processor(self.lm_head, self.before(hidden), self.bias))


def logits(offset=0):
    return (((HIDDEN + offset) @ WEIGHT.T + BIAS)[:, :VOCAB] / 3).tanh() * 3 * 0.5


def shard_of(model, rank):
    return heads.shard_head(heads.trace(model), VOCAB, SimpleNamespace(rank=rank, size=2))


def test_shards_carry_the_bias_cap_and_scale_but_no_padding():
    shards = [shard_of(Model(rank), rank).project(HIDDEN, None) for rank in range(2)]
    torch.testing.assert_close(torch.cat(shards, 1), logits())


@pytest.mark.parametrize(
    "oddity",
    [
        {"before": lambda hidden: hidden / 2},
        {"after": lambda logits: logits.clamp_(max=1e9)},  # changes no logit of any probe
        {"after": lambda logits: None},
        {"tp_size": 1},
        {"num_added_embeddings": 4},
        {"num_embeddings_per_partition": 128},  # the second shard is all padding
    ],
)
def test_any_other_head_is_gathered(oddity):
    model = Model(0, **oddity)
    assert shard_of(model, 0) is None
    assert "forward" not in vars(model.processor)


def test_the_vocabulary_is_as_wide_as_the_logits():
    model = SimpleNamespace(compute_logits=lambda hidden: hidden @ WEIGHT.T)
    assert heads.whole_head(model, PROBE, 130, Alone(), Execution()).vocab_size == 128


def test_a_tiles_lora_mask_is_in_force_only_while_it_is_projected(monkeypatch):
    masks = ["the runner's"]
    holder = SimpleNamespace(getLoraMask=lambda: masks[-1], setLoraMask=masks.append)
    monkeypatch.setitem(sys.modules, "vllm_gaudi.extension.ops", SimpleNamespace(LoraMask=holder))
    model = SimpleNamespace(compute_logits=lambda hidden: (masks[-1], 1 / hidden))
    project = heads.whole_head(model, None, VOCAB, Alone(), Execution()).project
    assert (project(1, "the tile's"), masks[-1]) == (("the tile's", 1), "the runner's")
    with pytest.raises(ZeroDivisionError):
        project(0, "the tile's")
    assert masks[-1] == "the runner's"


def test_a_vllm_with_another_way_to_gather_is_still_served(monkeypatch):
    monkeypatch.delattr(LogitsProcessor, "_gather_logits")
    model = Model(0)
    model.compute_logits = lambda hidden: hidden @ WEIGHT.T
    head = heads.whole_head(model, None, VOCAB, SimpleNamespace(size=2), Execution())
    assert torch.equal(head.project(HIDDEN, None), HIDDEN @ WEIGHT.T)


@pytest.mark.parametrize("fault", ["before", "lazily", "after"])
def test_gathering_ranks_stay_in_step_when_one_raises(fault, monkeypatch):
    """Each rank is a thread. In the second of three tiles, the second rank raises."""
    posted, barrier, mine = [None] * 2, threading.Barrier(2), threading.local()

    monkeypatch.setattr(LogitsProcessor, "_gather_logits", lambda _, x: mine.group.all_gather(x, 1))
    stages = {
        stage: lambda value=None, stage=stage: 1 / 0 if mine.fault == stage else value
        for stage in ("before", "lazily", "after")
    }
    models = [Model(rank, stages["before"], stages["after"]) for rank in range(2)]

    def run(rank):
        mine.group, mine.fault = ThreadGroup(rank, posted, barrier), None
        head = heads.whole_head(models[rank], PROBE, VOCAB, mine.group, Execution(stages["lazily"]))
        outcomes = []
        for tile in range(3):
            mine.fault = fault if (rank, tile) == (1, 1) else None
            try:
                got = head.project(HIDDEN + tile, None)
                outcomes.append(torch.allclose(got, logits(tile), atol=1e-5))
            except (RuntimeError, ZeroDivisionError) as error:
                outcomes.append(str(error))
        return outcomes

    with ThreadPoolExecutor(2) as pool:
        first, second = pool.map(run, range(2))
    assert first == [True, fault == "after" or "the head raised an exception on another rank", True]
    assert second == [True, "division by zero", True]
    assert not any("_gather_logits" in vars(model.processor) for model in models)
