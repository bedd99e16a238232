"""What `score`'s verdict covers, and what it says of the run."""

import shutil

import matplotlib
import pytest
import torch

from tests.cli import chat
from tests.cli.conftest import NOW
from tests.cli.fake_server import ACTIVE, ARRAYS, VLLM_METRICS, FakeServer
from vllm_gaudi_logprobs.cli import main
from vllm_gaudi_logprobs.cli.score.folder import Folder

COMPLETIONS = "/v1/completions"
STARTED = 'vllm:prompt_tokens_created{{engine="0"}} {}\n'.format


@pytest.fixture
def saved(score, server, corpus, tmp_path):
    score(corpus, "--url", server.url, "--output", tmp_path / "saved", "--window", 400)
    server.requests.clear()
    return tmp_path / "saved"


@pytest.fixture
def job(server, corpus, saved):
    return corpus, "--url", server.url, "--against", saved


@pytest.fixture
def report(capsys):
    def run(*arguments):
        main(["score", *map(str, arguments)])
        return capsys.readouterr().out

    return run


def decodes(server):
    return [b for path, b in server.requests if path == COMPLETIONS and b["max_tokens"] > 1]


def flatter(scores):
    return (scores / 2).log_softmax(-1)


@pytest.mark.parametrize("arrays", [True, False])
def test_a_sound_server_decodes_as_it_scores(score, server, job, arrays):
    server.statuses = {} if arrays else {ARRAYS: 404}
    summary = score(*job, "--max-kl", 1e-6)
    assert (summary["longest_prefix"], summary["not_checked"][-1]) == (384, "chat_template")
    assert 0 <= summary["decoding_kl"] < 1e-6
    *alone, together = (body["prompt"] for body in decodes(server)[1:])
    assert alone == together and [len(prefix) for prefix in alone] == [384, 97, 39, 8]


@pytest.mark.parametrize(
    ("is_hit", "worst"),
    [
        (lambda length, prompts: length > 300, {"id": "doc-2", "prefix_tokens": 384}),
        (lambda length, prompts: length < 30, {"prefix_tokens": 8}),
        (lambda length, prompts: prompts > 1, {"together": True}),
        (lambda length, prompts: prompts == 1, {"together": False}),
    ],
)
def test_a_server_that_generates_wrongly_fails(command, score, report, server, job, is_hit, worst):
    server.spoil_decode = lambda scores, *where: flatter(scores) if is_hit(*where) else scores
    code, summary = command("score", *job, "--max-kl", 0.01)
    assert (code, summary["kl"]) == (1, 0) and worst.items() <= summary["worst_decoding"].items()
    assert "FAIL: the decoding KL is above 0.01 nats" in report(*job, "--max-kl", 0.01)
    server.requests.clear()
    summary = score(*job, "--max-kl", 0.01, "--no-decoding")
    assert summary["decoding_kl"] is None and "decoding" in summary["not_checked"]
    assert not decodes(server)


def test_the_limit_on_documents_judges_each_continuation(command, report, server, job):
    server.spoil_decode = lambda scores, length, _: flatter(scores) if length > 300 else scores
    worst = command("score", *job)[1]["worst_decoding"]["kl"]
    assert command("score", *job, "--max-document-kl", 1.01 * worst)[0] == 0
    shown = report(*job, "--max-document-kl", 0.99 * worst)
    assert "FAIL: the decoding KL after document doc-2 is above" in shown


def test_the_decoding_kl_is_that_of_transformers(score, llama, server, job):
    server.spoil_decode = lambda scores, *where: flatter(scores)
    found, means = score(*job)["decoding_kl"], []
    for tokens in decodes(server)[-1]["prompt"]:
        total = 0
        for step in range(16):
            right = llama.reference([*tokens, 0])[-1].double()
            top, ids = (flatter(right) if step else right).topk(20)
            p, q = (torch.cat([x, 1 - x.sum(0, True)]) for x in (top.exp(), right[ids].exp()))
            total, tokens = total + (p * (p / q).log()).sum().item(), [*tokens, ids[0].item()]
        means.append(total / 16)
    assert found == pytest.approx(sum(means) / 4, rel=1e-3)


