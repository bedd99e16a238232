import json
import random
import socket
import sys

import pytest
import torch

from tests.cli.fake_server import FakeServer
from tests.support.models import Checkpoint
from vllm_gaudi_logprobs.cli import local, main, text
from vllm_gaudi_logprobs.cli.verdict import BF16_TOLERANCE, TOP, judge
from vllm_gaudi_logprobs.scoring import reductions


@pytest.fixture
def verify(capsys, monkeypatch):
    for name in ("VLLM_API_KEY", "REFERENCE_API_KEY"):
        monkeypatch.delenv(name, raising=False)
    monkeypatch.setattr(local, "has_hpu", lambda: False)

    def run(*arguments):
        code = main(["verify", "--json", *map(str, arguments)])
        output = capsys.readouterr()
        summary = json.loads(output.out, parse_constant=pytest.fail)
        assert summary["ok"] == (code == 0)
        if code == 2:
            assert (
                output.err.endswith(f"error: {summary['error']}\n") and "\n" not in summary["error"]
            )
        return code, summary

    return run


@pytest.fixture
def server(llama):
    with FakeServer(llama) as server:
        yield server


def problems(summary):
    return " ".join(problem for case in summary["cases"] for problem in case["problems"])


@pytest.mark.parametrize(
    "head",
    [
        {},
        {"family": "gemma2", "head_dim": 32, "final_logit_softcapping": 3.0},
        {"family": "granite", "logits_scaling": 2.0},
    ],
)
def test_without_a_server(verify, head, tmp_path):
    model = Checkpoint.random(tmp_path, **head)
    code, summary = verify("--model", model.path, "--plot", tmp_path / "errors.png")
    assert (code, summary["tokens"]) == (0, 2048)
    assert summary["perplexity"] == pytest.approx(summary["reference_perplexity"], rel=1e-5)
    assert summary["largest_error"]["nats"] < 1e-3
    assert (tmp_path / "errors.png").read_bytes().startswith(b"\x89PNG")


def test_without_a_server_a_wrong_row_is_found(verify, llama, monkeypatch):
    def off_in_row_9(reduce):
        return lambda logits, target, *rest: reduce(
            logits, target - (torch.arange(len(target)) == 9)[:, None] * 1.0, *rest
        )

    for name in ("plain", "fused"):
        monkeypatch.setattr(reductions, name, off_in_row_9(getattr(reductions, name)))
    code, summary = verify("--model", llama.path)
    assert code == 1 and summary["largest_error"]["position"] % 256 == 10


def test_the_readable_report(llama, server, capsys):
    assert main(["verify", "--url", server.url]) == 0
    output = capsys.readouterr()
    assert "asking concurrently" in output.err
    for line in ("log-likelihood  -", "perplexity  ", "nats at position", "PASS: 24 of 24 agree"):
        assert line in output.out


@pytest.mark.parametrize("form", ["{}", "{}/", "{}/v1", "{}/v1/", "127.0.0.1:{port}"])
def test_forms_of_the_url(verify, server, form):
    server.context = 40
    code, summary = verify("--url", form.format(server.url, port=server.server_port))
    assert (code, summary["model"], summary["tokens"]) == (0, "tiny", 39)


def test_another_server_as_the_reference_needs_no_torch_and_gets_its_own_key(
    verify, server, llama, monkeypatch
):
    monkeypatch.setitem(sys.modules, "vllm_gaudi_logprobs.cli.local", None)
    monkeypatch.setenv("VLLM_API_KEY", "first")
    monkeypatch.setenv("REFERENCE_API_KEY", "second")
    with FakeServer(llama, context=200) as other:
        server.key, other.key = "first", "second"
        code, summary = verify("--url", server.url, "--reference-url", other.url)
    assert (code, summary["tokens"], other.keys_seen) == (0, 199, {"Bearer second"})


def in_one_chunk(change):
    return lambda scores: torch.cat([scores[:256], change(scores[256:288]), scores[288:]])


@pytest.mark.parametrize(
    "change",
    [lambda rows: rows.roll(1, 0), lambda rows: rows.flip(0), lambda rows: rows * torch.nan],
)
def test_one_chunk_out_of_place_fails(verify, server, change, tmp_path):
    server.spoil_scores = in_one_chunk(change)
    code, summary = verify("--url", server.url, "--plot", tmp_path / "errors.svg")
    assert code == 1 and not summary["cases"][-1]["problems"]
    assert all(case["problems"] for case in summary["cases"][:2])


def each_entry(change):
    return lambda entries: [change(entry) for entry in entries[1:]]


