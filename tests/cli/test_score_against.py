"""`score --against`."""

import json
import shutil

import matplotlib
import numpy as np
import pandas as pd
import pytest
from hypothesis import given
from hypothesis import strategies as st

from tests.cli import chat, oracle
from tests.cli.fake_server import ARRAYS, FakeServer
from tests.support.models import Checkpoint
from vllm_gaudi_logprobs.cli import main
from vllm_gaudi_logprobs.cli.score import divergence
from vllm_gaudi_logprobs.cli.score.means import Mean
from vllm_gaudi_logprobs.cli.score.outcomes import Scores

LENGTHS = [39, 1559, 14, 799, 1]  # the scored tokens of each document


@pytest.fixture
def saved(score, server, corpus, tmp_path):
    flags = ("--window", 400, "--stride", 300)
    score(corpus, "--url", server.url, "--output", tmp_path / "saved", *flags)
    return tmp_path / "saved"


@pytest.fixture
def other(coarse):
    with FakeServer(coarse) as server:
        yield server


@pytest.mark.parametrize("where", ["arrays", "here"])
def test_the_figures_are_those_of_transformers(
    score, llama, coarse, other, corpus, texts, saved, where
):
    flags = ["--model", coarse.path] if where == "here" else ["--url", other.url]
    summary = score(corpus, *flags, "--against", saved, "--plot", saved.with_name("kl.png"))
    exact, bound, covered, agrees = oracle.divergences(llama, coarse, texts, 400, 300, top=20)
    ours, theirs = (oracle.logprobs(m, texts, 400, 300).mean().neg().exp() for m in (coarse, llama))
    wanted = {"kl": bound.mean(), "covered_mass": covered.mean()}
    wanted |= {
        "perplexity": ours,
        "reference_perplexity": theirs,
        "perplexity_ratio": ours / theirs,
    }
    paired = oracle.logprobs(coarse, texts, 400, 300) - oracle.logprobs(llama, texts, 400, 300)
    wanted["perplexity_ratio_standard_error"] = (
        ours / theirs * oracle.standard_error(paired, LENGTHS)
    )
    wanted["kl_standard_error"] = oracle.standard_error(bound, LENGTHS)
    wanted["top1_agreement"] = agrees.double().mean()
    for name, value in wanted.items():
        assert summary[name] == pytest.approx(value.item(), rel=1e-3), name
    assert 0.01 < summary["kl"] < exact.mean()
    for percent, value in summary["kl_percentiles"].items():
        expected = np.percentile(bound, float(percent), method="inverted_cdf")
        assert value == pytest.approx(expected, rel=0.01)
    means = [part.mean().item() for part in bound.split(LENGTHS)]
    worst = sorted(zip(means, ("doc-0", "doc-2", "doc-5", "doc-6", "doc-7"), strict=True))[::-1]
    assert [(d["kl"], d["id"]) for d in summary["worst_documents"]] == [
        (pytest.approx(mean, rel=1e-3), name) for mean, name in worst
    ]
    assert [it["kl"] for it in summary["worst_tokens"]] == pytest.approx(
        bound.topk(5).values.tolist(), rel=1e-3
    )
    assert saved.with_name("kl.png").read_bytes().startswith(b"\x89PNG")


def test_a_model_is_at_no_distance_from_itself(score, server, corpus, saved):
    plot = saved.with_name("kl.svg")
    summary = score(corpus, "--url", server.url, "--against", saved, "--plot", plot)
    assert (summary["kl"], summary["top1_agreement"], summary["perplexity_ratio"]) == (0, 1, 1)


def test_without_the_array_route_the_bound_is_looser(score, command, other, corpus, saved):
    tight = score(corpus, "--url", other.url, "--against", saved)
    other.statuses = {ARRAYS: 404}
    loose = score(corpus, "--url", other.url, "--against", saved)
    assert tight["kl"] / 2 < loose["kl"] < tight["kl"] and "looser bound" in command.notes
    assert loose["top1_agreement"] == tight["top1_agreement"]


