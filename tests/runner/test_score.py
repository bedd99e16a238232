"""`score` and `verify` against `vllm serve`."""

import importlib.metadata
import importlib.resources
import json
import re
import shutil

import pytest
import torch

from tests.cli import chat, oracle
from tests.runner.environment import ARRAYS, LAZY
from tests.runner.server import Server
from tests.support.models import Checkpoint, prompt_of, rounded_copy
from vllm_gaudi_logprobs import __version__
from vllm_gaudi_logprobs.cli import client, main, text
from vllm_gaudi_logprobs.cli.score.folder import Folder

GPT2 = "distilbert/distilgpt2"
WINDOW, STRIDE = 400, 300
HAS_ROUTE = not importlib.metadata.version("vllm").startswith("0.24.")

pq = pytest.importorskip("pyarrow.parquet")


@pytest.fixture
def run(capsys):
    def run(*arguments):
        code = main([*map(str, arguments), "--json"])
        summary = json.loads(capsys.readouterr().out)
        assert code == 0, summary
        return summary

    return run


def test_a_rounded_copy_is_as_far_away_as_transformers_finds(run, tmp_path):
    texts = [text.built_in(), *text.built_in().split("\n\n")[:3]]
    (corpus := tmp_path / "docs.jsonl").write_text(
        "\n".join(json.dumps({"text": t}) for t in texts)
    )
    exact, coarse = Checkpoint(GPT2), Checkpoint(rounded_copy(GPT2, tmp_path / "coarse", bits=4))
    saving = ("--output", tmp_path / "saved", "--window", WINDOW, "--stride", STRIDE)

    with Server(GPT2, env=LAZY) as server:
        reference = run("score", corpus, "--url", server.url, *saving)
    with Server(coarse.path, env=LAZY | ARRAYS) as server:
        served = run("score", corpus, "--url", server.url, "--against", tmp_path / "saved")
        verified = run("verify", "--url", server.url, "--require-plugin")

    assert reference["route"] == "/v1/completions"
    assert verified["plugin"]["scorer"] == "fused" and verified["plugin"]["rows_reused"] > 0
    assert verified["array_route"] == (served["route"] == "/v1/prompt_logprobs") == HAS_ROUTE
    # The server works in bf16, which steps by 0.5 where this model's logits lie.
    for summary, model in ((reference, exact), (served, coarse)):
        expected = oracle.logprobs(model, texts, WINDOW, STRIDE)
        assert summary["tokens"] == len(expected)
        assert summary["perplexity"] == pytest.approx(expected.mean().neg().exp().item(), rel=0.03)
    _, bound, covered, _ = oracle.divergences(exact, coarse, texts, WINDOW, STRIDE, top=20)
    assert served["covered_mass"] == pytest.approx(covered.mean().item(), abs=0.01)
    assert served["kl"] == pytest.approx(bound.mean().item(), rel=0.1 if HAS_ROUTE else 0.6)


def test_a_server_that_ignores_its_window_in_a_decode_fails(run, tmp_path, capsys):
    """Every layer has a window. The prompt scores are right, and so are decodes within it."""
    model = Checkpoint.random(tmp_path / "model", "mistral", sliding_window=128)
    found = {}
    with Server(model.path, env=LAZY | ARRAYS) as server:
        for length in (100, 600):
            corpus = chat.write(tmp_path / f"{length}.jsonl", [{"input_ids": prompt_of(length)}])
            saved = tmp_path / f"saved-{length}"
            run("score", corpus, "--model", model.path, "--output", saved, "--window", 1000)
            flags = ["score", corpus, "--url", server.url, "--against", saved, "--max-kl", 0.01]
            code = main([*map(str, flags), "--require-plugin", "--json"])
            found[length] = code, json.loads(capsys.readouterr().out)
        assert run(*flags, "--no-decoding")["not_checked"] == ["chat_template", "decoding"]
        run("score", corpus, "--url", server.url, "--output", tmp_path / "own")
        own = run(*flags[:4], "--against", tmp_path / "own", "--no-decoding")
    (short_code, short), (long_code, long) = found.values()
    assert short_code == 0 and 0 < short["decoding_kl"] < 0.002
    assert long_code == 1 and long["kl"] < 0.002 and long["worst_decoding"]["prefix_tokens"] > 128
    assert long["versions"]["vllm"].startswith(importlib.metadata.version("vllm")[:5])
    assert long["versions"]["plugin"] == __version__ and long["not_checked"] == ["chat_template"]
    assert "anything" in own["not_checked"] and Folder(tmp_path / "own").origin.server_started