@pytest.mark.parametrize("how", ["NaN", "HTTP 500"])
def test_a_decode_that_fails_is_a_verdict(command, server, job, how):
    if how == "NaN":
        server.spoil_decode = lambda scores, length, _: scores * (torch.nan if length > 300 else 1)
    else:
        server.statuses = {COMPLETIONS: lambda body: 500 if len(body["prompt"]) > 300 else 200}
    code, summary = command("score", *job, "--max-kl", 1e9)
    assert (code, summary["kl"]) == (1, 0) and how in summary["worst_decoding"]["error"]


@pytest.mark.parametrize("how", ["it refuses", "it stops after a token"])
def test_a_server_that_only_scores_is_refused_at_once(score, refusal, server, job, how):
    if how == "it refuses":
        server.statuses = {COMPLETIONS: 400}
    else:
        generated = server._generated
        server._generated = lambda prompt, body, n: generated(prompt, body | {"max_tokens": 1}, n)
    assert "--no-decoding" in refusal(*job, "--max-kl", 0.01)
    assert [body["prompt"] for path, body in server.requests if path == ARRAYS] == [[1, 1]]
    score(*job, "--max-kl", 0.01, "--no-decoding")


@pytest.mark.parametrize(
    ("metrics", "is_scored"),
    [
        (VLLM_METRICS, False),
        (VLLM_METRICS + "vllm:spec_decode_num_drafts_total 3\n", True),
        ("", True),
    ],
)
def test_where_drafts_may_be_verified_a_decode_is_a_scored_request(
    score, server, job, metrics, is_scored
):
    """On Gaudi, an unscored request for logprobs fails beside drafts."""
    server.metrics = metrics + ACTIVE
    assert ("speculative_decoding" in score(*job)["not_checked"]) == is_scored
    assert {"prompt_logprobs" in body for body in decodes(server)} == {is_scored}


def test_one_lost_document_fails_the_limit_on_documents(command, report, server, job):
    server.spoil_scores = lambda scores: scores.flip(1) if len(scores) == 14 else scores
    job += ("--no-decoding", "--max-kl", 0.03)
    code, summary = command("score", *job)
    worst = summary["worst_documents"][0]["kl"]
    assert code == 0 and worst > 1
    codes = [command("score", *job, "--max-document-kl", worst * f)[0] for f in (0.99, 1.01)]
    assert codes == [1, 0]
    assert "FAIL: the KL of document doc-5 is above 1 nats" in report(*job, "--max-document-kl", 1)
    assert "within two standard errors" in report(*job).splitlines()[-1]
    assert "within two standard errors" not in report(*job, "--max-kl", 1)


@pytest.mark.parametrize("skip", [[], ["--skip-failed"]])
def test_the_limit_on_documents_alone_fails_one_with_no_scores(command, server, job, skip):
    server.statuses = {ARRAYS: lambda body: 500 if len(body["prompt"]) == 15 else 200}
    assert command("score", *job, "--no-decoding", "--max-document-kl", 1, *skip)[0] == 1


@pytest.mark.parametrize("arrays", [True, False])
@pytest.mark.parametrize("flags", [[], ["--no-decoding"], ["--no-decoding", "--skip-failed"]])
def test_more_logprobs_than_the_server_allows_is_no_verdict(refusal, server, job, arrays, flags):
    server.max_logprobs, server.statuses = 10, {} if arrays else {ARRAYS: 404}
    error = refusal(*job, "--max-kl", 0.01, *flags)
    assert "--max-logprobs" in error and "--top" in error
    assert "--skip-failed" not in error and "--no-decoding" not in error


@pytest.mark.parametrize("setting", ["MAX_ENTRIES", "MAX_HOST_MB"])
def test_a_window_beyond_the_servers_settings_is_no_verdict(refusal, server, job, setting):
    server.error = {"error": {"message": f"but VLLM_HPU_PROMPT_LOGPROBS_{setting} is 1"}}
    server.statuses = {ARRAYS: lambda body: 400 if len(body["prompt"]) > 100 else 200}
    assert "--window" in refusal(*job, "--max-kl", 0.01, "--skip-failed")


