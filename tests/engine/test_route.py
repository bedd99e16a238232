"""The array route's bounds, behind uvicorn on loopback. A stub stands for the engine."""

import asyncio
import copy
import http.client
import json
import socket
import tempfile
import threading
import time
import tracemalloc
from contextlib import ExitStack
from types import SimpleNamespace

import numpy as np
import pytest
import requests
import uvicorn
from fastapi import FastAPI
from fastapi.responses import JSONResponse
from prometheus_client import REGISTRY
from vllm import envs
from vllm.v1.serial_utils import MsgpackDecoder, MsgpackEncoder

from tests.engine.front_end import on_the_wire
from tests.support.arrays import ask_for, rows_of_answer
from vllm_gaudi_logprobs import settings
from vllm_gaudi_logprobs.plugin.arrays import bodies
from vllm_gaudi_logprobs.plugin.http import pacing
from vllm_gaudi_logprobs.plugin.http.request import Middleware
from vllm_gaudi_logprobs.plugin.wire import extra_args, results
from vllm_gaudi_logprobs.scoring.rows import Rows

PATH = "/v1/prompt_logprobs"
MIB = 2**20
BUDGET = 40 * MIB
K = 1023  # so that a row takes about 8 KiB


def numbered(count, ask):
    rows = Rows.allocate(count, ask)
    for part in rows:
        part[:] = np.arange(part.size).reshape(part.shape)
    return rows


def over_the_wire(value):
    return MsgpackDecoder().decode(MsgpackEncoder().encode(value))


class Stub:
    """The parts of vLLM's engine client and of its serving objects that the route uses."""

    input_processor = None
    renderer = SimpleNamespace(tokenizer=None)
    model_config = SimpleNamespace(get_vocab_size=lambda: 2000, max_model_len=9000, max_logprobs=K)

    def __init__(self):
        self.lora_requests, self.checked, self.scored = {}, [], []

    def is_base_model(self, name):
        return False

    async def render_completion_request(self, request):
        self.checked.append(request.cache_salt)
        return [{"prompt_token_ids": request.prompt, "name": request.cache_salt}]

    async def generate(self, prompt, params, request_id, **options):
        self.scored.append(prompt["name"])
        if prompt["name"] == "failing":
            raise ValueError("the engine says no")
        rows = numbered(
            len(prompt["prompt_token_ids"]) - 1, extra_args.scoring_params_of(params, 2000)
        )
        sent = over_the_wire({extra_args.KEY: results.pack(rows)})
        yield SimpleNamespace(kv_transfer_params=sent, num_cached_tokens=0)


class Served:
    def __init__(self, port, stub, connections):
        self.port, self.stub, self._connections = port, stub, connections

    def send(self, name, megabytes, **fields):
        """Returns once the route has seen the request. The answer stays unread."""
        client = http.client.HTTPConnection("127.0.0.1", self.port, timeout=60)
        self._connections.callback(client.close)
        body = {"prompt": [1] * (128 * megabytes + 1), "prompt_logprobs": K, "cache_salt": name}
        client.request(
            "POST", PATH, json.dumps(body | fields), {"Content-Type": "application/json"}
        )
        wait_until(lambda: name in self.stub.checked)
        time.sleep(0.3)
        return client


def pending():
    return REGISTRY.get_sample_value("gaudi_logprobs_pending_bytes")


def wait_until(condition):
    deadline = time.monotonic() + 60
    while not condition():
        assert time.monotonic() < deadline
        time.sleep(0.01)


