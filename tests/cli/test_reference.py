"""The transformers reference: its attention, its memory, and FP8 checkpoints."""

import pytest

from tests.cli import oracle
from tests.cli.fake_server import FakeServer
from tests.support.models import Checkpoint
from vllm_gaudi_logprobs.cli import text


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