@given(st.integers(0, 2**32), st.integers(1, 30), st.sampled_from([0.01, 1, 30]))
def test_the_bound_is_never_above_the_exact_kl(seed, top, spread):
    random = np.random.default_rng(seed)
    logits = random.normal(size=(2, 8, 30)) * spread
    logits[0, :, 0] = -np.inf
    log_p, log_q = logits - np.logaddexp.reduce(logits, -1, keepdims=True)
    exact = (np.exp(log_p) * (log_p - log_q).clip(min=-1e9)).sum(-1)
    ids, ceiling = np.argsort(-log_p)[:, :top], np.sort(log_q)[:, -top, None]
    saved, chosen = (np.take_along_axis(x, ids, 1) for x in (log_p, log_q))
    tight = divergence.lower_bound(saved, chosen, ceiling)
    loose = divergence.lower_bound(saved, np.where(chosen < ceiling, np.nan, chosen), ceiling)
    assert (loose >= 0).all() and (loose <= tight + 1e-4).all() and (tight <= exact + 1e-3).all()
    assert top < 30 or tight == pytest.approx(exact, abs=1e-3)


@pytest.mark.parametrize(("tied", "agrees"), [(1, False), (2, True), (4, True), (5, False)])
def test_only_a_tie_between_a_few_tokens_is_an_agreement(tied, agrees):
    """The reference's best token is this model's second."""
    top, ids = np.log([[0.1] * tied + [0.05] * (8 - tied)]), np.arange(8)[None]
    scores = Scores(top[:, 0], np.ones(1), ids, top)
    saved = Scores(top[:, 0], np.ones(1), ids[:, 1:2], top[:, :1])
    assert divergence.compared(scores, top[:, 1:2], saved, None).top1_agrees.tolist() == [agrees]


@pytest.mark.parametrize(("tied", "least", "most"), [(2, 1, 1), (1000, 0, 0.02)])
def test_a_model_whose_logits_are_all_equal_does_not_agree(
    score, server, corpus, saved, tied, least, most
):
    server.spoil_scores = lambda s: s.clamp(max=s.topk(tied).values[:, -1:]).log_softmax(-1)
    assert least <= score(corpus, "--url", server.url, "--against", saved)["top1_agreement"] <= most


