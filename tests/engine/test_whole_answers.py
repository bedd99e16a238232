"""An answer that is not whole never looks whole, and no client holds up the others."""

# ruff: noqa: F811
import asyncio
import json
from types import SimpleNamespace
from unittest import mock

import pytest
from vllm import LLM, SamplingParams
from vllm.sampling_params import RequestOutputKind
from vllm.v1.engine import FinishReason

from tests.engine.front_end import (
    CHAT,
    COMPLETIONS,
    TOKENS,
    VLLM,
    echo,
    firsts,
    on_the_wire,
    pending,
    settle,
    start,  # noqa: F401
    wait_until,
)
from vllm_gaudi_logprobs import ScoringError, settings
from vllm_gaudi_logprobs.plugin.core.failures import raise_after_the_batch
from vllm_gaudi_logprobs.plugin.http import pacing, shutdown
from vllm_gaudi_logprobs.plugin.http.budget import Budget

MIB = 2**20
NAN = 9
ARRAYS = "/v1/prompt_logprobs"


def with_the_array_route(app):
    if VLLM >= (0, 26):
        from vllm_gaudi_logprobs.plugin.arrays.route import ArrayRoute

        ArrayRoute().attach_router(app)


def scored_requests(stream=False):
    chat = {"messages": [{"role": "user", "content": "a"}], "max_tokens": 2, "stream": stream}
    params = {"prompt_logprobs": 1, "max_tokens": 2}
    return [
        (COMPLETIONS, echo(31, length=3, stream=stream)),
        (COMPLETIONS, {"prompt": [32, 1], "prompt_logprobs": 0, "stream": stream}),
        ("/invocations", echo(33, length=3, stream=stream)),
        (CHAT, chat | {"prompt_logprobs": 0}),
        (TOKENS, {"token_ids": [34, 1], "sampling_params": params, "stream": stream}),
        *[(ARRAYS, {"prompt": [35, 1]})] * (VLLM >= (0, 26)),
    ]


def errors_of(clients, status=503):
    responses = [client.getresponse() for client in clients]
    assert [response.status for response in responses] == [status] * len(clients)
    return [json.load(response)["error"] for response in responses]


def events_in(body):
    return [line[6:] for line in body.split(b"\n\n") if line.startswith(b"data: ")]


@pytest.mark.parametrize("stream", [False, True])
def test_a_pause_before_the_scores_gives_503_on_every_route(start, stream):
    front = start(program=with_the_array_route)
    front.core.tokens_allowed = lambda request: 0
    clients = [front.send(path, **body) for path, body in scored_requests(stream)]
    unscored = front.send(COMPLETIONS, prompt=[40])
    wait_until(lambda: len(front.core.running) == len(clients) + 1)
    front.run(front.core.pause_scheduler_async())
    errors = errors_of(clients)
    assert all("ended early (abort). Send it again." in error["message"] for error in errors)
    assert VLLM < (0, 26) or errors[-1]["type"] == "ServiceUnavailableError"
    assert json.load(unscored.getresponse())["choices"][0]["finish_reason"] == "abort"


def test_an_error_of_vllms_own_before_the_scores_gives_500_on_every_route(start):
    """vLLM ends a request so if its grammar does not compile, or its KV blocks do not load."""
    front = start(program=with_the_array_route)
    front.core.tokens_allowed = lambda request: 0
    clients = [front.send(path, **body) for path, body in scored_requests()]
    wait_until(lambda: len(front.core.running) == len(clients))
    front.run(front.core.end_all(FinishReason.ERROR))
    assert all("gets no prompt logprobs" in error["message"] for error in errors_of(clients, 500))


@pytest.mark.parametrize("kind", [RequestOutputKind.FINAL_ONLY, RequestOutputKind.DELTA])
@pytest.mark.parametrize("tokens", [(0, 0), (1, 0), (1, 1)])
def test_in_process_an_abort_is_an_error_unless_each_sample_has_its_scores(start, tokens, kind):
    front = start()
    front.core.tokens_allowed = lambda request: tokens[int(request.request_id[0])]
    params = SamplingParams(prompt_logprobs=0, max_tokens=5, n=2, output_kind=kind)

    async def read():
        return [
            it async for it in front.engine.generate({"prompt_token_ids": [21, 2]}, params, "a")
        ]

    async def pause_meanwhile():
        reading = asyncio.create_task(read())
        while len(front.core.running) < 2:
            await asyncio.sleep(0.01)
        await asyncio.sleep(0.05)
        await front.core.pause_scheduler_async()
        return await reading

    if all(tokens):
        outputs = front.run(pause_meanwhile())
        assert outputs[-1].outputs[0].finish_reason == "abort"
        assert any(len(output.prompt_logprobs or ()) == 2 for output in outputs)
    else:
        with pytest.raises(ScoringError, match="ended early"):
            front.run(pause_meanwhile())


def test_a_batch_in_process_raises_for_an_aborted_prompt():
    sample = SimpleNamespace(index=0, token_ids=[], finish_reason="abort", stop_reason=None)
    fields = {"request_id": "a", "outputs": [sample], "kv_transfer_params": None}
    unscored, scored = (SimpleNamespace(**fields, prompt_logprobs=it) for it in (None, [None]))
    assert raise_after_the_batch(lambda: [unscored], LLM) == [unscored]
    with pytest.raises(ScoringError, match=r"ended early.* index 1"):
        raise_after_the_batch(lambda: [unscored, scored], LLM)


