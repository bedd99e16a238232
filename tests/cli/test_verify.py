import random
import socket
import subprocess
import sys
from functools import partial
from http.server import BaseHTTPRequestHandler

import pytest
import torch
import transformers

from tests.cli.fake_server import ACTIVE, ARRAYS, VLLM_METRICS, FakeServer
from tests.runner.environment import ROOT
from tests.support.models import Checkpoint
from vllm_gaudi_logprobs import settings
from vllm_gaudi_logprobs.cli import local, main, text
from vllm_gaudi_logprobs.cli.verify.verdict import BF16_TOLERANCE, TOP, judge
from vllm_gaudi_logprobs.client.connection import Connection
from vllm_gaudi_logprobs.scoring import reductions


@pytest.fixture
def verify(command):
    return partial(command, "verify")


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
    assert (code, summary["tokens"], summary["not_checked"]) == (0, 2048, ["server"])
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
    for line in ("log-likelihood  -", "perplexity  ", "nats at position", "PASS: 30 of 30 agree"):
        assert line in output.out


@pytest.mark.parametrize(
    "form", ["{}", "{}/", "{}/v1", "{}/v1/", "{}/v1/completions", "127.0.0.1:{port}"]
)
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


def test_two_servers_are_compared_with_a_plain_install(server, llama):
    absent = ["torch", "transformers", "vllm", "pyarrow", "tqdm", "matplotlib", "psutil"]
    code = f"import runpy, sys; sys.modules.update(dict.fromkeys({absent})); "
    code += "runpy.run_module('vllm_gaudi_logprobs', run_name='__main__')"
    with FakeServer(llama, context=40) as other:
        flags = ["verify", "--url", server.url, "--reference-url", other.url]
        run = subprocess.run([sys.executable, "-c", code, *flags], cwd=ROOT, capture_output=True)
    assert run.returncode == 0 and sum(path == ARRAYS for path, _ in server.requests) > 1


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


@pytest.mark.parametrize("status", [400, 401, 403, 501])
def test_a_gateway_may_refuse_the_array_route_in_its_own_way(verify, server, status):
    server.context, server.statuses = 40, {ARRAYS: status}
    code, summary = verify("--url", server.url)
    assert (code, summary["array_route"]) == (0, False)


def test_an_unreachable_server(verify):
    with socket.socket() as unused:
        unused.bind(("127.0.0.1", 0))
        code, summary = verify("--url", f"http://127.0.0.1:{unused.getsockname()[1]}")
    assert code == 2 and "cannot be reached" in summary["error"]


@pytest.mark.parametrize("name", ["distilbert/distilgpt2", "HuggingFaceTB/SmolLM2-135M-Instruct"])
def test_the_verdict_on_a_real_checkpoint_in_bf16(name):
    model = local.Checkpoint(name)
    prompt = model.tokenize(text.built_in())[:260]  # two chunks; bf16 is slow on many CPUs
    (reference,) = model.references([prompt], TOP)
    model.model.bfloat16()
    honest = local.LocalScorer(model, TOP).positions(prompt, TOP)

    def faults(got):
        # Only whole positions move, so only the comparison with the reference can notice.
        case = judge("", prompt, TOP, got, reference, BF16_TOLERANCE)
        return [problem for problem in case.problems if "off by" in problem]

    assert judge("", prompt, TOP, honest, reference, BF16_TOLERANCE).problems == []
    for start in range(0, 240, 20):
        chunk = honest[start : start + 16]
        for moved in (chunk[1:] + chunk[:1], random.Random(start).sample(chunk, 16)):
            assert faults(honest[:start] + moved + honest[start + 16 :])


class CountingServer(FakeServer):
    """It counts on /metrics as vLLM does. Other clients may add to the count between requests."""

    count, traffic, counter = 0, 0, 'vllm:prompt_tokens_total{engine="0",model_name="tiny"}'

    def answer(self, path, body):
        self.count += self.traffic + (path == "/v1/completions")
        answer = super().answer(path, body)
        return f"{answer}{self.counter} {self.count}.0\n" if path == "/metrics" else answer


