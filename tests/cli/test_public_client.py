"""`Client`, and the manual's examples as they are printed."""

import copy
import json
import os
import pickle
import ssl
import subprocess
import sys
import threading
from contextlib import contextmanager
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer

import numpy as np
import pytest
import torch

from tests.cli import chat
from tests.cli.fake_server import ARRAYS, FakeServer
from tests.runner.environment import ROOT, examples
from tests.support.models import prompt_of
from vllm_gaudi_logprobs import Client, ScoringError
from vllm_gaudi_logprobs.client import connection
from vllm_gaudi_logprobs.client.connection import Connection

PROMPT = prompt_of(40)


@pytest.fixture
def client(server, monkeypatch):
    monkeypatch.setattr(connection, "_PAUSES", (0, 0))
    return Client(server.url)


@pytest.fixture
def manual(server):
    names = {"url": server.url, "token_ids": PROMPT, "prompts": [PROMPT[:5], PROMPT[:9]]}
    for code in examples("arrays.md")[:-1]:  # the last one needs vLLM
        exec(code, names)
    return names


class OnACard:
    """As a tensor on an accelerator, it cannot be read in place."""

    def __init__(self, values):
        self.cpu, self.tolist = lambda: torch.tensor(values), lambda: values


@pytest.mark.parametrize("kind", [list, np.array, torch.tensor, OnACard])
def test_ids_of_any_kind_give_numpy_arrays(client, server, llama, kind):
    ids = [[row, 7, -1] for row in range(30)]
    scores = client.score(
        kind(PROMPT),
        prompt_logprobs=2,
        prompt_logprob_start=np.int64(9),
        prompt_logprob_token_ids=kind(ids),
        entropy=True,
    )
    expected = llama.reference(PROMPT)[9:]
    assert scores.prompt_token_ids.tolist() == PROMPT
    assert scores.logprobs == pytest.approx(expected[range(30), PROMPT[10:]].numpy())
    assert scores.top_token_ids.tolist() == expected.topk(2).indices.tolist()
    assert scores.entropy == pytest.approx(-(expected.exp() * expected).sum(1).numpy(), abs=1e-5)
    chosen = scores.prompt_token_id_logprobs
    assert chosen[:, 0] == pytest.approx(expected.diagonal().numpy())
    assert np.isneginf(chosen[:, 2]).all() and chosen.flags.writeable
    assert isinstance(server.requests[-1][1]["prompt_logprob_token_ids"], str)


@pytest.mark.parametrize("ids", [[[1, 2], [3]], [[1.5], [2]], [[2**32 + 1], [2]]])
def test_bad_chosen_ids_are_never_rounded(client, server, ids):
    with pytest.raises(ScoringError, match="prompt_logprob_token_ids: "):
        client.score([1, 2, 3], prompt_logprob_token_ids=ids)
    assert not server.requests


def test_a_batch_is_in_order_and_a_failure_loses_no_other_prompt(client, server):
    requests = [{"prompt": PROMPT[:length]} for length in range(20, 2, -1)]
    assert [len(it.logprobs) for it in client.score_many(requests)] == list(range(19, 1, -1))
    server.statuses = {ARRAYS: lambda body: 400 if len(body["prompt"]) == 18 else 200}
    server.error = {"error": {"message": "its own words"}}
    with pytest.raises(ScoringError, match=r"1 of 18 prompts .* Prompt 2: .*own words") as raised:
        client.score_many(requests, concurrency=1)
    outputs = pickle.loads(pickle.dumps(raised.value)).outputs
    assert [it and len(it.logprobs) for it in outputs] == [19, 18, None, *range(16, 1, -1)]
    assert pickle.loads(pickle.dumps(raised.value.__cause__)).status == 400


def test_a_dead_engine_ends_a_batch(client, server):
    server.statuses, server.error = {ARRAYS: 503, "/health": 503}, {"error": {"message": "gone"}}
    with pytest.raises(ScoringError, match=r"50 of 50 .* is dead .* It said: gone"):
        client.score_many([{"prompt": PROMPT}] * 50, concurrency=1)
    assert [path for path, _ in server.requests] == [ARRAYS] * 3 + ["/health"]


def test_a_route_that_is_off_is_told_from_an_unknown_model(client, server):
    server.statuses, server.error = {ARRAYS: 404}, {"detail": "Not Found"}
    with pytest.raises(ScoringError, match="export the VLLM_PLUGINS"):
        client.score(PROMPT)
    server.error = {"error": {"message": "The model `other` does not exist."}}
    with pytest.raises(ScoringError, match=r"`other` does not exist\.$"):
        Client(server.url, model="other").score(PROMPT)
    assert server.requests[-1][1]["model"] == "other"


