import pytest
import torch
import vllm
from vllm import SamplingParams

from tests.engine.loop import Loop
from tests.support.arrays import ask_for, rows_of_output
from tests.support.checks import FP32, assert_positions, assert_rows, assert_spoiled
from tests.support.models import prompt_of
from vllm_gaudi_logprobs.plugin.wire import extra_args, results

PROMPT, OTHER = prompt_of(100), prompt_of(20)
NATIVE = pytest.mark.skipif(
    "prompt_logprob_start" not in SamplingParams.__struct_fields__,
    reason="this vLLM has no prompt_logprob_start",
)
IS_0_33 = vllm.__version__.startswith("0.33.")  # its start is for the chosen ids alone


@pytest.fixture(params=["sync", "async"])
def loop(request, register, llama):
    register()
    return Loop(llama, is_async=request.param == "async")


def assert_right(llama, output, prompt, k):
    assert output.outputs[0].finish_reason == "length"
    assert_positions(output.prompt_logprobs, prompt, llama.reference(prompt), k, FP32)


def assert_only_a_failed(loop, llama, cause):
    done = loop.run()
    assert (done["a"].outputs[0].finish_reason, list(done["a"].outputs[0].token_ids)) == (
        "error",
        [],
    )
    assert cause in done["a"].outputs[0].stop_reason
    (sent,) = loop.sent["a"]
    assert_spoiled(sent.new_prompt_logprobs_tensors, PROMPT)
    assert_right(llama, done["b"], OTHER, 1)
    assert not loop.scheduler.requests


@pytest.mark.parametrize("max_tokens", [1, 5])
def test_nan_ends_that_request_with_an_error(loop, llama, max_tokens, logged):
    def poison(module, args, output):
        return output.where(args[0][..., None] != PROMPT[50], torch.nan)

    with llama.model.get_input_embeddings().register_forward_hook(poison):
        loop.add("a", PROMPT, 2, max_tokens, logprobs=1)
        loop.add("b", OTHER, 1)
        assert_only_a_failed(loop, llama, "NaN")
    assert "request 'a' gets no prompt logprobs: its scores are NaN" in logged.text
    loop.add("a", PROMPT, 2)
    assert_right(llama, loop.run()["a"], PROMPT, 2)


def test_so_does_a_token_without_a_result(loop, llama, monkeypatch, logged):
    step = loop.runner.step

    def lose_a(scheduler_output):
        output = step(scheduler_output)
        output.prompt_logprobs_dict.pop("a", None)
        return output

    monkeypatch.setattr(loop.runner, "step", lose_a)
    loop.add("a", PROMPT, 2)
    loop.add("b", OTHER, 1)
    assert_only_a_failed(loop, llama, "first token without them")
    assert "returned its first token without them" in logged.text


def test_a_prefix_that_an_unscored_request_cached_is_computed_again(loop, llama):
    loop.add("first", PROMPT, None)
    loop.run()
    loop.add("hit", PROMPT, None)
    loop.add("a", PROMPT, 2, skip_reading_prefix_cache=False)
    done = loop.run()
    assert done["hit"].num_cached_tokens > 0
    assert_right(llama, done["a"], PROMPT, 2)


@pytest.mark.parametrize(("steps", "max_tokens"), [(1, 5), (2, 5), (3, 5), (2, 1)])
def test_a_cache_reset_that_discards_a_token_in_flight(loop, llama, steps, max_tokens):
    """A request with one token to sample hangs if the runner keeps the discarded one's place."""
    loop.add("a", PROMPT, 2, max_tokens=max_tokens)
    for _ in range(steps):
        loop.step()
    loop.reset()
    assert_right(llama, loop.run()["a"], PROMPT, 2)


@pytest.mark.parametrize("fault", ["structured output", "drafts"])
def test_no_token_comes_in_mid_prompt(register, llama, fault):
    register()
    loop = Loop(llama)
    loop.runner.speculative_config = fault == "drafts"
    step = loop.runner.step
    loop.runner.step = lambda output: step(output, None if fault == "drafts" else object())
    loop.runner.use_structured_output = fault != "drafts"
    loop.add("a", PROMPT, 2)
    loop.step()
    batch = loop.runner.input_batch
    assert (loop.sent["a"], loop.runner.requests["a"].output_token_ids) == ([], [])
    assert batch.num_tokens == batch.num_tokens_no_spec == [100]
    assert_right(llama, loop.run()["a"], PROMPT, 2)


