"""The `openai` client against a server with each kind of scheduling."""

import openai
import pytest

from tests.runner.server import POISON, poisoned
from tests.support.checks import BF16, assert_positions
from tests.support.models import prompt_of

PROMPT = prompt_of(600)
AS_IDS = {"return_tokens_as_token_ids": True}


@pytest.fixture(scope="module", params=["--async-scheduling", "--no-async-scheduling"])
def server(request, llama):
    with poisoned(llama.path, request.param, VLLM_HPU_PROMPT_LOGPROBS_MAX_HOST_MB="2") as server:
        yield server


@pytest.fixture
def client(server):
    return openai.OpenAI(base_url=f"{server.url}/v1", api_key="unused", max_retries=0)


def echo(client, model, prompt, stream=False, **options):
    """The token logprobs of each choice."""
    answer = client.completions.create(
        model=model.path,
        prompt=prompt,
        echo=True,
        logprobs=2,
        stream=stream,
        extra_body=AS_IDS,
        **options,
    )
    found = {}
    for part in answer if stream else [answer]:
        for choice in part.choices:
            found.setdefault(choice.index, []).extend(choice.logprobs.token_logprobs)
    return list(found.values())


def assert_echoed(scores, model, prompt, sampled):
    expected = model.reference(prompt)[range(len(prompt) - 1), prompt[1:]].tolist()
    assert len(scores) == len(prompt) + sampled and scores[0] is None
    assert scores[1 : len(prompt)] == pytest.approx(expected, abs=BF16)


@pytest.mark.parametrize("stream", [False, True])
@pytest.mark.parametrize("max_tokens", [0, 3])
def test_echo(client, llama, max_tokens, stream):
    (scores,) = echo(client, llama, PROMPT, stream, max_tokens=max_tokens, temperature=0)
    assert_echoed(scores, llama, PROMPT, max_tokens)


def test_echo_with_several_samples(client, llama):
    choices = echo(client, llama, PROMPT, n=3, max_tokens=1)
    assert len(choices) == 3
    for scores in choices:
        assert_echoed(scores, llama, PROMPT, 1)


def test_chat(client, llama):
    answer = client.chat.completions.create(
        model=llama.path,
        messages=[{"role": "user", "content": "How long is a piece of string? " * 12}],
        max_tokens=2,
        extra_body={"prompt_logprobs": 3, "return_token_ids": True},
    )
    prompt = answer.prompt_token_ids
    assert len(prompt) > 256
    assert_positions(answer.prompt_logprobs, prompt, llama.reference(prompt), 3)


def test_a_failed_request_gets_http_500_or_an_error_event(client, server, llama):
    bad = [*PROMPT[:300], POISON, *PROMPT[300:]]
    assert server.post(prompt=bad, prompt_logprobs=1).status_code == 500
    with pytest.raises(openai.InternalServerError):
        echo(client, llama, bad, max_tokens=0)
    with pytest.raises(openai.APIError, match="NaN") as failure:
        echo(client, llama, bad, stream=True, max_tokens=3)
    assert not isinstance(failure.value, openai.APIStatusError)  # it came on the stream
    assert server.log.count("gets no prompt logprobs: its scores are NaN") == 1
    assert_echoed(echo(client, llama, PROMPT, max_tokens=0)[0], llama, PROMPT, 0)


def test_an_oversized_result_gets_http_400(server):
    answer = server.post(prompt=PROMPT, prompt_logprobs=-1)
    assert answer.status_code == 400
    assert "4.6 MiB" in answer.text and "VLLM_HPU_PROMPT_LOGPROBS_MAX_HOST_MB" in answer.text
    assert server.post(prompt=PROMPT[:9], prompt_logprobs=-1).ok