@pytest.fixture
def served(register, monkeypatch):
    route = pytest.importorskip("vllm_gaudi_logprobs.plugin.arrays.route")
    register(MAX_PENDING_MB=str(BUDGET // MIB), MAX_HOST_MB="60")
    monkeypatch.setattr(envs, "VLLM_PLUGINS", ["gaudi_logprobs"], raising=False)
    app, stub = FastAPI(), Stub()
    app.add_exception_handler(ValueError, lambda _, error: JSONResponse(str(error), 400))
    app.add_middleware(Middleware)
    app.state.engine_client = app.state.openai_serving_models = stub
    app.state.openai_serving_completion = stub
    route.ArrayRoute().attach_router(app)
    server = uvicorn.Server(uvicorn.Config(app, log_config=None, timeout_graceful_shutdown=1))
    with socket.create_server(("127.0.0.1", 0)) as listener:
        thread = threading.Thread(target=server.run, args=([listener],))
        thread.start()
        try:
            with ExitStack() as connections:
                yield Served(listener.getsockname()[1], stub, connections)
            wait_until(lambda: not pending())
        finally:
            server.should_exit = True
            thread.join()


def test_a_request_beyond_the_budget_waits_and_a_small_one_passes_it(served):
    first, second, small = served.send("first", 30), served.send("second", 30), served.send("s", 1)
    assert len(rows_of_answer(json.load(small.getresponse())).ranks) == 128
    wait_until(lambda: pending() == 30 * 128 * ask_for(2, K).row_bytes)
    assert served.stub.scored == ["first", "s"]
    assert len(rows_of_answer(json.load(first.getresponse())).ranks) == 30 * 128
    assert second.getresponse().status == 200


def test_a_result_larger_than_the_budget_runs_alone(served):
    first, large = served.send("first", 20), served.send("large", 45)
    assert served.stub.scored == ["first"]
    first.close()
    wait_until(lambda: pending() > BUDGET)
    response, _ = large.getresponse(), served.send("last", 1)
    assert served.stub.scored == ["first", "large"]
    assert response.read().endswith(b'"}')
    wait_until(lambda: "last" in served.stub.scored)


def test_a_client_that_leaves_the_queue_takes_no_room(served):
    first, second, _ = served.send("first", 30), served.send("second", 30), served.send("last", 30)
    second.close()
    time.sleep(0.3)
    first.close()
    wait_until(lambda: served.stub.scored == ["first", "last"])


def test_a_slow_reader_gives_memory_back_to_a_request_that_waits(served):
    tracemalloc.start()
    try:
        slow = served.send("slow", 36).getresponse()
        served.send("waiting", 50)
        with tempfile.TemporaryFile() as body:
            for _ in range(32):  # of 48 MiB in base64; the sockets hold a few more
                body.write(slow.read(MIB))
            wait_until(lambda: pending() < 16 * MIB)
            assert pending() > 0 and tracemalloc.get_traced_memory()[0] < pending() + 6 * MIB
            tracemalloc.stop()
            body.write(slow.read())
            body.seek(0)
            got = rows_of_answer(json.load(body))
    finally:
        tracemalloc.stop()
    assert np.array_equal(got.scores, numbered(36 * 128, ask_for(2, K)).scores)


def test_a_client_of_http_1_0_gets_no_chunks(served):
    body = {"prompt": [1] * 129, "prompt_logprobs": K}
    with socket.create_connection(("127.0.0.1", served.port), timeout=60) as connection:
        connection.sendall(on_the_wire(PATH, body, version="1.0"))
        answer = json.loads(connection.makefile("rb").read().partition(b"\r\n\r\n")[2])
    assert len(rows_of_answer(answer).ranks) == 128


def test_a_client_that_reads_nothing_loses_its_reservation_and_its_answer(
    served, monkeypatch, logged
):
    monkeypatch.setattr(pacing, "STALL_SECONDS", 1)
    idle, second = served.send("idle", 30), served.send("second", 30)
    assert second.getresponse().read().endswith(b'"}')
    with pytest.raises(http.client.IncompleteRead):
        idle.getresponse().read()
    assert "a client read nothing of its scores for 1 s" in logged.text


def test_a_client_that_leaves_frees_its_arrays_at_once(served):
    tracemalloc.start()
    try:
        client = served.send("first", 30)
        assert client.getresponse().status == 200 and tracemalloc.get_traced_memory()[0] > 30 * MIB
        client.close()
        wait_until(lambda: not pending())
        assert tracemalloc.get_traced_memory()[0] < 10 * MIB
    finally:
        tracemalloc.stop()


def test_a_request_that_fails_gives_its_reservation_back(served):
    assert served.send("failing", 30).getresponse().status == 400
    wait_until(lambda: not pending())


def test_a_body_that_stalls_gets_408(served, monkeypatch):
    monkeypatch.setattr(bodies, "UPLOAD_SECONDS", 0.2)
    client = http.client.HTTPConnection("127.0.0.1", served.port, timeout=5)
    headers = {"Content-Type": "application/json", "Content-Length": "99"}
    client.request("POST", PATH, b'{"prompt"', headers)
    response = client.getresponse()
    assert response.status == 408 and "after 9 bytes" in json.load(response)["error"]["message"]
    assert response.will_close


def read_body(pause):
    """The body has 100 chunks, with this pause before each."""

    async def stream():
        for number in range(100):
            await pause(number)
            yield b"x"

    return asyncio.run(bodies.read(SimpleNamespace(headers={}, stream=stream), MIB))


def test_a_body_that_trickles_gets_408_too(monkeypatch):
    monkeypatch.setattr(bodies, "UPLOAD_SECONDS", 0.3)
    assert read_body(lambda number: asyncio.sleep(0.02)).status_code == 408


def test_a_body_is_not_blamed_for_a_busy_server(monkeypatch):
    async def pause(number):
        time.sleep(0.5 * (number == 1))
        for _ in range(
            3
        ):  # the chunk has come, but the event loop needs a few rounds to pass it on
            await asyncio.sleep(0)

    monkeypatch.setattr(bodies, "UPLOAD_SECONDS", 0.3)
    assert read_body(pause) == b"x" * 100


@pytest.mark.parametrize("model", [None, "adapter"])
def test_a_request_whose_model_goes_while_it_waits_is_refused(served, model):
    def refusals():
        return REGISTRY.get_sample_value("gaudi_logprobs_refusals_total", {"cause": "invalid"})

    served.stub.lora_requests["adapter"] = object()
    first, second = served.send("first", 30), served.send("second", 30, model=model)
    before = refusals()
    if model:
        served.stub.lora_requests.clear()
    else:  # as the multi-model server does in a swap
        served.stub.model_config = copy.copy(Stub.model_config)
    first.close()
    response = second.getresponse()
    assert response.status == 400 and json.load(response).startswith("model: ")
    assert refusals() == before + 1


def test_a_result_beyond_the_limit_for_one_request_does_not_queue(served):
    served.send("first", 30)
    response = served.send("oversized", 61).getresponse()
    assert response.status == 400 and settings.MAX_HOST_MB in json.load(response)


@pytest.fixture
def short_context(served, monkeypatch):
    monkeypatch.setattr(Stub.model_config, "max_model_len", 10)
    return served


def test_a_stated_length_beyond_the_limit_gets_413_before_any_body(short_context):
    client = http.client.HTTPConnection("127.0.0.1", short_context.port, timeout=5)
    headers = {"Content-Type": "application/json", "Content-Length": str(10**12)}
    client.request("POST", PATH, headers=headers)
    response = client.getresponse()
    assert response.status == 413 and "--max-model-len" in json.load(response)["error"]["message"]
    client.close()


@pytest.mark.parametrize("body", [b" " * 32 * MIB, [b" " * MIB] * 32], ids=["whole", "chunked"])
def test_a_client_that_sends_it_all_first_gets_that_answer_too(short_context, body):
    client = http.client.HTTPConnection("127.0.0.1", short_context.port, timeout=60)
    client.request("POST", PATH, body, {"Content-Type": "application/json", "Connection": "close"})
    assert client.getresponse().status == 413
    client.close()


@pytest.mark.parametrize("rows", [0, 1, 50])
def test_a_result_of_several_blocks_arrives_whole(served, rows, monkeypatch):
    monkeypatch.setattr(results, "_BLOCK_BYTES", 100)
    ask = ask_for(rows + 1, 2, m=3, entropy=True)
    body = {"prompt": [1] * (rows + 1), "prompt_logprobs": 2, "entropy": True}
    body["prompt_logprob_token_ids"] = ask.chosen.tolist()
    url = f"http://127.0.0.1:{served.port}{PATH}"
    got, sent = (
        rows_of_answer(requests.post(url, json=body, timeout=60).json()),
        numbered(rows, ask),
    )
    sent.token_ids[:, 0] = 1
    assert [part.tolist() for part in got] == [part.tolist() for part in sent]


def test_a_result_is_read_in_place_unless_that_would_keep_others_alive():
    packed = results.pack(numbered(100, ask_for(101, 20)))
    for neighbours in (0, 1):
        (message,) = MsgpackEncoder().encode([packed] * (1 + neighbours))
        (rows,) = results.unpack(MsgpackDecoder().decode(message)[0])
        assert np.shares_memory(rows.scores, np.frombuffer(message, np.uint8)) == (not neighbours)