def test_the_key_and_no_other_login_is_sent(server, monkeypatch, tmp_path):
    (tmp_path / "netrc").write_text("default login me password secret")
    monkeypatch.setenv("NETRC", str(tmp_path / "netrc"))
    monkeypatch.setenv("VLLM_API_KEY", "first")
    for client in (Client(server.url), Client(server.url, api_key="second")):
        client.score(PROMPT)
    assert server.keys_seen == {"Bearer first", "Bearer second"}
    assert (
        Connection(server.url.replace("//", "//me:secret@") + "/v1?key=a", "NO").url == server.url
    )


@pytest.mark.parametrize("password", ["secret/x", "secret?x", "secret#x", "1#secret", "[secret"])
def test_a_password_that_breaks_its_url_is_not_shown(password, monkeypatch):
    url = f"http://me:{password}@127.0.0.1:1"
    with pytest.raises(ScoringError, match=r"^the server's URL .* percent-encode") as ours:
        Client(url)
    for name, value in {"http_proxy": url, "no_proxy": "", "NO_PROXY": ""}.items():
        monkeypatch.setenv(name, value)
    with pytest.raises(ScoringError, match=r"^http_proxy .* percent-encode") as proxys:
        Client("http://vllm.invalid")
    assert "secret" not in f"{ours.value}{proxys.value}"


def test_a_dead_engine_is_seen_behind_a_gateways_login(server, monkeypatch):
    monkeypatch.delenv("VLLM_API_KEY", raising=False)
    server.statuses = {ARRAYS: 500, "/health": 503}
    with pytest.raises(ScoringError, match="is dead"):
        Client(server.url.replace("//", "//me:a%2Fb@")).score(PROMPT)
    assert server.keys_seen == {"Basic bWU6YS9i"}  # me:a/b


def test_a_used_client_can_be_sent_to_another_process(client):
    first = client.score(PROMPT).logprobs
    assert (pickle.loads(pickle.dumps(client)).score(PROMPT).logprobs == first).all()


def test_https_needs_a_trusted_certificate_for_that_host(llama, monkeypatch, tmp_path):
    key, certificate = tmp_path / "key.pem", tmp_path / "certificate.pem"
    make = "openssl req -x509 -nodes -newkey ec -pkeyopt ec_paramgen_curve:P-256 -subj /CN=test"
    make += f" -addext subjectAltName=IP:127.0.0.1 -keyout {key} -out {certificate}"
    subprocess.run(make.split(), check=True, capture_output=True)
    (context := ssl.SSLContext(ssl.PROTOCOL_TLS_SERVER)).load_cert_chain(certificate, key)
    with FakeServer(llama) as server:
        server.socket = context.wrap_socket(server.socket, server_side=True)
        url = server.url.replace("http", "https")
        with pytest.raises(ScoringError, match=r"is not trusted; .* SSL_CERT_FILE .*self.signed"):
            Client(url).score(PROMPT)
        monkeypatch.setenv("SSL_CERT_FILE", str(certificate))
        with pytest.raises(ScoringError, match="not valid for 'localhost'"):
            Client(url.replace("127.0.0.1", "localhost")).score(PROMPT)
        assert not server.requests and len(Client(url).score(PROMPT).logprobs) == 39


@contextmanager
def keeping_open(answer):
    """A server that gives `answer(handler)` as the body, and promises 20 bytes."""

    class Handler(BaseHTTPRequestHandler):
        protocol_version = "HTTP/1.1"

        def do_GET(self):
            body = answer(self)
            self.close_connection = len(body) < 20
            self.wfile.write(b"HTTP/1.1 200 OK\r\nContent-Length: 20\r\n\r\n" + body)

    with ThreadingHTTPServer(("127.0.0.1", 0), Handler) as server:
        threading.Thread(target=server.serve_forever, args=[0.02], daemon=True).start()
        yield Connection(f"127.0.0.1:{server.server_port}", "NO_KEY", retry=True)
        server.shutdown()


def test_a_socket_is_kept_open_but_not_shared_with_a_forked_process():
    with keeping_open(lambda handler: b"%20d" % handler.client_address[1]) as link:
        port = link.call("/", None)
        if not (child := os.fork()):
            try:
                os._exit(link.call("/", None) == port)
            finally:
                os._exit(2)
        assert os.waitpid(child, 0)[1] == 0 and link.call("/", None) == port