@pytest.mark.parametrize("options", [{"k": 3}, {"start": 70, "m": 5}, {"k": 1000, "entropy": True}])
def test_arrays(loop, llama, options):
    loop.add("a", PROMPT, ask := ask_for(100, **options))
    output = loop.run()["a"]
    assert output.prompt_logprobs is None
    assert_rows(rows_of_output(output), PROMPT, llama.reference(PROMPT), ask)


def test_a_host_too_full_to_send_a_result_fails_that_request(loop, llama, monkeypatch):
    monkeypatch.setattr(results, "pack", lambda rows: bytes(2**60))
    loop.add("a", PROMPT, ask_for(100))
    loop.add("b", OTHER, 1)
    assert "than the host can allocate" in loop.run()["a"].outputs[0].stop_reason
    assert_right(llama, loop.done["b"], OTHER, 1)


@pytest.mark.parametrize("value", ["text", 5, [1], {"k": 1}])
def test_a_client_cannot_ask_for_arrays_through_extra_args(loop, value):
    loop.add("a", OTHER, None, extra_args={extra_args.KEY: value})
    assert loop.run()["a"].kv_transfer_params is None


def test_an_id_used_again_at_once_starts_afresh(register, llama):
    register()
    loop = Loop(llama)
    loop.add("a", PROMPT, 5)
    loop.step()
    loop.abort("a")
    loop.add("a", OTHER, 1)
    assert_right(llama, loop.run()["a"], OTHER, 1)


def test_the_whole_vocabulary(loop, llama):
    loop.add("a", OTHER, -1)
    assert_right(llama, loop.run()["a"], OTHER, 1000)


@NATIVE
@pytest.mark.skipif(IS_0_33, reason="this vLLM wants chosen ids with a start")
@pytest.mark.parametrize("start", [0, 1, 63, 64, 98])
def test_prompt_logprob_start(loop, llama, start):
    loop.add("first", PROMPT, 0)
    loop.run()
    loop.add("a", PROMPT, 2, prompt_logprob_start=start, skip_reading_prefix_cache=False)
    positions = loop.run()["a"].prompt_logprobs
    assert positions[:start] == [None] * start
    assert_positions(positions[start:], PROMPT[start:], llama.reference(PROMPT)[start:], 2, FP32)


@NATIVE
@pytest.mark.parametrize("k", [None, 2])
@pytest.mark.parametrize("start", [0, 70])
def test_prompt_logprob_token_ids(loop, llama, start, k):
    ids, reference = ask_for(100, start=start, m=3).chosen, llama.reference(PROMPT)
    loop.add("a", PROMPT, k, prompt_logprob_start=start, prompt_logprob_token_ids=ids.tolist())
    output = loop.run()["a"]
    ids = torch.tensor(ids).long()
    expected = reference[start:].gather(1, ids.clamp(min=0)).where(ids >= 0, -torch.inf)
    torch.testing.assert_close(
        torch.tensor(output.prompt_token_id_logprobs), expected, atol=FP32, rtol=0
    )
    if k is None:
        assert output.prompt_logprobs is None
    else:
        start = 0 if IS_0_33 else start
        assert_positions(output.prompt_logprobs[start:], PROMPT[start:], reference[start:], k, FP32)


def test_a_result_too_large_for_the_host_is_refused_before_it_is_scheduled(register, llama):
    from vllm.exceptions import VLLMValidationError

    register(MAX_HOST_MB="1")
    loop = Loop(llama)
    with pytest.raises(ValueError, match=r"needs 1\.5 MiB .*_MAX_HOST_MB is 1\.") as refusal:
        loop.add("a", prompt_of(200), -1)
    assert isinstance(refusal.value, VLLMValidationError)  # what the server turns into HTTP 400
    with pytest.raises(ValueError, match=r"n=2 needs 1\.5 MiB"):
        loop.add("a", PROMPT, -1, n=2)
    assert not loop.scheduler.requests
    loop.add("b", prompt_of(200), None)
    loop.add("c", PROMPT, -1)
    assert list(loop.run()) == ["b", "c"]


def test_an_allowed_id_beyond_the_logits_is_refused(loop):
    with pytest.raises(Exception, match="allowed_token_ids"):  # the tokenizer has this id
        loop.add("a", PROMPT, 0, allowed_token_ids=[5, 1003])


def test_a_negative_token_id_is_refused(loop):
    with pytest.raises(Exception, match="oken id -3"):  # later releases refuse it themselves
        loop.add("a", [5, -3, 5], 0)