@pytest.mark.parametrize("lengths", [[300] * 30, [9000], [9000] + [3] * 30])
def test_a_standard_error_is_the_spread_of_the_mean_over_corpora(lengths):
    """The values share a level for 100 tokens, so an error over tokens is 7 times too small."""
    random, means = np.random.default_rng(0), [Mean() for _ in range(200)]
    for mean in means:
        for n in lengths:
            mean.add(random.normal(size=n // 100 + 1).repeat(100)[:n] + random.normal(size=n))
    spread = np.std([mean.value for mean in means])
    assert np.mean([mean.error() for mean in means]) == pytest.approx(spread, rel=0.2)


def chosen_times(factor):
    field = "prompt_token_id_logprobs"
    return lambda answer: field in answer and answer[field].mul_(factor)


def test_the_gate(score, command, other, corpus, saved):
    flags = (corpus, "--url", other.url, "--against", saved)
    kl = score(*flags)["kl"]
    assert [command("score", *flags, "--max-kl", kl * f)[0] for f in (0.99, 1.01)] == [1, 0]

    other.spoil_arrays = chosen_times(np.inf)
    code, summary = command("score", *flags, "--max-kl", 1e9)
    assert (code, summary["kl"]) == (1, None)


@pytest.mark.parametrize("skip", [[], ["--skip-failed"]])
@pytest.mark.parametrize("sound", [[14], []])
def test_the_gate_fails_a_model_that_cannot_score_a_document(
    command, server, corpus, saved, capsys, skip, sound
):
    server.spoil_scores = lambda scores: scores * (1 if len(scores) in sound else np.nan)
    flags = [corpus, "--url", server.url, "--against", saved, "--max-kl", 0.01, *skip]
    code, summary = command("score", *flags, "--output", saved.with_name("out"))
    assert code == 1 and "NaN" in json.dumps(summary)
    if skip and sound:
        assert (summary["kl"], summary["lost_documents"]) == (0, 4)
        assert main(["score", *map(str, flags)]) == 1
        assert "FAIL: this model gave no scores for 4 document(s)" in capsys.readouterr().out


def test_the_gate_passes_over_what_the_reference_could_not_score(score, server, corpus, tmp_path):
    server.spoil_scores = lambda scores: scores * (np.nan if len(scores) == 14 else 1)
    flags = (corpus, "--url", server.url, "--skip-failed")
    score(*flags, "--output", tmp_path / "saved")
    assert score(*flags, "--against", tmp_path / "saved", "--max-kl", 0.01)["lost_documents"] == 0


def test_the_worst_tokens_show_where_the_damage_is(score, server, tmp_path):
    server.tokenizer = chat.tokenizer("chatml")
    messages = chat.said("Who?", "Only Zoo is damaged", "And?", "This last turn is quite sound.")
    flags = (chat.write(tmp_path / "a.jsonl", [{"messages": messages}]), "--url", server.url)
    score(*flags, "--output", tmp_path / "saved")
    tokens, _ = chat.expected({"messages": messages}, "chatml")
    place = tokens.index(server.tokenizer.convert_tokens_to_ids("Z"))

    def spoil(scores):
        scores = scores.clone()
        scores[place - 1 : place] = scores[place - 1 : place].flip(1)
        return scores

    server.spoil_scores = spoil
    summary = score(*flags, "--against", tmp_path / "saved")
    worst = summary["worst_tokens"][0]
    assert (worst["id"], worst["position"], worst["token"]) == ("a.jsonl:1", place, "Z")
    assert worst["context"].endswith("assistant\nOnly ") and worst["after"] == "oo is da"
    assert worst["logprob"] != worst["reference_logprob"] and summary["kl_standard_error"] is None
    assert "Only Zoo" in summary["worst_documents"][0]["text"]


def test_a_references_window_need_not_fit_if_every_document_does(score, refusal, server, tmp_path):
    flags = (chat.write(tmp_path / "a.jsonl", [{"text": "a" * 50}]), "--url", server.url)
    score(*flags, "--output", tmp_path / "saved")
    server.context = 51
    assert score(*flags, "--against", tmp_path / "saved")["kl"] == 0
    server.context = 50
    assert "save the reference with --window 49" in refusal(*flags, "--against", tmp_path / "saved")


def test_nan_at_the_saved_ids_is_an_error(refusal, other, corpus, saved):
    other.spoil_arrays = chosen_times(np.nan)
    assert "NaN" in refusal(corpus, "--url", other.url, "--against", saved)


def test_a_comparison_is_saved_and_resumed(score, refusal, other, corpus, saved):
    flags = (corpus, "--url", other.url, "--against", saved)
    whole, out = score(*flags), saved.with_name("out")
    other.statuses = {ARRAYS: lambda body: 500 if len(body["prompt"]) == 15 else 200}
    refusal(*flags, "--output", out)
    other.statuses = {}
    assert "another --against" in refusal(
        *flags[:3], "--output", out, "--window", 400, "--stride", 300
    )
    assert score(*flags, "--output", out) == whole
    assert np.concatenate(pd.read_parquet(out)["kl"]).mean() == pytest.approx(whole["kl"], rel=1e-5)


def test_what_cannot_be_compared_is_refused(score, refusal, other, corpus, saved, tmp_path):
    flags = (corpus, "--url", other.url, "--against")
    assert "window 400, not 300" in refusal(*flags, saved, "--window", 300)
    assert "the same folder" in refusal(*flags, saved, "--output", saved)
    assert "holds no scores" in refusal(*flags, tmp_path / "absent")
    score(*flags[:3], "--output", tmp_path / "bare", "--top", 0)
    assert "no ids to compare" in refusal(*flags, tmp_path / "bare")

    other.statuses = {ARRAYS: lambda body: 500 if len(body["prompt"]) == 15 else 200}
    refusal(*flags[:3], "--output", tmp_path / "half")
    assert "is unfinished" in refusal(*flags, tmp_path / "half")

    other.statuses, other.context = {}, 300
    assert "save the reference with --window 299" in refusal(*flags, saved)
    other.context = 700
    other.add_token("Grüße")  # only a document shows this one
    assert "(id 'doc-5'): the saved tokens differ" in refusal(*flags, saved)
    other.add_token("GUESS")
    assert "made with another tokenizer" in refusal(*flags, saved)
    corpus.write_text(corpus.read_text().replace('"ab"', '"ba"'))
    assert "made with another corpus" in refusal(*flags, saved)


def test_the_same_texts_in_another_format_are_the_same_corpus(score, server, texts, saved):
    pd.DataFrame({"body": texts}).to_parquet(path := saved.with_name("docs.parquet"))
    assert score(path, "--field", "body", "--url", server.url, "--against", saved)["kl"] == 0


def test_the_readable_report_escapes_documents(score, server, other, tmp_path, capsys):
    row = {"id": "\x1b[2J", "text": "red\x1b[31m\nnext\u202e"}
    (path := tmp_path / "a.jsonl").write_text(json.dumps(row))
    score(path, "--url", server.url, "--output", tmp_path / "saved")
    flags = ["--url", other.url, "--against", str(tmp_path / "saved"), "--max-kl", "1e-6"]
    assert main(["score", str(path), *flags]) == 1
    output = capsys.readouterr().out
    assert r"\x1b[2J: KL" in output and r"red\x1b[31m" in output and "\x1b" not in output
    assert "FAIL: the mean KL is above 1e-06 nats, over the saved top 20, which cover " in output


def test_a_gate_does_not_pass_on_an_earlier_runs_figures(score, refusal, server, corpus, saved):
    flags = (corpus, "--url", server.url, "--against", saved, "--output", saved.with_name("out"))
    score(*flags, "--max-kl", 1e-3)
    server.spoil_scores = lambda scores: scores - 0.1
    assert "--max-kl would judge an earlier run" in refusal(*flags, "--max-kl", 1e-3)


def test_two_references_from_one_url_and_name_are_told_apart(score, refusal, server, corpus, saved):
    flags, second = (corpus, "--url", server.url), saved.with_name("second")
    score(*flags, "--against", saved, "--output", saved.with_name("out"))
    server.spoil_scores = lambda scores: scores - 0.1
    score(*flags, "--output", second, "--window", 400, "--stride", 300)
    error = refusal(*flags, "--against", second, "--output", saved.with_name("out"))
    assert "another --against" in error


def test_a_local_reference_fits_a_server_of_the_same_context(score, llama, server, tmp_path):
    (path := tmp_path / "a.txt").write_text("some words")
    server.context = llama.model.config.max_position_embeddings
    score(path, "--model", llama.path, "--output", tmp_path / "local")
    assert score(path, "--url", server.url, "--against", tmp_path / "local")["kl"] < 1e-5


def test_a_plot_may_not_spoil_a_folder(refusal, server, corpus, saved):
    flags = (corpus, "--url", server.url, "--against", saved, "--plot", saved / "kl.png")
    assert "outside" in refusal(*flags) and not (saved / "kl.png").exists()


def test_the_plot_names_both_models_and_marks_the_limit(score, other, corpus, saved):
    other.name, plot = "$fp8_$", saved.with_name("kl.svg")
    with matplotlib.rc_context({"svg.fonttype": "none"}):
        score(corpus, "--url", other.url, "--against", saved, "--plot", plot, "--max-kl", 250)
    for label in ("$fp8_$ against tiny", "(--max-kl): 250", "Number of tokens", "(nats)"):
        assert label in plot.read_text()


@pytest.mark.parametrize("where", ["arrays", "here"])
def test_a_head_with_less_padding(score, llama, coarse, corpus, texts, saved, where):
    """The tokenizer uses 257 ids, so the rest of either head is padding."""
    narrow = Checkpoint(shutil.copytree(coarse.path, saved.with_name("narrow")))
    narrow.model.resize_token_embeddings(900)
    narrow.model.save_pretrained(narrow.path)
    with FakeServer(narrow) as server:
        flags = ["--model", narrow.path] if where == "here" else ["--url", server.url]
        summary = score(corpus, *flags, "--against", saved)
    _, bound, _, agrees = oracle.divergences(llama, narrow, texts, 400, 300, top=20)
    assert summary["kl"] == pytest.approx(bound.mean().item(), rel=1e-3)
    assert summary["top1_agreement"] == pytest.approx(agrees.double().mean().item(), rel=1e-3)


@pytest.mark.parametrize("wrong", ["the best token's", "the last row's"])
def test_a_server_whose_targets_contradict_its_top_tokens_gets_no_pass(
    command, server, corpus, saved, wrong
):
    """The KL reads only the top tokens, so it would be 0."""

    def spoil(answer):
        if answer["top_logprobs"].shape[1]:
            best, shifted = answer["top_logprobs"][:, 0].clone(), answer["logprobs"].roll(1)
            answer["logprobs"] = best if wrong == "the best token's" else shifted

    server.spoil_arrays = spoil
    flags = ("--url", server.url, "--against", saved, "--max-kl", 0.01)
    code, summary = command("score", corpus, *flags)
    assert code == 1 and "contradict" in summary["error"]