@pytest.mark.parametrize("form", ["127.0.0.1:{}/v1", "localhost:{}", "LocalHost:{}"])
def test_a_server_is_no_reference_for_itself(verify, server, form):
    code, summary = verify("--url", server.url, "--reference-url", form.format(server.server_port))
    assert code == 2 and "names the server itself" in summary["error"]


@pytest.mark.parametrize("traffic", [0, 3])
@pytest.mark.parametrize(
    "counter", [CountingServer.counter, 'http_requests_total{handler="/v1/completions"}']
)
def test_counters_tell_a_forwarded_port_from_a_twin(verify, llama, counter, traffic):
    with CountingServer(llama, context=40) as server, CountingServer(llama, context=40) as other:
        server.counter = other.counter = counter
        server.traffic = other.traffic = traffic
        flags = ("--url", server.url, "--reference-url", other.url)
        code, summary = verify(*flags)
        assert (code, summary["largest_error"]["nats"]) == (0, 0)
        other.answer = server.answer
        assert "names the server itself" in verify(*flags)[1]["error"]


class Redirect(BaseHTTPRequestHandler):
    def do_GET(self):
        self.send_response(self.server.status)
        self.send_header("Location", f"{self.server.target}{self.path}?token=secret")
        self.end_headers()


@pytest.fixture
def redirecting(llama, server):
    with FakeServer(llama) as front:
        front.RequestHandlerClass, front.target, front.status = Redirect, server.url, 307
        yield front


@pytest.mark.parametrize("status", [301, 302, 307, 308])
def test_a_redirect_is_named_and_the_key_not_blamed(
    verify, server, redirecting, status, monkeypatch
):
    monkeypatch.setenv("VLLM_API_KEY", "key")
    server.key, redirecting.status = "key", status
    error = verify("--url", redirecting.url)[1]["error"]
    assert f"redirects to {server.url}/v1/models (HTTP {status})" in error
    assert "refused" not in error and "secret" not in error and not server.requests


def test_metrics_are_read_through_a_redirect(redirecting):
    assert ACTIVE in Connection(redirecting.url, "NO_KEY").read("/metrics").decode()


@pytest.mark.parametrize("lengths", [range(700), range(50), range(600, 700), [129]])
def test_a_refusal_for_a_known_fault_is_no_verdict(verify, server, lengths):
    def status(body):
        return 400 if len(body["prompt"]) in lengths else 200

    server.statuses = {"/v1/completions": status, ARRAYS: status}
    server.error = {"error": {"message": "known_fault soft_cap: scores would be off"}}
    code, summary = verify("--url", server.url)
    assert code == 2 and summary["error"].startswith("no verdict: the server refuses to score")
    assert "known_fault soft_cap" in summary["error"] and "ACCEPT_FAULTS" in summary["error"]
    assert ("loading" in verify.func.notes) == (lengths == [129])


def test_a_head_that_verify_cannot_imitate_is_no_failure(verify, llama, monkeypatch):
    project = local.Checkpoint.project
    monkeypatch.setattr(local.Checkpoint, "project", lambda *args: project(*args) * 2)
    code, summary = verify("--model", llama.path)
    assert code == 2 and "only a server can run" in summary["error"]


def test_a_checkpoint_that_lacks_weights_is_not_filled_at_random(verify, llama, tmp_path):
    llama.model.base_model.save_pretrained(tmp_path)
    transformers.AutoTokenizer.from_pretrained(llama.path).save_pretrained(tmp_path)
    assert "lacks 1 weight(s), such as lm_head.weight" in verify("--model", tmp_path)[1]["error"]


def test_a_blank_text_file(verify, tmp_path):
    (tmp_path / "a").write_bytes(b"\xef\xbb\xbf \r\n")
    assert "holds no text" in verify("--text-file", tmp_path / "a")[1]["error"]


