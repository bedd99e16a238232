"""Every route of a server with each kind of scheduling."""

import base64
import io
import json
import re
import time
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import openai
import pytest
import requests

from tests.runner.environment import ARRAYS, VLLM, examples
from tests.runner.server import POISON, POISONS, VOCAB_SIZE, WITH_TOKEN_ROUTE, poisonable, poisoned
from tests.support.arrays import ask_for, encode, rows_of_answer
from tests.support.checks import BF16, assert_positions, assert_rows
from tests.support.models import prompt_of
from vllm_gaudi_logprobs import Client, settings
from vllm_gaudi_logprobs.scoring.failure import Failure
from vllm_gaudi_logprobs.scoring.params import ScoringParams

pytestmark = pytest.mark.also_on_the_double

PROMPT = prompt_of(600)
AS_IDS = {"return_tokens_as_token_ids": True}
KEY = "a-key"
LIMITS = {settings.MAX_HOST_MB: "2", settings.MAX_ENTRIES: "300000"}


@pytest.fixture(scope="module")
def llama(tmp_path_factory):
    return poisonable(tmp_path_factory.mktemp("llama"))


@pytest.fixture(scope="module", params=["--async-scheduling", "--no-async-scheduling"])
def server(request, llama):
    flags = (request.param, "--api-key", KEY, "--enable-prompt-tokens-details")
    flags += WITH_TOKEN_ROUTE
    with poisoned(llama.path, *flags, **LIMITS, **ARRAYS, VLLM_SERVER_DEV_MODE="1") as server:
        yield server


def post(server, path, timeout=600, **body):
    headers, body = {"Authorization": f"Bearer {KEY}"}, {"model": server.model} | body
    return requests.post(server.url + path, json=body, headers=headers, timeout=timeout)


def metric(server, name):
    """The sum over the series whose name and labels match this pattern."""
    text = requests.get(f"{server.url}/metrics", timeout=60).text
    return sum(map(float, re.findall(rf"^{name}\S* (\S+)$", text, re.MULTILINE)))


@pytest.fixture
def client(server):
    return openai.OpenAI(base_url=f"{server.url}/v1", api_key=KEY, max_retries=0)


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


def bodies(text, ids, k, n=1):
    """By route, for prompts given as text and as ids. Some routes take only the first prompt."""
    chats = [[{"role": "user", "content": content}] for content in text]
    common = {"max_tokens": 2, "n": n}
    return {
        "completions": ("/v1/completions", {"prompt": ids, "prompt_logprobs": k, **common}),
        "echo": ("/v1/completions", {"prompt": ids, "echo": True, "logprobs": k, **common}),
        "chat": ("/v1/chat/completions", {"messages": chats[0], "prompt_logprobs": k, **common}),
        "chat echo": (
            "/v1/chat/completions",
            {"messages": chats[0], "echo": True, "logprobs": True, "top_logprobs": k, **common},
        ),
        "generate": (
            "/inference/v1/generate",
            {"token_ids": ids[0], "sampling_params": {"prompt_logprobs": k, **common}},
        ),
    }


@pytest.mark.parametrize("cause", POISONS)
def test_a_failure_names_its_cause_on_every_route(client, server, llama, cause):
    message, failures = (
        Failure[cause.upper()].message,
        f'gaudi_logprobs_failures_total{{cause="{cause}"',
    )
    before, ids = metric(server, failures), [*PROMPT[:30], POISONS[cause], 5]
    routes = bodies([f"secret <{POISONS[cause]}> text"], [PROMPT[:9], ids], 0)
    routes["generate"][1]["token_ids"] = ids
    for name in ("completions", "echo"):  # a list that generates starts with its first scores
        routes[name][1]["max_tokens"] = 1
    for name, (path, body) in routes.items():
        for stream in (False, True):
            answer = post(server, path, **body, stream=stream)
            assert answer.status_code == 500, name
            assert answer.json()["error"]["message"].startswith(message), name
    # Four of these requests list a sound prompt too. A device error also fails that one if both
    # share a tile, which depends on when each reaches the engine. Every other count is exact.
    assert 0 <= metric(server, failures) - before - 2 * len(routes) <= 4 * (cause == "device")
    assert server.log.count(f"gets no prompt logprobs: {Failure[cause.upper()].value}") >= 1
    assert_echoed(echo(client, llama, PROMPT[:40], max_tokens=0)[0], llama, PROMPT[:40], 0)


def test_a_failure_names_its_request_its_prompt_and_the_first_bad_position(server):
    """The poison reaches its own row first, and that row scores the next token."""
    prompts = [PROMPT[:9], [*PROMPT[:300], POISON, 5, 6], PROMPT[:20]]
    body = {"prompt_logprobs": 0, "max_tokens": 1, "request_id": "mine"}
    message = post(server, "/v1/completions", prompt=prompts, **body).json()["error"]["message"]
    assert message == (
        f"{Failure.NAN.message} The first bad position is 301. That is request 'cmpl-mine-1'. "
        "Its prompt is at index 1 of the list."
    )
    assert "index" not in post(server, "/v1/completions", prompt=prompts[1], **body).text