def test_the_decoding_check_works_on_a_server_that_speculates(run, llama, tmp_path):
    """The prompt has every token, so there are drafts. A request for logprobs fails on those."""
    corpus = chat.write(tmp_path / "rows.jsonl", [{"input_ids": list(range(1000))}])
    drafts = {"method": "ngram", "num_speculative_tokens": 2, "prompt_lookup_max": 1}
    flags = ("--speculative-config", json.dumps(drafts), "--no-async-scheduling")
    run("score", corpus, "--model", llama.path, "--output", tmp_path / "saved", "--window", 1000)
    with Server(llama.path, *flags, env=LAZY) as server:
        job = ("--url", server.url, "--against", tmp_path / "saved", "--max-kl", 0.01)
        assert "speculative_decoding" in run("score", corpus, *job)["not_checked"]


def assert_saved(folder, model, rows, window, stride, bos=chat.BOS):
    for saved, row in zip(pq.read_table(folder).to_pylist(), rows, strict=True):
        tokens, positions = chat.expected(row, "qwen3")
        assert (saved["token_ids"], saved["positions"]) == (tokens, positions)
        errors = torch.tensor(saved["logprobs"]) - chat.logprobs(
            model, tokens, positions, window, stride, bos
        )
        assert errors.abs().max() < 0.15 and errors.mean().abs() < 0.02  # the server is in bf16


def test_each_kind_of_row_through_both_routes(run, llama, tmp_path, monkeypatch):
    """The template drops earlier reasoning."""
    model = chat.checkpoint(llama, tmp_path / "model", "qwen3")
    padded = Checkpoint.random(tmp_path / "weights", vocab_size=1100)
    padded = chat.checkpoint(padded, tmp_path / "padded", "qwen3")
    corpus, windows = chat.write(tmp_path / "rows.jsonl", chat.ROWS.values()), (300, 200)
    saving = ("score", corpus, "--window", windows[0], "--stride", windows[1], "--output")
    run(*saving, tmp_path / "local", "--model", padded.path)

    with Server(model.path, env=LAZY | ARRAYS) as server:
        arrays = run(*saving, tmp_path / "arrays", "--url", server.url)
        compared = run("score", corpus, "--url", server.url, "--against", tmp_path / "local")
        monkeypatch.setattr(client.Server, "has_array_route", lambda self: False)
        completions = run(*saving, tmp_path / "completions", "--url", server.url)

    assert (arrays["route"] == "/v1/prompt_logprobs") == HAS_ROUTE
    assert completions["route"] == "/v1/completions"
    for name, weights in (("local", padded), ("arrays", model), ("completions", model)):
        assert_saved(tmp_path / name, weights, chat.ROWS.values(), *windows)
    bounds = []
    for tokens, positions in (chat.expected(row, "qwen3") for row in chat.ROWS.values()):
        both = (
            oracle.distributions(m, tokens, *windows, chat.BOS).double() for m in (padded, model)
        )
        bounds.append(oracle.between(*both, top=20)[1][torch.tensor(positions) - 1])
    expected = torch.cat(bounds).mean().item()
    assert not HAS_ROUTE or compared["kl"] == pytest.approx(expected, rel=0.01)