def test_a_multimodal_checkpoint_is_a_reference(verify, server, llama, tmp_path):
    vision = {"model_type": "clip_vision_model", "hidden_size": 16, "intermediate_size": 16}
    vision |= {"num_hidden_layers": 2, "num_attention_heads": 1, "image_size": 32}
    config = transformers.LlavaConfig(
        vision_config=vision, text_config=llama.model.config.to_dict(), image_token_index=999
    )
    llava = transformers.LlavaForConditionalGeneration(config)
    llava.model.language_model.load_state_dict(llama.model.model.state_dict())
    llava.lm_head.load_state_dict(llama.model.lm_head.state_dict())
    llava.save_pretrained(tmp_path)
    server.tokenizer.save_pretrained(tmp_path)
    server.context = 200
    code, summary = verify("--url", server.url, "--reference-model", tmp_path)
    assert code == 0 and summary["largest_error"]["nats"] < 1e-3
    assert verify("--model", tmp_path)[0] == 0


@pytest.mark.parametrize(("setting", "scorer"), [("auto", "fused"), ("plain", "plain")])
def test_without_a_server_it_names_its_scorer(verify, llama, monkeypatch, setting, scorer):
    monkeypatch.setattr(settings, "load", lambda: settings.parse({settings.SCORER: setting}))
    assert verify("--model", llama.path)[1]["plugin"]["scorer"] == scorer


INACTIVE = {"active": False, "scorer": None, "rows_reused": 0}
PLAIN = ACTIVE.replace("fused", "plain")


@pytest.mark.parametrize(
    ("metrics", "plugin", "required"),
    [
        (VLLM_METRICS + ACTIVE, {"active": True, "scorer": "fused", "rows_reused": 0}, 0),
        (
            ACTIVE.replace("1.0\n", "0.0\n") + PLAIN,
            INACTIVE | {"active": True, "scorer": "plain"},
            0,
        ),
        (VLLM_METRICS, INACTIVE, 1),
        (VLLM_METRICS + ACTIVE.replace("1.0\n", "0.0\n"), INACTIVE, 1),
        ("go_goroutines 7\n", None, 2),
        (None, None, 2),
    ],
)
def test_it_says_whether_the_plugin_is_active(verify, server, metrics, plugin, required):
    server.context, server.metrics = 40, metrics
    server.statuses = {} if metrics else {"/metrics": 404}
    code, summary = verify("--url", server.url)
    assert (code, summary["plugin"]) == (0, plugin)
    assert verify("--url", server.url, "--require-plugin")[0] == required


def test_it_says_why_an_engine_does_not_reuse(verify, server, capsys):
    gauge = 'gaudi_logprobs_reuse_enabled{{engine="{}",reason="{}"}} {}.0\n'.format
    server.context, server.metrics = 40, ACTIVE + gauge(0, "on", 1) + gauge(1, "prefix_caching", 0)
    assert verify("--url", server.url)[1]["reuse"] == {"enabled": False, "reason": "prefix_caching"}
    assert main(["verify", "--url", server.url]) == 0
    assert "--enable-prefix-caching turns it on" in capsys.readouterr().out


def test_the_readable_report_of_a_server_without_the_plugin(server, capsys):
    server.context, server.metrics, server.statuses = 40, VLLM_METRICS, {ARRAYS: 404}
    assert main(["verify", "--url", server.url, "--require-plugin"]) == 1
    output = capsys.readouterr().out
    for line in ("plugin          NOT active", "array route     off", "FAIL: the plugin is not"):
        assert line in output


def test_a_known_fault_is_shown_and_leaves_the_verdict_alone(verify, server, capsys):
    server.context = 40
    server.statuses = {"/metrics": 404}
    assert verify("--url", server.url)[1]["known_faults"] is None
    server.statuses = {}
    assert verify("--url", server.url)[1]["known_faults"] == []
    server.metrics += 'gaudi_logprobs_known_fault{effect="all off",engine="0",fault="cap"} 1.0\n'
    code, summary = verify("--url", server.url)
    assert (code, summary["known_faults"]) == (0, [{"fault": "cap", "effect": "all off"}])
    assert main(["verify", "--url", server.url]) == 0
    assert "KNOWN FAULT     cap: all off\n" in capsys.readouterr().out