def test_the_openai_client_raises_on_a_failure(client, llama):
    bad = [*PROMPT[:300], POISON, *PROMPT[300:]]
    with pytest.raises(openai.InternalServerError, match="NaN"):
        echo(client, llama, bad, max_tokens=0, n=2)
    with pytest.raises(openai.InternalServerError, match="NaN"):
        echo(client, llama, bad, stream=True, max_tokens=3)


@pytest.mark.parametrize("stream", [False, True])
def test_too_many_entries_get_http_400_with_nothing_computed(server, stream):
    refusals = 'gaudi_logprobs_refusals_total{cause="max_entries"'
    before = [metric(server, name) for name in ("vllm:prompt_tokens_total", refusals)]
    routes = bodies(["x" * 200], [PROMPT[:200]], 500, n=4)
    # vLLM itself refuses a stream with `prompt_logprobs` above 0.
    cases = [routes[name] for name in routes if not stream or name not in ("completions", "chat")]
    cases.append(bodies([""], [PROMPT[:200]] * 4, 500)["echo"])  # each prompt alone would pass
    for path, body in cases:
        answer = post(server, path, **body, stream=stream)
        assert answer.status_code == 400
        assert settings.MAX_ENTRIES in answer.text
        assert ("/v1/prompt_logprobs" in answer.text) == (VLLM >= (0, 26))
    assert post(server, "/v1/completions", prompt=[1, 2], prompt_logprobs=-1).ok
    after = [metric(server, name) for name in ("vllm:prompt_tokens_total", refusals)]
    assert after == [before[0] + 2, before[1] + len(cases)]


def test_an_oversized_result_gets_http_400(server):
    answer = post(server, "/v1/completions", prompt=PROMPT[:290], prompt_logprobs=-1)
    assert answer.status_code == 400
    assert "2.2 MiB" in answer.text and settings.MAX_HOST_MB in answer.text
    assert metric(server, 'gaudi_logprobs_refusals_total{cause="max_host_mb"') >= 1


def test_tokens_with_the_same_text_keep_the_best_score(server):
    body = {"prompt": "東京 🙂 へようこそ", "max_tokens": 1, "prompt_logprobs": 20}
    (choice,) = post(server, "/v1/completions", **body, echo=True, logprobs=20).json()["choices"]
    collisions = 0
    for by_id, by_text in zip(
        choice["prompt_logprobs"][1:], choice["logprobs"]["top_logprobs"][1:], strict=False
    ):
        rising = sorted(by_id.values(), key=lambda entry: entry["logprob"])
        assert by_text == {entry["decoded_token"]: entry["logprob"] for entry in rising}
        collisions += len(by_id) - len(by_text)
    assert collisions > 10


def test_the_metrics_and_the_usage_count_what_was_reused(server):
    ours = [f"gaudi_logprobs_{n}" for n in ("requests_total", "rows_total", "rows_reused_total")]
    names = [*ours, "vllm:prefix_cache_hits_total", "gaudi_logprobs_cache_bytes"]
    before, body = [metric(server, n) for n in names], {"prompt": prompt_of(300), "max_tokens": 1}
    answers = [post(server, "/v1/completions", **body, prompt_logprobs=1).json() for _ in range(2)]
    assert [a["usage"]["prompt_tokens_details"]["cached_tokens"] for a in answers] == [0, 256]
    assert post(server, "/v1/completions", prompt=[1, 2, 3]).ok
    grown = [metric(server, name) - was for name, was in zip(names, before, strict=True)]
    assert grown == [2, 598, 256, 256, 2 * (128 * 20 + 2048)]
    assert metric(server, r'gaudi_logprobs_active{engine="0",scorer="fused",version="\d') == 1
    assert metric(server, "gaudi_logprobs_active") == 1


@pytest.fixture
def score(server):
    if VLLM < (0, 26):
        pytest.skip("vLLM 0.24 has no endpoint plugins")
    return lambda **body: post(server, "/v1/prompt_logprobs", **body)


@pytest.mark.parametrize("form", [encode, lambda ids: ids.tolist()], ids=["npy", "lists"])
def test_arrays(score, llama, form):
    ask = ask_for(600, 30, 130, 4, entropy=True, temperature=2)
    body = {"prompt": PROMPT, "cache_salt": str(form), "temperature": 2}
    body |= {"prompt_logprobs": 30, "prompt_logprob_start": 130, "entropy": True}
    for cached in (0, 128):
        answer = score(**body, prompt_logprob_token_ids=form(ask.chosen)).json()
        assert_rows(rows_of_answer(answer), PROMPT, llama.reference(PROMPT), ask, BF16)
        assert answer["usage"]["prompt_tokens_details"] == {"cached_tokens": cached}