def test_token_ids_on_a_server_without_a_tokenizer(run, llama, tmp_path, monkeypatch):
    rows = [chat.ROWS["ids"], chat.ROWS["labels"]]
    corpus = chat.write(tmp_path / "rows.jsonl", rows)
    with Server(llama.path, "--skip-tokenizer-init", env=LAZY | ARRAYS) as server:
        run("score", corpus, "--url", server.url, "--output", tmp_path / "arrays")
        monkeypatch.setattr(client.Server, "has_array_route", lambda self: False)
        run("score", corpus, "--url", server.url, "--output", tmp_path / "completions")
    for name in ("arrays", "completions"):
        assert_saved(tmp_path / name, llama, rows, 1023, 1022, bos=None)


@pytest.mark.parametrize(
    ("source", "name"),
    [
        ("tekken_240911.json", "tekken.json"),
        ("mistral_instruct_tokenizer_241114.model.v7", "tokenizer.model.v7"),
    ],
)
def test_a_server_in_mistrals_tokenizer_mode(run, tmp_path, source, name):
    """Such a server refuses a chat that ends with an answer. The oracle is mistral_common."""
    from mistral_common.protocol.instruct.request import ChatCompletionRequest
    from mistral_common.protocol.instruct.validator import ValidationMode
    from mistral_common.tokens.tokenizers.mistral import MistralTokenizer

    source = importlib.resources.files("mistral_common") / "data" / source
    trainer = MistralTokenizer.from_file(str(source), ValidationMode.finetuning)
    size = trainer.instruct_tokenizer.tokenizer.n_words
    model = chat.checkpoint(Checkpoint.random(tmp_path / "weights"), tmp_path / "model", None)
    model.model.resize_token_embeddings(size, mean_resizing=False)
    model.model.save_pretrained(model.path)
    shutil.copy(source, tmp_path / "model" / name)

    function = {"name": "time", "arguments": '{"zone": 1}'}
    call = {"role": "assistant", "tool_calls": [{"id": "call00001", "function": function}]}
    result = {"role": "tool", "content": "noon", "tool_call_id": "call00001"}
    question, answer = chat.said("How late is it?", "12 o'clock.")
    rows = [{"messages": [chat.CHAT[0], *chat.said("Hi", "Hello."), question, answer]}]
    rows += [{"messages": [question, call, result, answer], "tools": chat.TOOLS[1:]}]
    corpus = chat.write(tmp_path / "rows.jsonl", rows)
    with Server(model.path, "--tokenizer-mode", "mistral", env=LAZY | ARRAYS) as server:
        run("score", corpus, "--url", server.url, "--output", tmp_path / "out")

    spell = trainer.instruct_tokenizer.tokenizer.id_to_piece
    first_turns = (
        "Hello.",
        '[TOOL_CALLS][{"name":"time","arguments":{"zone":1},"id":"call00001"}]',
    )
    saved_rows = pq.read_table(tmp_path / "out").to_pylist()
    for saved, row, first in zip(saved_rows, rows, first_turns, strict=True):
        tokens = trainer.encode_chat_completion(ChatCompletionRequest.from_openai(**row)).tokens
        assert saved["token_ids"] == tokens
        scored = "".join(spell(tokens[place]) for place in saved["positions"])
        assert re.sub("[ \u2581]", "", scored) == f"{first}</s>12o'clock.</s>"


def test_a_folder_resumes_on_its_own_server_and_on_no_other_weights(run, llama, tmp_path, capsys):
    """In bf16, a score depends a little on where a crowded step cuts its prompt."""
    rows = [{"input_ids": prompt_of(150 + 61 * number)} for number in range(10)]
    path = shutil.copytree(llama.path, tmp_path / "model")
    job = ("score", chat.write(tmp_path / "rows.jsonl", rows), "--output", tmp_path / "out")
    flags = ("--max-num-batched-tokens", "256", "--no-enable-prefix-caching")
    with Server(str(path), *flags, env=LAZY | ARRAYS) as server:
        assert run(*job, "--url", server.url) == run(*job, "--url", server.url)
    rounded_copy(llama.path, path, bits=6)
    with Server(str(path), *flags, env=LAZY | ARRAYS) as server:
        assert main([*map(str, job), "--url", server.url]) == 2
    assert "does not repeat" in capsys.readouterr().err
