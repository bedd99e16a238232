"""The JSON routes' limits, budget and errors, behind vLLM's own API server."""

# ruff: noqa: F811
import asyncio
import copy
import http.client
import json
import tracemalloc

import pytest
import requests
from vllm import SamplingParams
from vllm.logprobs import Logprob

from tests.engine.front_end import (
    CHAT,
    COMPLETIONS,
    TOKENS,
    VLLM,
    count,
    echo,
    firsts,
    on_the_wire,
    pending,
    settle,
    start,  # noqa: F401
    wait_until,
)
from vllm_gaudi_logprobs import settings
from vllm_gaudi_logprobs.plugin.http import pacing, stock
from vllm_gaudi_logprobs.plugin.json_answer.feature import JSON_ANSWER
from vllm_gaudi_logprobs.plugin.json_answer.scores import PromptScores
from vllm_gaudi_logprobs.plugin.json_answer.texts import texts_of
from vllm_gaudi_logprobs.plugin.wire import array_route

MIB = 2**20
NAN, KNOWN_FAULT = 9, 8


def test_requests_wait_in_order_and_a_list_is_admitted_whole(start):
    front = start()
    first = front.send(COMPLETIONS, **echo(21))
    wait_until(lambda: firsts(front) == [21])
    assert pending() == 699 * (8 * 101 + 4) + 100 * 100
    second = front.send(COMPLETIONS, **echo(22, 23, length=350))
    settle()
    leaving, last = (front.send(COMPLETIONS, **echo(first)) for first in (24, 25))
    assert front.post(COMPLETIONS, prompt=[26], max_tokens=1).ok  # unscored
    settle()
    assert firsts(front) == [21, 26]
    leaving.close()
    assert [len(json.load(c.getresponse())["choices"]) for c in (first, second, last)] == [1, 2, 1]
    assert sorted(firsts(front)) == [21, 22, 23, 25, 26]


@pytest.mark.parametrize("stream", [False, True])
def test_a_client_that_reads_nothing_loses_its_reservation(start, monkeypatch, logged, stream):
    monkeypatch.setattr(pacing, "STALL_SECONDS", 0.5)
    front = start()
    front.core.tokens_allowed = lambda request: 1
    idle = front.send(COMPLETIONS, **echo(21, stream=stream, max_tokens=1 + stream))
    wait_until(pending)
    assert front.post(COMPLETIONS, **echo(22)).ok
    wait_until(lambda: not front.core.running)
    with pytest.raises(http.client.IncompleteRead):
        idle.getresponse().read()
    assert "a client read nothing of its scores for 0.5 s" in logged.text


@pytest.mark.parametrize("stream", [False, True])
def test_an_unread_answer_holds_only_its_arrays_until_its_client_leaves(start, stream):
    front = start()
    assert front.post(COMPLETIONS, **echo(21, length=99, stream=stream)).ok
    tracemalloc.start()
    try:
        client = front.send(COMPLETIONS, **echo(21, 22, 23, length=2000, stream=stream))
        assert client.getresponse().status == 200
        settle()
        assert 4 * MIB < tracemalloc.get_traced_memory()[0] < 7 * MIB
        client.close()
        wait_until(lambda: not pending())
        assert front.post(COMPLETIONS, prompt=[21], max_tokens=1).ok  # vLLM keeps its last output
        assert tracemalloc.get_traced_memory()[0] < MIB
    finally:
        tracemalloc.stop()