def test_a_body_that_is_cut_off_is_fetched_again_but_a_timeout_is_final(monkeypatch):
    monkeypatch.setattr(connection, "_PAUSES", (0, 0))
    bodies = [b"1", b"2", b"%20d" % 3]
    with keeping_open(lambda _: bodies.pop(0)) as link:
        assert link.call("/", None) == 3
    bodies = [b"1"] * 9
    with keeping_open(lambda _: bodies.pop(0)) as link, pytest.raises(ScoringError):
        link.read("/")
    assert len(bodies) == 6

    monkeypatch.setattr(connection, "_GET_TIMEOUT_SECONDS", 0.3)
    seen, done = [], threading.Event()
    with keeping_open(lambda it: seen.append(it) or (done.wait() and b"")) as link:
        with pytest.raises(ScoringError, match=r"cannot be reached \(timed out\)"):
            link.read("/")
        done.set()
    assert len(seen) <= 1


@pytest.mark.parametrize(
    "code", ["import vllm_gaudi_logprobs", "from vllm_gaudi_logprobs.cli import doctor, main"]
)
def test_the_package_and_doctor_import_none_of_the_clients_libraries(code):
    code += "; import json, sys; print(json.dumps(list(sys.modules)))"
    loaded = json.loads(subprocess.check_output([sys.executable, "-c", code], cwd=ROOT))
    assert not {"numpy", "urllib3", "prometheus_client"} & set(loaded)


def test_the_manuals_first_example(manual):
    assert manual["scores"].top_logprobs.shape == (39, 5)
    assert [len(it.ranks) for it in manual["batch"]] == [4, 8]


def trained(teacher, losses):
    """The true KLs of a disturbed copy from its teacher, before and after 30 rounds on `losses`."""
    student = copy.deepcopy(teacher.model)
    torch.manual_seed(0)
    student.lm_head.weight.data += 0.1 * torch.randn_like(student.lm_head.weight)
    optimizer = torch.optim.Adam(student.lm_head.parameters(), 3e-3)

    def true_kls():
        ours = student(torch.tensor([PROMPT])).logits[0, 9:-1].detach().log_softmax(-1)
        theirs = teacher.reference(PROMPT)[9:]
        pairs = (ours, theirs), (theirs, ours)
        return np.array([(p.exp() * (p - q)).sum(-1).mean().item() for p, q in pairs])

    before = true_kls()
    for _ in range(30):
        for loss in losses(student):
            assert loss > -1e-4
            optimizer.zero_grad()
            loss.backward()
            optimizer.step()
    return before, true_kls()


def test_training_on_the_manuals_distillation_loss_lowers_the_true_kl(manual, client, llama):
    def losses(student):
        logits = student(torch.tensor([[*PROMPT, 0, 0]])).logits[0]
        yield manual["distillation_loss"](client, logits, torch.tensor(PROMPT), 10)

    before, after = trained(llama, losses)
    assert after[0] < 0.75 * before[0], (before, after)


def test_the_distillation_loss_of_masked_logits_is_finite(manual, client):
    logits = torch.zeros(40, 1000, dtype=torch.bfloat16, requires_grad=True)
    masked = logits.masked_fill(torch.arange(1000) >= 5, -torch.inf)
    (loss := manual["distillation_loss"](client, masked, PROMPT, 10)).backward()
    assert 0 < loss < 20 and logits.grad.isfinite().all() and logits.grad[9:39].any(1).all()
    assert not logits.grad[:9].any()


def test_training_on_a_saved_folder_lowers_the_true_kl(manual, score, server, llama, tmp_path):
    row = {"input_ids": PROMPT, "completion_mask": [0] * 10 + [1] * 30}
    corpus, saved = chat.write(tmp_path / "a.jsonl", [row]), tmp_path / "saved"
    score(corpus, "--url", server.url, "--output", saved)
    (own,) = manual["offline_losses"](llama.model, saved)
    assert own.item() == pytest.approx(0, abs=1e-5)
    before, after = trained(llama, lambda student: manual["offline_losses"](student, saved))
    assert after[1] < 0.75 * before[1], (before, after)


@pytest.mark.parametrize("kind", [list, torch.tensor])
def test_the_manuals_label_probabilities(manual, client, llama, kind):
    found = manual["label_probabilities"](client, kind(PROMPT), kind([3, 500, 7]))
    expected = llama.reference([*PROMPT, 0])[-1, [3, 500, 7]].exp()
    assert found == pytest.approx(expected.numpy(), rel=1e-4)
