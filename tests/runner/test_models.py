"""Kinds of model that take their own path through the runner."""

import functools

import pytest

from tests.runner import checkpoints
from tests.runner.checkpoints import SIBLINGS, Llava, picture
from tests.runner.environment import STOCK, VLLM
from tests.runner.events import add, limit_chunks
from tests.runner.harness import Engine
from tests.support.checks import BF16
from tests.support.models import prompt_of
from vllm_gaudi_logprobs import settings

REQUESTS = [(prompt_of(31), 0), (prompt_of(600), 20), (prompt_of(50), None), (prompt_of(300), 1)]


def cached_tokens_of_a_second_prompt(engine):
    first, second = SIBLINGS
    assert engine.score((first, 2), max_tokens=1)["r0"].num_cached_tokens == 0
    return engine.score((second, 2), (prompt_of(20), None), max_tokens=1)["r0"].num_cached_tokens


def test_mixture_of_experts(tmp_path):
    with Engine(checkpoints.mixture_of_experts(tmp_path)) as engine:
        engine.score(*REQUESTS)
        assert cached_tokens_of_a_second_prompt(engine) == 384


def test_a_hybrid_model(tmp_path):
    with Engine(checkpoints.hybrid(tmp_path), enable_prefix_caching=True) as engine:
        engine.score(*REQUESTS)


@pytest.fixture(scope="class")
def eagle(llama, tmp_path_factory):
    config = checkpoints.eagle_config(llama, tmp_path_factory.mktemp("eagle"))
    with Engine(llama, speculative_config=config) as engine:
        yield engine


class TestEagle:
    def test_chunks_beside_drafts(self, eagle):
        done = eagle.score(*REQUESTS, max_tokens=8)
        assert done.schedule[1] == {"r0": (31, 3), "r1": (225, 253)}  # a token and two drafts
        for output in done.values():
            eagle.assert_greedy(output, 8)

    def test_reuse(self, eagle):
        """Before 0.33, vLLM computes the last shared block again, for the draft model's sake."""
        assert cached_tokens_of_a_second_prompt(eagle) == (256 if VLLM < (0, 33) else 384)

    def test_a_chunk_in_mid_prompt_ahead_of_a_whole_prompt(self, eagle):
        long, short = add("long", prompt_of(300, 1), 1), add("short", prompt_of(40), 1)
        done = eagle.play(limit_chunks(128), long, short)
        assert done.schedule[0] == {"long": (0, 128), "short": (0, 40)}
        for output in done.values():
            eagle.assert_right(output, 1)
            eagle.assert_greedy(output, 2)


def test_eagle_with_batched_prefill(llama, tmp_path):
    batched, config = {"VLLM_PROMPT_BS_BUCKET_MAX": "4"}, checkpoints.eagle_config(llama, tmp_path)
    with Engine(llama, batched, speculative_config=config) as engine:
        done = engine.score((prompt_of(30), 1), (prompt_of(40), 2), max_tokens=4)
        assert done.schedule[:2] == [{"r0": (0, 30), "r1": (0, 40)}, {"r0": (30, 3), "r1": (40, 3)}]
        for output in done.values():
            engine.assert_greedy(output, 4)
    without = batched | {settings.WORKAROUNDS_OFF: "batched_prefill_stops_lora_and_eagle"}
    bare = Engine(llama, without, speculative_config=config)
    with bare, pytest.raises(RuntimeError, match="shape mismatch"):
        bare.score((prompt_of(30), None), (prompt_of(40), None))


def _add_with_image(req_id, prompt, image, k, llm, done):
    from vllm import SamplingParams

    inputs = {"prompt_token_ids": prompt, "multi_modal_data": {"image": image}}
    llm.llm_engine.add_request(req_id, inputs, SamplingParams(prompt_logprobs=k, max_tokens=1))


def add_with_image(req_id, image, k):
    """The image takes positions 200 to 343, across the end of a chunk and of a block."""
    before, after = (prompt_of(length, vocab_size=Llava.IMAGE_TOKEN) for length in (200, 250))
    prompt = [*before, Llava.IMAGE_TOKEN, *after]
    return functools.partial(_add_with_image, req_id, prompt, image, k)


@pytest.fixture(scope="module")
def llava(llama, tmp_path_factory):
    return Llava(llama, tmp_path_factory.mktemp("llava"))


def test_llava(llava):
    def score(image, *beside):
        done = engine.play(*beside, add_with_image("image", image, 2))
        reference = llava.reference(done["image"].prompt_token_ids, image)
        engine.assert_right(done["image"], 2, reference)
        return done, reference

    with Engine(llava) as engine:
        first, reference = score(picture(0), add("text", prompt_of(40), 1))
        assert first.schedule[0] == {"text": (0, 40), "image": (0, 216)}
        engine.assert_right(first["text"], 1)

        other, other_reference = score(picture(1))
        assert other["image"].prompt_token_ids == first["image"].prompt_token_ids
        difference = (reference - other_reference)[200:].abs().amax(-1)
        assert difference.min() > 2 * BF16, "the first image's scores would pass for the second's"
        assert other["image"].num_cached_tokens == 128  # the one block before the image

        again, _ = score(picture(0))
        assert again["image"].num_cached_tokens == 128  # a hit never covers an image


def test_stock_stops_on_llava(llava):
    with Engine(llava, STOCK) as engine:
        assert engine.play(add_with_image("unscored", picture(0), None))["unscored"].finished
        with pytest.raises(RuntimeError, match="same number of dimensions"):
            engine.play(add_with_image("scored", picture(0), 2))