def test_a_stream_holds_no_reservation_while_it_generates(start):
    front = start()
    front.core.tokens_allowed = lambda request: 2
    sampling = {"prompt_logprobs": 100, "max_tokens": 9}
    chat = {"messages": [{"role": "user", "content": "a"}], "max_tokens": 9, "top_logprobs": 3}
    requests = [
        (COMPLETIONS, echo(21, 22, length=99, n=2, max_tokens=9)),
        (COMPLETIONS, echo(21, length=1, max_tokens=9)),
        (CHAT, chat | {"echo": True, "logprobs": True}),
        (TOKENS, {"token_ids": [21] * 99, "sampling_params": sampling}),
    ]
    for (path, body), events in zip(requests, (4, 1, 1, 1), strict=True):
        response = (client := front.send(path, **body, stream=True)).getresponse()
        assert all(b'"choices"' in response.readline() + response.readline() for _ in range(events))
        wait_until(lambda: not pending())
        assert front.core.running
        client.close()
        wait_until(lambda: not front.core.running)


def test_a_request_that_only_scores_never_waits_for_a_generation(start):
    front = start()
    front.core.tokens_allowed = lambda request: 1
    generating = front.send(COMPLETIONS, **echo(21, max_tokens=2))
    wait_until(lambda: front.core.running)
    assert front.post(COMPLETIONS, **echo(22)).ok
    another = front.send(COMPLETIONS, **echo(23, max_tokens=2))  # these would add up without bound
    settle()
    assert firsts(front) == [21, 22]
    front.core.tokens_allowed = lambda request: 2
    assert all(json.load(client.getresponse())["choices"] for client in (generating, another))


def test_a_request_that_only_scores_passes_one_that_waits_for_a_generation(start):
    front = start()
    front.core.tokens_allowed = lambda request: 1
    clients = [front.send(COMPLETIONS, **echo(21, max_tokens=2))]
    wait_until(lambda: front.core.running)
    clients.append(front.send(COMPLETIONS, **echo(22, max_tokens=2)))
    settle()
    scoring = front.send(COMPLETIONS, **echo(23, length=3))
    wait_until(lambda: firsts(front) == [21, 23])
    front.core.tokens_allowed = lambda request: 2
    assert all(json.load(client.getresponse())["choices"] for client in (scoring, *clients))


def test_a_stream_that_stalls_before_its_last_echo_loses_its_reservation(start, monkeypatch):
    monkeypatch.setattr(pacing, "STALL_SECONDS", 0.5)
    front = start()
    # The first sample's tokens fill the socket while the second one waits for a seat.
    front.core.tokens_allowed = lambda request: 0 if request.request_id.startswith("1_") else 600
    front.send(COMPLETIONS, **echo(21, length=9, stream=True, n=2, max_tokens=600))
    wait_until(lambda: len(front.core.added) == 2)
    wait_until(lambda: not (pending() or front.core.running))


def test_vllms_own_part_of_an_answer_goes_out_in_small_writes(start, monkeypatch):
    """Each write has a time limit, which a large one would turn into a lowest speed."""
    sizes = []

    def noting(app):
        async def serve(scope, receive, send):
            await app(scope, receive, lambda it: sizes.append(len(it.get("body", b""))) or send(it))

        return serve

    front = start(program=lambda app: app.add_middleware(noting))
    monkeypatch.setattr(front.core, "_is_unread", lambda request: False)  # it is no stream
    body = {"prompt": [21, 22], "prompt_logprobs": 1, "logprobs": 150, "max_tokens": 400}
    assert len(front.post(COMPLETIONS, **body).json()["choices"][0]["logprobs"]["tokens"]) == 400
    assert max(sizes) <= MIB // 4 < sum(sizes) / 2


def test_a_request_does_not_inherit_the_answer_before_it_on_its_connection(start):
    """uvicorn starts a pipelined request in the context of the one before it."""
    front = start()
    scored = {"prompt": [21, 22, 23], "max_tokens": 1, "prompt_logprobs": 1}
    wire = on_the_wire(COMPLETIONS, scored | {"prompt": [21, 30]}, "keep-alive")
    (connection := front.connect()).sendall(wire + on_the_wire("/invocations", scored))
    answer = json.loads(connection.makefile("rb").read().rpartition(b"\r\n\r\n")[2])
    _, second, third = answer["choices"][0]["prompt_logprobs"]
    assert "22" in second and "23" in third and not pending()