def test_a_shutdown_answers_those_that_wait_at_once(start):
    front = start(program=with_the_array_route)
    large = front.send(COMPLETIONS, **echo(21, length=1500)).getresponse()
    waiting = [front.send(path, **body) for path, body in scored_requests()]
    wait_until(lambda: len(shutdown._listeners) == len(waiting))
    errors = []

    def drain(timeout):
        errors.extend(errors_of(waiting))
        late = front.send(TOKENS, token_ids=[22, 1], sampling_params={"prompt_logprobs": 0})
        errors.extend(errors_of([late]))

    with mock.patch.object(front.core, "shutdown", drain):
        front.engine.shutdown()  # from another thread than the server's, as vLLM does it
    assert ["shutting down" in error["message"] for error in errors] == [True] * (len(waiting) + 1)
    assert len(json.load(large)["choices"][0]["prompt_logprobs"]) == 1500 and firsts(front) == [21]


@pytest.mark.parametrize("stream", [False, True])
def test_a_client_sees_a_cut_behind_a_middleware_function(start, monkeypatch, stream):
    async def passing(request, call_next):
        return await call_next(request)

    monkeypatch.setattr(pacing, "STALL_SECONDS", 0.3)
    front = start(program=lambda app: app.middleware("http")(passing))
    idle = front.send(COMPLETIONS, **echo(*range(21, 69), length=20, stream=stream)).getresponse()
    wait_until(lambda: not pending())
    if stream:
        *whole, last = events_in(idle.read())
        assert len(whole) < 48 and "cut off" in json.loads(last)["error"]["message"]
    else:
        with pytest.raises(json.JSONDecodeError):
            json.load(idle)


def test_small_answers_that_nobody_reads_hold_no_reservation(start):
    front, small = start(), echo(21, length=8)
    front.connect().sendall(on_the_wire(COMPLETIONS, small, "keep-alive") * 30)
    wait_until(lambda: front.core.added)
    while (before := len(front.core.added)) != (settle() or len(front.core.added)):
        pass
    assert before < 30 and not pending()
    assert front.post(COMPLETIONS, **echo(22, length=1500)).ok  # it needs the whole budget


@pytest.mark.parametrize("stream", [False, True])
def test_each_prompt_of_a_list_gives_its_memory_back_once_it_is_sent(start, stream):
    front = start()
    slow = front.send(COMPLETIONS, **echo(21, 22, 23, 24, length=300, stream=stream)).getresponse()
    each, row = 299 * (8 * 101 + 4), 100 * 100
    seen = {pending()}
    while slow.read(2**16):
        seen.add(pending())
    assert seen - {0} == {count * each + row for count in (4, 3, 2, 1)}


def test_a_small_request_passes_a_large_one_but_cannot_starve_it(monkeypatch):
    monkeypatch.setattr(settings, "load", lambda: settings.Settings(max_pending_mb=10))
    budget = Budget()

    def reserve(megabytes, generates=False):
        return budget.reserve(megabytes * MIB, generates)

    def admitted(*reservations):
        return [it.wait_is_over.is_set() for it in reservations]

    slow, large, small, generating = reserve(6), reserve(10), reserve(1), reserve(1, True)
    assert admitted(slow, large, small, generating) == [True, False, True, False]
    budget.release(slow)
    later = reserve(1)
    assert admitted(large, later) == [False, False]
    budget.release(small)
    assert admitted(large, generating, later) == [True, False, False]
    budget.release(large)
    assert admitted(generating, later) == [True, True]
    for reservation in (generating, later):
        budget.release(reservation)


def test_a_client_of_http_1_0_gets_no_chunks(start):
    front, body = start(), echo(21, 22, length=99, n=2)
    (connection := front.connect()).sendall(on_the_wire(COMPLETIONS, body, version="1.0"))
    head, _, text = connection.makefile("rb").read().partition(b"\r\n\r\n")
    assert b"content-length: %d\r\n" % len(text) in head
    assert json.loads(text)["choices"] == front.post(COMPLETIONS, **body).json()["choices"]


def test_a_list_that_generates_starts_once_its_first_prompt_has_its_scores(start):
    front = start()
    front.core.tokens_allowed = lambda request: request.prompt_token_ids[0] == 21  # one seat
    client = front.send(COMPLETIONS, **echo(21, NAN, length=3, max_tokens=5, stream=True))
    client.sock.settimeout(10)
    response = client.getresponse()
    assert response.status == 200 and b'"top_logprobs":[null,{' in response.readline()
    front.core.tokens_allowed = lambda request: 1
    error, done = events_in(b"\n" + response.read())
    assert "index 1" in json.loads(error)["error"]["message"] and done == b"[DONE]"


def test_a_list_that_generates_is_still_refused_with_a_status(start):
    body = echo(21, 22, length=3, max_tokens=5, stream=True)
    body["prompt"][1] = [22] * 1500
    answer = start(MAX_HOST_MB="1").post(COMPLETIONS, **body)
    assert answer.status_code == 400 and settings.MAX_HOST_MB in answer.text