def swap_best_two(entry):
    for value in entry.values():
        value["rank"] = (
            {1: 2, 2: 1}.get(value["rank"], value["rank"]) if len(entry) > 2 else value["rank"]
        )


def other_top_ids(entry):
    for token in list(entry)[1:]:
        entry[token + 5000] = entry.pop(token)


def wild_rank(entry):
    target = next(iter(entry.values()))
    target["rank"] *= 9 if target["rank"] > TOP else 1


@pytest.mark.parametrize(
    ("spoil", "problem"),
    [
        (lambda entries: entries.extend(entries[1:]), "1397 entries for 699 tokens"),
        (lambda entries: entries.__delitem__(slice(1, None)), "1 entries for 699 tokens"),
        (each_entry(lambda entry: entry.pop(next(iter(entry)))), "lacks the prompt's token"),
        (each_entry(swap_best_two), "not best first"),
        (each_entry(other_top_ids), "top logprobs or their ids"),
        (each_entry(wild_rank), "logs of the ranks"),
    ],
)
def test_wrong_ids_ranks_or_order_fail(verify, server, spoil, problem):
    server.spoil_entries = spoil
    code, summary = verify("--url", server.url)
    assert code == 1 and problem in problems(summary)


def test_a_small_bias_shows_in_the_sum_unless_it_is_tolerated(verify, server):
    server.spoil_scores = lambda scores: scores - 0.2
    assert "the log-likelihood is" in problems(verify("--url", server.url)[1])
    assert verify("--url", server.url, "--tolerance", 2)[0] == 0


@pytest.mark.parametrize(
    ("statuses", "arguments", "cause"),
    [
        ({"/v1/models": 401}, [], "refused the API key (HTTP 401); set VLLM_API_KEY"),
        ({}, ["--model", "huge"], "has no model 'huge'; it serves ['tiny']"),
        ({"/v1/completions": 500, "/health": 503}, [], "is dead (HTTP 500)"),
        ({"/v1/completions": 0}, [], "its engine may be dead"),
        ({"/v1/completions": 500}, [], "answered HTTP 500: no; see the server's log"),
        ({"/tokenize": 404}, [], "/tokenize answered HTTP 404"),
        ({}, ["--text-file", text.__file__], "the context has room for 699"),
        ({}, ["--text-file", "/no/such/file"], "cannot read /no/such/file"),
        ({}, ["--reference-model", "/no/such/model"], "cannot load /no/such/model"),
        ({}, ["--plot", "/no/such/plot.png"], "cannot write"),
        ({}, ["--plot", "plot.doc"], "cannot draw a .doc file"),
    ],
)
def test_what_prevents_a_verdict_is_one_line_and_exit_2(verify, server, statuses, arguments, cause):
    server.statuses = statuses
    code, summary = verify("--url", server.url, *arguments)
    assert code == 2 and cause in summary["error"]


def test_an_unreachable_server(verify):
    with socket.socket() as unused:
        unused.bind(("127.0.0.1", 0))
        code, summary = verify("--url", f"http://127.0.0.1:{unused.getsockname()[1]}")
    assert code == 2 and "cannot be reached" in summary["error"]


@pytest.mark.parametrize("name", ["distilbert/distilgpt2", "HuggingFaceTB/SmolLM2-135M-Instruct"])
def test_the_verdict_on_a_real_checkpoint_in_bf16(name):
    model = local.Checkpoint(name)
    prompt = model.tokenize(text.built_in())[:260]  # two chunks; bf16 is slow on many CPUs
    reference = model.reference(prompt)
    model.model.bfloat16()
    honest = model.score(prompt, print)

    def faults(got):
        # Only whole positions move, so only the comparison with the reference can notice.
        case = judge("", prompt, TOP, got, reference, BF16_TOLERANCE)
        return [problem for problem in case.problems if "off by" in problem]

    assert judge("", prompt, TOP, honest, reference, BF16_TOLERANCE).problems == []
    for start in range(0, 240, 20):
        chunk = honest[start : start + 16]
        for moved in (chunk[1:] + chunk[:1], random.Random(start).sample(chunk, 16)):
            assert faults(honest[:start] + moved + honest[start + 16 :])


def test_a_server_is_no_reference_for_itself(verify, server):
    code, summary = verify("--url", server.url, "--reference-url", f"{server.url}/v1")
    assert code == 2 and "names the server itself" in summary["error"]


def test_a_head_that_verify_cannot_imitate_is_no_failure(verify, llama, monkeypatch):
    project = local.Checkpoint._project
    monkeypatch.setattr(local.Checkpoint, "_project", lambda *args: project(*args) * 2)
    code, summary = verify("--model", llama.path)
    assert code == 2 and "only `verify --url` can check" in summary["error"]