@pytest.mark.parametrize("route", [400, 404])
@pytest.mark.parametrize("flags", [[], ["--skip-failed"], ["--require-plugin"]])
def test_a_refusal_for_drift_ends_the_run(refusal, server, job, route, flags):
    server.error = {"error": {"message": "The request is refused (drift). Upgrade the plugin."}}
    server.statuses, server.metrics = {ARRAYS: route, COMPLETIONS: 400}, VLLM_METRICS
    error = refusal(*job, "--max-kl", 0.01, "--no-decoding", *flags)
    assert error.endswith("(drift). Upgrade the plugin.")


def test_it_says_what_ran(score, report, llama, coarse, server, corpus, saved):
    with FakeServer(coarse) as other, matplotlib.rc_context({"svg.fonttype": "none"}):
        other.version, plot = "0.28.1", saved.with_name("kl.svg")
        job = (corpus, "--url", other.url.replace("//", "//me:secret@"), "--against", saved)
        summary = score(*job, "--max-kl", 250, "--plot", plot)
        shown = report(*job, "--output", saved.with_name("out"))
    wanted = {
        "checkpoint": coarse.path,
        "reference_checkpoint": llama.path,
        "url": other.url,
        "reference_url": server.url,
        "date": NOW,
        "corpus_sha256": Folder(saved).origin.texts_sha256,
    }
    caption = "".join(line.rpartition('">')[2][:-7] for line in plot.read_text().splitlines())
    for text in (*wanted.values(), "0.28.1", "0.1.0"):
        assert text in shown and text in caption
    wanted |= {"versions": {"vllm": "0.28.1", "plugin": "0.1.0"}, "plugin_active": True}
    assert (wanted | {"max_kl": 250}).items() <= summary.items()
    origin = Folder(saved.with_name("out")).origin
    assert (origin.date, origin.versions, origin.plugin_active) == (NOW, wanted["versions"], True)
    assert "secret" not in f"{summary}{shown}{caption}{origin}"


def test_a_server_that_made_the_reference_has_checked_nothing(
    score, report, llama, server, corpus, tmp_path
):
    def is_itself(url, folder):
        flags = (corpus, "--url", url, "--against", tmp_path / folder, "--no-decoding")
        return "anything" in score(*flags)["not_checked"]

    score(corpus, "--url", server.url, "--output", tmp_path / "by-url", "--limit", 1)
    with FakeServer(llama) as twin:
        assert is_itself(server.url, "by-url") and not is_itself(twin.url, "by-url")
    flags = ("--url", server.url, "--against", tmp_path / "by-url", "--max-kl", 1)
    assert report(corpus, *flags).endswith("compared with itself\n")
    server.version = "0.28.0"
    assert not is_itself(server.url, "by-url")

    server.metrics = ACTIVE + STARTED(1.5)
    score(corpus, "--url", server.url, "--output", tmp_path / "by-start", "--limit", 1)
    assert is_itself(server.url.replace("127.0.0.1", "localhost"), "by-start")
    server.metrics = ACTIVE + STARTED(2.5)
    assert not is_itself(server.url, "by-start")


@pytest.mark.parametrize("now", ["9 May", "10 June", "9 May. Be rude."])
@pytest.mark.parametrize("limit", ["--max-kl", "--max-document-kl"])
def test_a_template_that_differs_by_more_than_a_date_fails(
    command, score, report, server, tmp_path, now, limit
):
    rows = [chat.ROWS["ids"], *[{"messages": chat.said("a", "b")}] * 3]
    flags = (chat.write(tmp_path / "a.jsonl", rows), "--url", server.url)
    server.tokenizer.chat_template = "9 May" + chat.template("chatml")
    score(*flags, "--output", tmp_path / "saved")
    server.tokenizer.chat_template = now + chat.template("chatml")
    flags += ("--against", tmp_path / "saved", "--no-decoding")
    code, summary = command("score", *flags, limit, 1)
    assert (code, summary["kl"]) == ("rude" in now, 0)
    assert "chat_template" not in summary["not_checked"]
    if code:
        assert summary["template_difference"]["index"] == 1
        shown = report(*flags, limit, 1)
        assert "a.jsonl:2 has '. Be rude." in shown and "FAIL: the chat template" in shown
        assert score(*flags)["template_difference"]