def test_a_request_whose_model_is_swapped_while_it_waits_is_refused(start):
    front = start()
    first = front.send(COMPLETIONS, **echo(21))
    wait_until(pending)
    second = front.send(COMPLETIONS, **echo(22))
    settle()
    front.engine.model_config = copy.copy(front.engine.model_config)
    first.close()
    response = second.getresponse()
    assert response.status == 400 and b"swapped" in response.read() and firsts(front) == [21]


@pytest.mark.parametrize("path", [CHAT, TOKENS])
def test_a_prompt_that_may_have_images_waits_before_it_is_rendered(start, monkeypatch, path):
    """Rendering notes an image as sent, so nothing may come between that and the engine."""
    front, rendered = start(), []
    front.take_images()
    models = front.app.state.openai_serving_models  # asked before a prompt is rendered
    monkeypatch.setattr(models, "is_base_model", lambda name: rendered.append(name) or True)
    ask = {"prompt_logprobs": 100, "max_tokens": 1}
    body = {"messages": [{"role": "user", "content": "a" * 292}], **ask}
    body = body if path == CHAT else {"token_ids": [22] * 299, "sampling_params": ask}
    first = front.send(COMPLETIONS, **echo(21))
    wait_until(pending)
    second = front.send(path, **body, model="any")
    settle()
    assert not rendered
    first.close()
    response = second.getresponse()
    assert rendered and pending() == 298 * (8 * 101 + 4) + 100 * 100  # its real size
    assert len(json.load(response)["prompt_logprobs"]) == 299


@pytest.mark.parametrize("stream", [False, True])
def test_errors_have_their_status_and_end_the_other_prompts(start, stream):
    front = start()
    front.core.tokens_allowed = lambda request: 0 if request.prompt_token_ids[0] == 21 else 1
    for first, status in ((NAN, 500), (KNOWN_FAULT, 400)):
        answer = front.post(COMPLETIONS, **echo(21, 22, first, length=9, stream=stream))
        assert answer.status_code == status and "index 2" in answer.json()["error"]["message"]
        wait_until(lambda: not (front.core.running or pending()))
        params = {"prompt_logprobs": 0}
        answer = front.post(TOKENS, token_ids=[first, 1], sampling_params=params, stream=stream)
        assert answer.status_code == status


@pytest.mark.skipif(VLLM < (0, 30), reason="this vLLM has no such flag")
def test_a_stream_still_gets_the_comments_that_keep_it_alive(start):
    front = start("--sse-keep-alive-interval", "1")
    front.core.tokens_allowed = lambda request: 0
    response = front.send(COMPLETIONS, **echo(21, length=3, stream=True)).getresponse()
    assert response.readline().startswith(b":")
    front.core.tokens_allowed = lambda request: 1
    assert response.read().count(b'"top_logprobs":[null,{') == 1


@pytest.mark.parametrize("stream", [False, True])
def test_a_refusal_has_the_full_count_and_does_not_queue(start, monkeypatch, logged, stream):
    front, before = start(MAX_ENTRIES="80000"), count("refusals", cause="max_entries")
    front.send(COMPLETIONS, **echo(21))
    wait_until(lambda: firsts(front))
    for has_route in (False, True):
        monkeypatch.setenv("VLLM_PLUGINS", array_route.ENTRY_POINT * has_route)
        answer = front.post(COMPLETIONS, **echo(22, 23, 24, n=2, stream=stream))
        assert answer.status_code == 400 and f"asks for {3 * 699 * 101 * 2} " in answer.text
        assert ("/v1/prompt_logprobs" in answer.text) == (has_route and VLLM >= (0, 26))
    assert (firsts(front), count("refusals", cause="max_entries")) == ([21], before + 2)
    assert logged.text.count(f"{settings.MAX_ENTRIES} is 80000") == 1


