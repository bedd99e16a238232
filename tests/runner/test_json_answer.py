"""The JSON answer under `vllm serve`: with two API servers and a key, and with images that wait."""

import base64
import http.client
import io
import json
import socket
import time
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing

import pytest
import requests

from tests.runner import checkpoints
from tests.runner.served import counts, metric
from tests.runner.server import Server
from tests.runner.test_errors import llava  # noqa: F401
from tests.support.checks import assert_positions
from tests.support.models import prompt_of
from vllm_gaudi_logprobs import settings

CHAT = "/v1/chat/completions"
FLAGS = ("--enforce-eager", "--max-logprobs", "-1")
HEADERS = {"Authorization": "Bearer a-key", "Content-Type": "application/json"}


def send(server, path, **body):
    """The answer stays unread."""
    client = http.client.HTTPConnection("127.0.0.1", server.port, timeout=600)
    client.connect()
    client.sock.setsockopt(socket.SOL_SOCKET, socket.SO_RCVBUF, 2**16)
    client.request("POST", path, json.dumps({"max_tokens": 1} | body), HEADERS)
    return closing(client)


def wait_until_pending(server, is_any):
    deadline = time.monotonic() + 120
    while bool(metric(server, "gaudi_logprobs_pending_bytes")) != is_any:
        assert time.monotonic() < deadline
        time.sleep(0.1)


@pytest.mark.also_on_the_double
def test_two_api_servers_with_a_key(llama):
    def ask(path):
        answer = requests.post(server.url + path, json=body, headers=HEADERS, timeout=600)
        assert answer.ok and "content-length" not in answer.headers  # as it is written from arrays
        return json.dumps(answer.json()["choices"])

    prompt = prompt_of(100)
    body = {"prompt": prompt, "echo": True, "logprobs": 20, "max_tokens": 2, "temperature": 0}
    with Server(llama.path, *FLAGS, "--api-server-count", "2", "--api-key", "a-key") as server:
        url = f"{server.url}/v1/completions"
        assert requests.post(url, json=body, timeout=60).status_code == 401
        assert {ask("/v1/completions") for _ in range(8)} == {ask("/invocations")}
        with ThreadPoolExecutor(16) as pool:  # enough at once for both API servers to get some
            for choices in pool.map(ask, ["/v1/completions"] * 32):
                positions = json.loads(choices)[0]["prompt_logprobs"]
                assert_positions(positions, prompt, llama.reference(prompt), 20)
        wait_until_pending(server, False)


def test_a_shutdown_finishes_a_request_or_gives_it_503(llama):
    """The first request generates for a while, and the others wait for its reservation."""
    body = {"prompt": prompt_of(600), "prompt_logprobs": 120, "max_tokens": 300, "ignore_eos": True}
    limit = {settings.MAX_PENDING_MB: "1"}
    with Server(llama.path, *FLAGS, "--shutdown-timeout", "300", env=limit) as server:
        with ThreadPoolExecutor(4) as pool:
            sent = [pool.submit(server.post, **body) for _ in range(4)]
            wait_until_pending(server, True)
            time.sleep(0.5)
            server.process.terminate()
            done, *waiting = sorted((it.result() for it in sent), key=lambda it: it.status_code)
        (choice,) = done.json()["choices"]
        assert (choice["finish_reason"], len(choice["prompt_logprobs"])) == ("length", 600)
        assert [(it.status_code, "shutting down" in it.text) for it in waiting] == [(503, True)] * 3
        deadline = time.monotonic() + 120
        while server.is_alive():
            assert time.monotonic() < deadline
            time.sleep(0.2)


@pytest.fixture(scope="module")
def server(llava):  # noqa: F811
    limits = {settings.MAX_PENDING_MB: "1", settings.MAX_ENTRIES: "500000"}
    flags = (*FLAGS, "--chat-template-content-format", "openai")
    with Server(llava.path, *flags, env=limits) as server:
        yield server


def messages(seed):
    checkpoints.picture(seed).save(file := io.BytesIO(), "PNG")
    url = f"data:image/png;base64,{base64.b64encode(file.getvalue()).decode()}"
    content = [{"type": "image_url", "image_url": {"url": url}}, {"type": "text", "text": "?"}]
    return [{"role": "user", "content": content}]


def status(server, path=CHAT, **body):
    with send(server, path, **body) as client:
        client.sock.settimeout(60)
        return client.getresponse().status


def test_a_refused_chat_leaves_its_images_usable(server):
    batch = [messages(seed) for seed in range(10, 15)]
    assert status(server, f"{CHAT}/batch", messages=batch, prompt_logprobs=1) == 400
    assert status(server, messages=batch[0], prompt_logprobs=900, n=50) == 400
    assert [status(server, messages=one) for one in batch] == [200] * 5


def test_a_request_that_waits_harms_no_other_with_the_same_image(server, llava):  # noqa: F811
    before = counts(server)["requests"]
    with send(server, "/v1/completions", prompt=[5] * 500, prompt_logprobs=900) as unread:
        wait_until_pending(server, True)
        with send(server, CHAT, messages=messages(0), prompt_logprobs=1):
            time.sleep(2)  # it waits, and then its client leaves
        assert status(server, messages=messages(0)) == 200
        ask = {"prompt_logprobs": 1, "return_token_ids": True}
        with send(server, CHAT, messages=messages(1), **ask) as overtaken:
            time.sleep(2)
            assert status(server, messages=messages(1)) == 200
            assert counts(server)["requests"] <= before + 1
            unread.close()
            answer = json.load(overtaken.getresponse())
    prompt = answer["prompt_token_ids"]
    reference = llava.reference(prompt, checkpoints.picture(1))
    assert_positions(answer["prompt_logprobs"], prompt, reference, 1)