def test_it_shows_what_the_attention_check_found(verify, server, capsys):
    gauge = 'gaudi_logprobs_attention_check{{engine="{}",kind="{}",result="{}"}} {}.0\n'.format
    server.context = 40
    server.metrics += gauge(0, "window", "mended", 1) + gauge(1, "window", "mended", 1)
    server.metrics += gauge(0, "sinks", "failed", 0)  # of a model that was swapped out
    checks = verify("--url", server.url)[1]["attention_checks"]
    assert checks == [{"kind": "window", "result": "mended"}]
    assert main(["verify", "--url", server.url]) == 0
    assert "attention check window: mended\n" in capsys.readouterr().out


def test_a_quantized_server_gets_a_wider_tolerance(verify, server, llama):
    def outcome(*flags):
        code, summary = verify("--url", server.url, *flags)
        return code, summary["tolerance"], summary["quantized"]

    gauge = 'gaudi_logprobs_quantized{engine="0",method="inc"} 1.0\n'
    server.context, server.spoil_scores = 30, lambda scores: scores - 0.4
    server.statuses = {ARRAYS: 404}  # such scores have no proper entropy
    assert outcome() == (1, 0.5, [])
    with FakeServer(llama) as other:
        other.metrics += gauge
        assert outcome("--reference-url", other.url) == (0, 1, [])
    server.metrics += gauge
    assert outcome() == (0, 1, ["inc"]) and outcome("--tolerance", 0.5) == (1, 0.5, ["inc"])


def test_it_lists_what_it_did_not_check(verify, server, capsys):
    always = ["decoding", "quantization"]
    assert verify("--url", server.url)[1]["not_checked"] == always
    server.context, server.statuses = 37, {ARRAYS: 404}
    summary = verify("--url", server.url)[1]
    assert summary["not_checked"] == ["tile_edges", "reuse", "array_route", *always]
    assert "tile edge" not in str(summary["cases"]) + verify.func.notes
    assert main(["verify", "--url", server.url]) == 0
    assert "compares a server with its own checkpoint" in capsys.readouterr().out


def test_reuse_is_not_checked_on_a_server_that_reuses_nothing(verify, server):
    server.context, server.metrics = 200, VLLM_METRICS
    assert "reuse" in verify("--url", server.url)[1]["not_checked"]


def test_a_refusal_for_drift_ends_it_with_that_message(verify, server):
    server.statuses = {"/v1/completions": 400, ARRAYS: 404}
    server.error = {"error": {"message": "The request is refused (drift). Upgrade the plugin."}}
    code, summary = verify("--url", server.url)
    assert code == 2 and summary["error"].endswith("(drift). Upgrade the plugin.")


def failed(summary):
    return [case["name"] for case in summary["cases"] if case["problems"]]


def test_reused_rows_are_checked_and_fresh_cases_stay_fresh(verify, server):
    server.spoil_reused = lambda scores: scores.roll(1, 0)
    first, second = (verify("--url", server.url)[1] for _ in range(2))
    assert failed(first) == failed(second)
    assert [name.partition(",")[0] for name in failed(first)] == [
        *("repeated", "shared prefix"),  # the prompt that parts at the first edge shares no rows
        *("repeated", "shared prefix"),
    ]
    assert first["plugin"]["rows_reused"] == second["plugin"]["rows_reused"] == 3 * 640 + 128


def list_the_targets_first(answer):
    ids = answer["top_token_ids"]
    ids[:, :1] = torch.tensor(answer["prompt_token_ids"][-len(ids) :])[:, None]


def changed(field, change):
    return lambda answer: field in answer and answer.update({field: change(answer[field])})