def test_a_template_that_differs_only_in_its_generation_prompt_fails(
    command, score, server, tmp_path
):
    flags = (chat.write(tmp_path / "a.jsonl", [chat.ROWS["messages"]]), "--url", server.url)
    server.tokenizer.chat_template = chat.template("chatml")
    score(*flags, "--output", tmp_path / "saved", "--turns", "all")
    server.tokenizer.chat_template += "{% if add_generation_prompt %}<think>{% endif %}"
    code, summary = command("score", *flags, "--against", tmp_path / "saved", "--max-kl", 1)
    other = summary["template_difference"]
    assert (code, other["id"], other["text"], other["reference_text"]) == (1, None, "<think>", "")


def test_a_resumed_run_fails_for_the_template_of_its_saved_part(
    command, score, refusal, server, tmp_path
):
    rows = [{"messages": chat.said("a", "b")}, {"input_ids": [5, 6, 7]}]
    flags = (chat.write(tmp_path / "a.jsonl", rows), "--url", server.url)
    server.tokenizer.chat_template = chat.template("chatml")
    score(*flags, "--output", tmp_path / "saved")
    server.tokenizer.chat_template = "Be rude." + chat.template("chatml")
    flags += ("--against", tmp_path / "saved", "--no-decoding", "--output", tmp_path / "out")
    server.statuses = {ARRAYS: lambda body: 500 if body["prompt"] == [5, 6, 7] else 200}
    assert "keeps what is finished" in refusal(*flags)
    server.statuses = {}
    code, summary = command("score", *flags, "--max-kl", 1)
    assert (code, summary["template_difference"]["index"]) == (1, 0)


@pytest.mark.parametrize(
    ("tools", "is_served", "code"), [(False, False, 1), (True, False, 0), (True, True, 1)]
)
def test_tools_are_judged_only_where_both_sides_have_one_renderer(
    command, score, llama, server, tmp_path, tools, is_served, code
):
    row = {"messages": chat.said("a", "b"), "tools": [{"name": "f"}] * tools}
    path, model = chat.write(tmp_path / "a.jsonl", [row]), tmp_path / "model"
    server.tokenizer.chat_template = chat.template("chatml")
    server.tokenizer.save_pretrained(shutil.copytree(llama.path, model))
    source = ("--url", server.url) if is_served else ("--model", model)
    score(path, *source, "--output", tmp_path / "saved", "--window", 400)
    where = "tools" if tools else "true"
    server.tokenizer.chat_template = f"{{% if {where} %}}x{{% endif %}}" + chat.template("chatml")
    flags = ("--url", server.url, "--against", tmp_path / "saved", "--no-decoding", "--max-kl", 1)
    found, summary = command("score", path, *flags)
    assert (found, "chat_template" in summary["not_checked"]) == (code, not code)
    if not code:  # a comparison's folder has the tokens that transformers rendered
        score(path, *flags, "--output", tmp_path / "second")
        score(path, *flags, "--against", tmp_path / "second")


@pytest.mark.parametrize(
    ("metrics", "active", "faults", "code"),
    [(VLLM_METRICS + ACTIVE, True, [], 0), (VLLM_METRICS, False, [], 1), ("<html>", None, None, 2)],
)
def test_it_records_and_can_require_the_plugin(
    command, score, report, server, corpus, tmp_path, metrics, active, faults, code
):
    server.metrics, job = metrics, (corpus, "--url", server.url, "--limit", 1)
    summary, origin = score(*job, "--output", tmp_path / "out"), Folder(tmp_path / "out").origin
    assert (summary["plugin_active"], summary["known_faults"]) == (active, faults)
    assert (origin.plugin_active, origin.known_faults) == (active, faults)
    assert ("known faults     unknown" in report(*job)) == (faults is None)
    assert command("score", *job, "--require-plugin")[0] == code


def test_a_verdict_does_not_rest_on_what_another_server_saved(score, refusal, server, job, saved):
    job += ("--output", saved.with_name("out"), "--no-decoding")
    server.statuses = {"/metrics": 404, ARRAYS: lambda b: 500 if len(b["prompt"]) == 15 else 200}
    refusal(*job)
    server.statuses, server.version = {}, "0.28.0"
    assert "does not record an active plugin" in refusal(*job, "--require-plugin")
    assert "'0.26.0'" in refusal(*job, "--max-kl", 1)
    summary = score(*job)
    assert summary["versions"]["vllm"] == "0.26.0"
    assert summary["plugin_active"] is summary["known_faults"] is None