@pytest.mark.parametrize(("text", "k"), [("Grüße", 0), ("Grüße", -1), ("a", 2)])
def test_arrays_of_a_text(score, llama, text, k):
    answer = score(prompt=text, prompt_logprobs=k, model=None).json()
    prompt = answer["prompt_token_ids"]
    assert len(prompt) == len(text.encode()) == answer["usage"]["prompt_tokens"]
    assert not {"entropy", "prompt_token_id_logprobs"} & answer.keys()
    assert_rows(
        rows_of_answer(answer),
        prompt,
        llama.reference(prompt),
        ScoringParams(VOCAB_SIZE if k < 0 else k),
        BF16,
    )


@pytest.mark.parametrize(
    ("body", "status", "cause"),
    [
        ({"temperature": 0}, 400, "temperature: "),
        ({"prompt": [PROMPT, PROMPT]}, 400, "send them concurrently"),
        ({"prompt": "a" * 2**25}, 413, "--max-model-len"),
        ({"prompt": PROMPT * 2}, 400, "prompt: "),
        ({"prompt": prompt_of(1024)}, 400, "prompt: "),
        ({"prompt_logprob_start": 599}, 400, "prompt_logprob_start: "),
        ({"prompt_logprob_token_ids": "AAAA"}, 400, "prompt_logprob_token_ids: "),
        ({"prompt_logprobs": -1}, 400, settings.MAX_HOST_MB),
        ({"model": "another"}, 404, "another"),
        *(({"prompt": f"a<{POISONS[c]}>a"}, 500, Failure[c.upper()].message) for c in POISONS),
    ],
)
def test_what_the_array_route_cannot_serve(score, body, status, cause):
    answer = score(**{"prompt": PROMPT} | body)
    assert answer.status_code == status and cause in answer.json()["error"]["message"]


@pytest.mark.skipif(VLLM < (0, 33), reason="this vLLM has no prompt_logprob_token_ids")
def test_vllms_own_chosen_ids(server, llama):
    ids = ask_for(600, start=130, m=4).chosen.clip(min=0)
    params = {"prompt_logprob_start": 130, "prompt_logprob_token_ids": ids.tolist()}
    params["max_tokens"] = 1
    answer = post(server, "/inference/v1/generate", token_ids=PROMPT, sampling_params=params)
    if VLLM < (0, 35):
        assert answer.status_code == 400 and "requires the V2 model runner" in answer.text
        return
    scores = np.load(io.BytesIO(base64.b64decode(answer.json()["prompt_token_id_logprobs"])))
    expected = np.take_along_axis(llama.reference(PROMPT)[130:].numpy(), ids, 1)
    assert scores == pytest.approx(expected, abs=BF16)


def test_the_array_route_is_guarded_and_documented(score, server):
    url = f"{server.url}/v1/prompt_logprobs"
    assert requests.post(url, json={"prompt": "text"}, timeout=60).status_code == 401
    page = requests.get(f"{server.url}/openapi.json", timeout=60).json()
    assert "prompt_logprob_token_ids" in json.dumps(page["paths"]["/v1/prompt_logprobs"])


def test_a_dropped_connection_aborts_the_request(score, server):
    """The engine is paused meanwhile, so the request cannot finish first."""
    before = metric(server, "vllm:prompt_tokens_total")
    assert post(server, "/pause?mode=keep&clear_cache=false").ok
    with pytest.raises(requests.Timeout):
        score(prompt=prompt_of(50, "dropped"), timeout=3)
    time.sleep(2)
    assert post(server, "/resume").ok and score(prompt=[1, 2]).ok
    assert metric(server, "vllm:prompt_tokens_total") == before + 2


def test_a_pause_that_aborts_a_scored_request_gives_503(server):
    assert post(server, "/pause?mode=keep&clear_cache=false").ok
    with ThreadPoolExecutor() as pool:
        answer = pool.submit(post, server, "/v1/completions", prompt=PROMPT, prompt_logprobs=1)
        time.sleep(2)
        assert post(server, "/pause?mode=abort&clear_cache=false").ok
        assert post(server, "/resume").ok
        assert answer.result().status_code == 503 and "Send it again" in answer.result().text


def test_the_manuals_distillation_loss_through_the_client(score, server, llama):
    exec(examples("arrays.md")[1], manual := {})
    client, teacher = Client(server.url, api_key=KEY), llama.reference(PROMPT)
    loss = manual["distillation_loss"](client, teacher / 2, PROMPT, 200, m=8)
    student, ids = (teacher[199:] / 2).log_softmax(-1).topk(8)
    expected = manual["kl"](student, teacher[199:].gather(1, ids)).item()
    assert loss.item() == pytest.approx(expected, abs=0.02) and expected > 0.05