@pytest.mark.parametrize(
    ("drifts", "setting", "limit"), [(False, "", 2**25), (True, "", 2**22), (True, "5000000", 5e6)]
)
def test_if_it_drifts_vllm_serves_under_the_lower_default(
    start, monkeypatch, drifts, setting, limit
):
    if drifts:
        monkeypatch.setitem(JSON_ANSWER.seams, "vllm.logprobs", "a_name_that_is_gone")
    front = start(MAX_ENTRIES=setting)
    answer = front.post(COMPLETIONS, **echo(*[21] * 20, length=2000, logprobs=999, stream=True))
    assert answer.status_code == 400 and f"{settings.MAX_ENTRIES} is {limit:.0f}." in answer.text
    answer = front.post(COMPLETIONS, **echo(21, length=99))
    assert len(answer.json()["choices"][0]["prompt_logprobs"]) == 99
    assert ("content-length" in answer.headers) == drifts


def test_an_unread_answer_keeps_its_texts_when_other_models_take_their_place(start):
    front, body = start(), echo(21, 22, length=200)
    response = front.send(COMPLETIONS, **body).getresponse()
    texts_of.cache_clear()
    assert json.load(response)["choices"] == front.post(COMPLETIONS, **body).json()["choices"]


def test_a_placeholder_that_vllm_drops_gives_an_error(start, monkeypatch):
    front, prepare = start(), PromptScores.prepare

    def prepare_and_lose_the_placeholder(scores):
        yield from prepare(scores)
        scores.placeholder[-1][0].decoded_token = "another text"

    monkeypatch.setattr(PromptScores, "prepare", prepare_and_lose_the_placeholder)
    answer = front.post(COMPLETIONS, prompt=[21, 22], prompt_logprobs=1, max_tokens=1)
    assert answer.status_code == 500 and "Upgrade" in answer.text


def test_a_stream_that_vllm_has_come_to_send_scores_in_is_cut(start, monkeypatch):
    """Its arrays are dropped by then, and the rest would look like a prompt of one token."""
    front = start()

    async def with_scores(self, request, outputs, *args, **kwargs):
        async for output in outputs:
            yield f"data: {json.dumps(output.prompt_logprobs, default=vars)}\n\n"

    monkeypatch.setattr(stock, "_PACKAGES", stock._PACKAGES | {"tests"})  # as if in vLLM's source
    serving_class = type(front.app.state.openai_serving_chat)
    monkeypatch.setattr(serving_class, "chat_completion_stream_generator", with_scores)
    body = {"messages": [{"role": "user", "content": "abc"}], "prompt_logprobs": 0, "max_tokens": 1}
    with pytest.raises(requests.exceptions.ChunkedEncodingError):
        front.post(CHAT, **body, stream=True)


def test_another_route_in_the_server_gets_vllms_own_types(start):
    front = start()

    @front.app.post("/own")
    async def own():
        params = SamplingParams(prompt_logprobs=1, max_tokens=1)
        outputs = front.engine.generate({"prompt_token_ids": [21, 22, 23]}, params, "own")
        ((_, *rows),) = [output.prompt_logprobs async for output in outputs]
        return [type(row[22 + i]) is Logprob for i, row in enumerate(rows)]

    assert front.post(COMPLETIONS, **echo(21, length=3)).ok
    assert front.post("/own").json() == [True, True]


def test_many_long_answers_take_turns_with_everything_else(monkeypatch):
    monkeypatch.setattr(pacing, "_SLICE_SECONDS", -1)
    done, steps_in_each_round = [], []

    async def write():
        async for step in pacing.paced(iter(range(10))):
            done.append(step)

    async def watch():
        writers = asyncio.gather(*(write() for _ in range(20)))
        await asyncio.sleep(0)  # the first steps come at once, so a short answer never queues
        while not writers.done():
            before = len(done)
            await asyncio.sleep(0)
            steps_in_each_round.append(len(done) - before)

    asyncio.run(watch())
    assert (len(done), max(steps_in_each_round)) == (200, 1)