@pytest.mark.parametrize(
    ("spoil", "problem"),
    [
        (changed("logprobs", lambda a: a.roll(1)), "the logprobs of tokens"),
        (changed("logprobs", lambda a: a[1:]), "logprobs has 197 values"),
        (changed("logprobs", lambda a: a.double()), "'<f8'"),
        (changed("logprobs", lambda a: "not an array"), "no readable logprobs"),
        (changed("ranks", lambda a: a * 9), "logs of the ranks"),
        (changed("ranks", lambda a: a * 0), "a rank is below 1"),
        (changed("top_token_ids", lambda a: a + 1), "top logprobs or their ids"),
        (changed("top_logprobs", lambda a: a.flip(1)), "not best first"),
        (changed("prompt_token_id_logprobs", lambda a: a.roll(1, 0)), "chosen ids"),
        (changed("prompt_token_id_logprobs", lambda a: a.clamp(min=-50)), "chosen ids"),
        (changed("prompt_token_id_logprobs", lambda a: a - 0.1), "for a chosen id and another"),
        (list_the_targets_first, "as the target and another"),
        (changed("entropy", lambda a: a / 0.693), "the entropies of tokens"),
        (changed("entropy", lambda a: a * torch.nan), "the entropies of tokens"),
        (changed("prompt_token_ids", lambda ids: ids[1:]), "is not the prompt"),
        (changed("usage", lambda usage: {}), "usage does not count"),
    ],
)
def test_each_field_of_the_array_route_is_checked(verify, server, spoil, problem):
    server.context, server.spoil_arrays = 200, spoil
    code, summary = verify("--url", server.url)
    assert (code, summary["array_route"]) == (1, True) and problem in problems(summary)
    assert all("arrays" in name for name in failed(summary))


def test_an_error_past_the_start_offset_is_placed_in_the_prompt(verify, server):
    def spoil(answer):
        if len(answer["logprobs"]) == 99:
            answer["logprobs"][10] -= 5

    server.context, server.spoil_arrays = 200, spoil
    _, summary = verify("--url", server.url)
    assert summary["largest_error"]["position"] == 110 and "token 110 is off" in problems(summary)


@pytest.mark.parametrize(("arrays", "factor"), [(True, 1.3), (False, 0.2)])
def test_entropy_is_checked_against_another_server(verify, server, llama, arrays, factor):
    with FakeServer(llama, context=100, arrays=arrays) as other:
        flags = ("--url", server.url, "--reference-url", other.url)
        assert verify(*flags)[0] == 0
        server.spoil_arrays = changed("entropy", lambda a: a * factor)
        assert "the entropies" in problems(verify(*flags)[1])


@pytest.fixture
def proxy(llama, monkeypatch):
    with FakeServer(llama, context=40) as proxy:
        for name in ("no_proxy", "NO_PROXY"):
            monkeypatch.delenv(name, raising=False)
        monkeypatch.setenv("http_proxy", proxy.url.replace("//", "//me:secret@"))
        yield proxy


@pytest.mark.parametrize("host", ["127.0.0.1", "localhost"])
def test_loopback_and_its_key_do_not_go_to_a_proxy(verify, server, proxy, monkeypatch, host):
    server.context, server.key = 40, "key"
    monkeypatch.setenv("VLLM_API_KEY", "key")
    assert verify("--url", f"http://{host}:{server.server_port}")[0] == 0
    assert not proxy.requests


def test_another_host_goes_through_the_proxy_which_errors_name(verify, proxy):
    assert verify("--url", "http://vllm.invalid")[0] == 0  # only the proxy sees this name
    proxy.statuses, proxy.error = {"/v1/models": 502, "/health": 502}, "Bad Gateway"
    error = verify("--url", "http://vllm.invalid")[1]["error"]
    assert f"through the proxy 127.0.0.1:{proxy.server_port}" in error
    assert "dead" not in error and "secret" not in error
