"""Conversations, prompts with completions, and token ids, from the file to the saved folder."""

import json

import pyarrow as pa
import pyarrow.parquet as pq
import pytest
import torch
from tokenizers.processors import TemplateProcessing

from tests.cli import chat, oracle
from tests.cli.fake_server import ARRAYS, FakeServer
from vllm_gaudi_logprobs.cli import main
from vllm_gaudi_logprobs.cli.score import files
from vllm_gaudi_logprobs.cli.score.corpus import Corpus
from vllm_gaudi_logprobs.cli.score.rows import RowReader

WINDOWS = ("--window", 64, "--stride", 40)


@pytest.fixture(scope="module")
def model(llama, tmp_path_factory):
    return chat.checkpoint(llama, tmp_path_factory.mktemp("chat") / "model")


@pytest.fixture
def server(model):
    with FakeServer(model) as server:
        yield server


@pytest.fixture
def corpus(tmp_path):
    return chat.write(tmp_path / "rows.jsonl", [{"id": k, **row} for k, row in chat.ROWS.items()])


def saved_rows(path):
    return pq.read_table(path).to_pylist()


@pytest.mark.parametrize(("window", "stride"), [(699, 698), (64, 40)])
@pytest.mark.parametrize("where", ["arrays", "completions", "here"])
def test_each_kind_has_the_figures_of_transformers(
    score, model, corpus, tmp_path, where, window, stride
):
    with FakeServer(model, arrays=where == "arrays") as server:
        flags = ["--model", model.path] if where == "here" else ["--url", server.url]
        flags += ["--window", window, "--stride", stride, "--output", tmp_path / "out"]
        summary, again = score(corpus, *flags), score(corpus, *flags)
    everything = []
    for row, given in zip(saved_rows(tmp_path / "out"), chat.ROWS.values(), strict=True):
        tokens, positions = chat.expected(given)
        assert (row["token_ids"], row["positions"]) == (tokens, positions)
        assert tokens[:2] != [0, 0] and len(row["top_token_ids"]) == len(positions)
        everything.append(chat.logprobs(model, tokens, positions, window, stride))
        assert row["logprobs"] == pytest.approx(everything[-1].tolist(), abs=1e-4)
    expected = torch.cat(everything).double()
    assert (summary["tokens"], summary["bits_per_byte"]) == (len(expected), None)
    assert summary["perplexity"] == pytest.approx(expected.mean().neg().exp().item(), rel=1e-5)
    assert again == summary


@pytest.mark.parametrize("turns", ["last", "all"])
def test_turns(score, refusal, server, corpus, tmp_path, turns):
    flags = (corpus, "--url", server.url)
    score(*flags, "--turns", turns, "--output", out := tmp_path / "out")
    expected = [chat.expected(row, turns=turns)[1] for row in chat.ROWS.values()]
    assert [row["positions"] for row in saved_rows(out)] == expected
    assert score(*flags, "--against", out)["tokens"] == sum(map(len, expected))
    assert f"turns {turns!r}, not 'assistant'" in refusal(*flags, "--output", out)


def test_rows_before_the_first_wanted_one_and_after_the_last_are_not_asked_for(
    score, server, tmp_path
):
    score(chat.write(tmp_path / "a.jsonl", [chat.ROWS["labels"]]), "--url", server.url)
    path, body = server.requests[-1]
    assert (path, body["prompt_logprob_start"], body["prompt"]) == (ARRAYS, 9, chat.IDS[:80])


@pytest.mark.parametrize("where", ["arrays", "here"])
def test_a_comparison_and_its_resumption(
    score, refusal, model, coarse, server, corpus, tmp_path, where
):
    other = chat.checkpoint(coarse, tmp_path / "coarse")
    score(corpus, "--url", server.url, "--output", saved := tmp_path / "saved", *WINDOWS)
    with FakeServer(other) as second:
        flags = ["--model", other.path] if where == "here" else ["--url", second.url]
        flags += ["--against", saved, "--output", tmp_path / "out"]
        if where == "arrays":
            second.statuses = {ARRAYS: lambda body: 500 if body["prompt"][0] == 20 else 200}
            assert "the same command resumes" in refusal(corpus, *flags)
            second.statuses = {}
        summary = score(corpus, *flags)
    bounds = []
    for tokens, positions in map(chat.expected, chat.ROWS.values()):
        rows = torch.tensor(positions) - 1
        both = (
            oracle.distributions(m, tokens, 64, 40, chat.BOS)[rows].double() for m in (model, other)
        )
        bounds.append(oracle.between(*both, top=20)[1])
    assert summary["kl"] == pytest.approx(torch.cat(bounds).mean().item(), rel=1e-3)


def test_a_template_that_writes_the_date_compares_on_another_day(
    score, refusal, command, server, tmp_path
):
    flags = (chat.write(tmp_path / "a.jsonl", [chat.ROWS["messages"]]), "--url", server.url)
    server.tokenizer.chat_template = "9 May" + chat.template("chatml")
    score(*flags, "--output", tmp_path / "saved")
    server.tokenizer.chat_template = "10 May" + chat.template("chatml")
    assert score(*flags, "--against", tmp_path / "saved")["kl"] == 0
    assert "using the saved one" in command.notes
    server.tokenizer.chat_template = chat.template("qwen3")
    assert "same tokenizer and chat template" in refusal(*flags, "--against", tmp_path / "saved")


@pytest.mark.parametrize("turns", ["assistant", "all"])
def test_a_folder_is_continued_on_another_day_but_not_with_another_template(
    score, refusal, server, tmp_path, turns
):
    rows = [chat.ROWS["ids"], {"messages": chat.said("a", "b")}]
    flags = (chat.write(tmp_path / "a.jsonl", rows), "--url", server.url, "--turns", turns)
    flags += ("--output", tmp_path / "out")
    server.tokenizer.chat_template = "Friday, 30 Apr 2027" + chat.template("chatml")
    first = score(*flags)
    server.tokenizer.chat_template = "Saturday, 1 May 2027" + chat.template("chatml")
    assert score(*flags) == first
    assert score(*flags[:-2], "--against", tmp_path / "out")["kl"] == 0
    server.tokenizer.chat_template = "You are a pirate." + chat.template("chatml")
    assert "another chat template" in refusal(*flags)


def test_token_ids_need_no_tokenizer(score, refusal, llama, server, tmp_path):
    path, out = chat.write(tmp_path / "a.jsonl", [chat.ROWS["labels"]]), tmp_path / "out"
    server.statuses = {"/tokenize": 400}
    assert score(path, "--url", server.url, "--output", out)["tokens"] == 30
    for other in (llama, chat.checkpoint(llama, tmp_path / "bare", shape=None)):
        assert score(path, "--model", other.path, "--against", out)["kl"] < 1e-5
    chat.write(path, [{"input_ids": [1, 1000]}])
    assert "line 1 (id 'a.jsonl:1'): token id 1000 is not" in refusal(path, "--model", llama.path)


def test_later_windows_are_refused_if_no_tokenizer_tells_whether_they_need_bos(
    score, refusal, llama, server, tmp_path
):
    path = chat.write(tmp_path / "a.jsonl", [{"input_ids": list(range(5, 25))}])
    server.statuses = {"/tokenize": 400}
    bare = chat.checkpoint(llama, tmp_path / "bare", shape=None)
    for name, model in {"a": ("--url", server.url), "b": ("--model", bare.path)}.items():
        assert score(path, *model, "--window", 20)["tokens"] == 19
        assert "give --no-bos" in refusal(path, *model, "--window", 19)
        saved = score(path, *model, "--window", 19, "--no-bos", "--output", tmp_path / name)
        compared = score(path, *model, "--against", tmp_path / name)
        assert compared["perplexity"] == pytest.approx(saved["perplexity"])


def fingerprint(path, field=None):
    return Corpus(files.find([path], []), RowReader(field)).texts_sha256


def test_the_forms_of_one_conversation_are_one_corpus(tmp_path):
    """Parquet fills in nulls, the OpenAI API has arguments as JSON, and TRL has tools as JSON."""
    rows = [chat.ROWS["tools"], {"messages": chat.CHAT, "tools": None}]
    expected = fingerprint(chat.write(path := tmp_path / "a.jsonl", rows))
    pq.write_table(pa.Table.from_pylist(rows), tmp_path / "a.parquet")
    assert fingerprint(tmp_path / "a.parquet") == expected

    agent = json.loads(json.dumps(chat.AGENT).replace("reasoning_content", "reasoning"))
    for message in agent:
        message["content"] = [
            {"type": "text", "text": t} for t in [message["content"]] if t
        ] or None
        for call in message.get("tool_calls", ()):
            call["function"]["arguments"] = json.dumps(call["function"]["arguments"])
    chat.write(path, [{"talk": agent, "tools": json.dumps(chat.TOOLS)}, {"talk": chat.CHAT}])
    assert fingerprint(path, "talk") == expected


def test_one_parquet_file_may_mix_kinds_that_differ_in_their_columns(tmp_path):
    rows = [
        {"text": None, "messages": None, "labels": None} | chat.ROWS[kind]
        for kind in ("labels", "text")
    ]
    pq.write_table(pa.Table.from_pylist(rows), tmp_path / "a.parquet")
    assert fingerprint(tmp_path / "a.parquet") == fingerprint(
        chat.write(tmp_path / "a.jsonl", rows)
    )


def test_what_counts_is_part_of_the_corpus(tmp_path):
    rows = [*chat.ROWS.values(), {"prompt": chat.PROMPT + "e", "completion": chat.COMPLETION[1:]}]
    rows += [{"messages": chat.CHAT, "chat_template_kwargs": {"enable_thinking": False}}]
    rows += [{"messages": [*chat.CHAT[:-1], chat.CHAT[-1] | {"weight": 0}]}]
    assert len({fingerprint(chat.write(tmp_path / "a.jsonl", [row])) for row in rows}) == len(rows)


FOUR = {"input_ids": [5, 6, 7, 8]}
SIX = {"input_ids": [3, 4, 5, 6, 7, 8]}
HALVES = [([3, 4, 5], [1, 2]), ([6, 7, 8], [1, 2])]
TOKEN_ROWS = [
    (SIX | {"completion_mask": [0, 0, 0, 1, 1, 1]}, [(SIX["input_ids"], [3, 4, 5])]),
    (SIX | {"assistant_masks": [False, True] * 3}, [(SIX["input_ids"], [1, 3, 5])]),
    (
        SIX
        | {"loss_mask": [1.0, 0.0, 1.0, 1.0, 1.0, 1.0], "labels": [3, 4, 5, -100, 7, 8]}
        | {"completion_mask": [1, 1, 1, 1, 0, 1]},
        [(SIX["input_ids"], [2, 5])],
    ),
    (SIX | {"attention_mask": [0, 0, 1, 1, 1, 1]}, [([5, 6, 7, 8], [1, 2, 3])]),
    (
        SIX | {"attention_mask": [1, 1, 1, 0, 0, 0], "labels": [3, -100, 5, 0, 0, 0]},
        [([3, 4, 5], [2])],
    ),
    (SIX | {"attention_mask": [0] * 6}, []),
    (SIX | {"seq_lengths": [3, 3]}, HALVES),
    (SIX | {"position_ids": [0, 1, 2, 0, 1, 2]}, HALVES),
    (SIX | {"position_ids": [0, 1, 2, 0, 1, 2], "seq_lengths": [3, 3]}, HALVES),
    (
        SIX
        | {"attention_mask": [0, 1, 1, 1, 1, 1], "seq_lengths": [2, 3]}
        | {"completion_mask": [0, 0, 1, 0, 0, 1]},
        [([4, 5], [1]), ([6, 7, 8], [2])],
    ),
]


@pytest.mark.parametrize("kind", ["jsonl", "parquet"])
def test_masks_padding_and_packing(score, model, server, tmp_path, kind):
    for number, (row, documents) in enumerate(TOKEN_ROWS):
        rows = [
            {"id": "first", **FOUR} | dict.fromkeys(row.keys() - FOUR.keys()),
            {"id": "x", **row},
        ]
        path, out = chat.write(tmp_path / f"a.{kind}", rows), tmp_path / f"{number}"
        if kind == "parquet":
            pq.write_table(pa.Table.from_pylist(rows), path)
        score(path, "--url", server.url, "--output", out)
        saved = saved_rows(out)[1:]
        assert [(it["token_ids"], it["positions"]) for it in saved] == documents
        assert [it["id"] for it in saved] == [[], ["x"], ["x#1", "x#2"]][len(documents)]
        for it, document in zip(saved, documents, strict=True):
            expected = chat.logprobs(model, *document, 699, 698).tolist()
            assert it["logprobs"] == pytest.approx(expected, abs=1e-4)


def test_a_column_that_is_refused_is_seen_in_parquet_too(refusal, server, tmp_path):
    pq.write_table(pa.Table.from_pylist([FOUR | {"Mask": [0, 0, 1, 1]}]), tmp_path / "a.parquet")
    assert "'Mask' may say" in refusal(tmp_path / "a.parquet", "--url", server.url)


def test_a_rendered_text_has_one_bos_token(score, server, tmp_path):
    for row, name in (({"text": "abc"}, "text"), ({"prompt": "a", "completion": "bc"}, "prompt")):
        plain, rendered = (
            score(chat.write(tmp_path / "a.jsonl", [it]), "--url", server.url)
            for it in (row, row | {name: "<s>" + row[name]})
        )
        assert plain == rendered | {"corpus_sha256": plain["corpus_sha256"]}


def test_the_usual_forms_of_training_data():
    usual = chat.content({"messages": chat.CHAT})
    names = {"system": "system", "user": "human", "assistant": "gpt"}
    shared = [{"from": names[m["role"]], "value": m["content"]} for m in chat.CHAT]
    assert chat.content({"conversations": shared}) == usual
    assert chat.content({"conversations": shared[1:], "system": "Be brief."}) == usual
    assert chat.content({"conversations": chat.CHAT[1:], "system": "Be brief."}) == usual
    assert chat.content({"messages": chat.CHAT, "system": "Be brief."}) == usual
    assert chat.content({"text": "a", "messages": chat.CHAT}, "messages") == usual
    assert chat.content({"prompt": "Name a fruit.", "chosen": chat.CHAT}, "chosen") == usual
    for pair in (chat.ROWS["lists"], chat.ROWS["strings"]):
        row = {"prompt": pair["prompt"], "chosen": pair["completion"], "rejected": None}
        assert chat.content(row, "chosen") == chat.content(pair, "completion") == chat.content(pair)


@pytest.mark.parametrize(
    "field",
    [
        {"response_mask": [1, 1]},
        {"action_mask": [0, 1, 1]},
        {"shift_labels": [-100, 3, 4]},
        {"prompt_length": 2},
    ],
)
def test_a_hint_of_another_length_is_refused_unless_labels_decide(
    score, refusal, server, tmp_path, field
):
    path, flags = tmp_path / "a.parquet", ("--url", server.url)
    row = {"input_ids": [1, 2, 3, 4]} | field
    pq.write_table(pa.Table.from_pylist([row]), path)
    assert f"{next(iter(field))!r} may say which tokens count" in refusal(path, *flags)
    pq.write_table(pa.Table.from_pylist([row | {"labels": [-100, -100, 3, 4]}]), path)
    assert score(path, *flags)["tokens"] == 2


@pytest.mark.parametrize("name", ["trainable", "loss_weight", "should_train", "train", "weight"])
def test_another_mark_on_a_message_or_its_part_is_refused(name):
    question, answer = chat.said("a", "b")
    part = {"type": "text", "text": "b"}
    answers = [answer | {"content": [part | {name: 0}]}] + [answer | {name: 0}] * (name != "weight")
    for marked in answers:
        with pytest.raises(ValueError, match=f"has '{name}'"):
            chat.content({"messages": [question, marked]})
    harmless = answer | {"constraints": "", "glossary": "", "content": [part | {name: None}]}
    plain = chat.content({"messages": [question, answer]})
    assert chat.content({"messages": [question, harmless]}) == plain


@pytest.mark.parametrize("prompt", [{}, {"prompt": "c"}])
@pytest.mark.parametrize("other", ["Bad", "Good"])
def test_what_chosen_and_rejected_share_is_their_prompt(tmp_path, prompt, other):
    chosen, rejected = (chat.said("a", "b", "c", answer) for answer in ("Good", other))
    expected = chat.write(tmp_path / "a.jsonl", [{"prompt": chosen[:3], "completion": chosen[3:]}])
    row = prompt | {"chosen": chosen, "rejected": rejected}
    pq.write_table(pa.Table.from_pylist([row]), tmp_path / "a.parquet")
    assert fingerprint(tmp_path / "a.parquet", "chosen") == fingerprint(expected)


def test_an_answer_under_an_unknown_role_is_not_skipped(score, refusal, server, tmp_path):
    def corpus(role):
        talk = [{"from": "human", "value": "Q"}, {"from": role, "value": "Answer"}]
        rows = [{"conversations": talk}, {"messages": chat.CHAT}, {"messages": chat.said("a")}]
        return chat.write(tmp_path / "a.jsonl", rows), "--url", server.url

    assert score(*corpus("Chatbot")) == score(*corpus("bing")) == score(*corpus("gpt"))
    assert "the role 'tutor'" in refusal(*corpus("tutor"))


def test_a_tokenizer_that_starts_with_two_tokens(score, refusal, llama, tmp_path):
    """GLM-4's starts with `[gMASK]<sop>`."""
    with FakeServer(chat.checkpoint(llama, tmp_path / "model")) as server:
        marks = server.tokenizer.convert_ids_to_tokens([0, 1])
        server.tokenizer.backend_tokenizer.post_processor = TemplateProcessing(
            single=[*marks, "$A"], special_tokens=list(zip(marks, (0, 1), strict=True))
        )

        def corpus(text):
            return chat.write(tmp_path / "a.jsonl", [{"text": text}]), "--url", server.url

        plain, rendered = score(*corpus("hello")), score(*corpus("".join(marks) + "hello"))
        assert plain == rendered | {"corpus_sha256": plain["corpus_sha256"]}
        assert "give --no-bos" in refusal(*corpus("hello"), "--window", 4)
        assert score(*corpus("hello"), "--window", 4, "--no-bos")["tokens"] == 5


def test_a_mask_over_the_messages_is_refused_with_field_too():
    with pytest.raises(ValueError, match="'loss_mask' may say which messages count"):
        chat.content({"messages": chat.CHAT, "loss_mask": [0, 0, 0, 0, 1]}, "messages")


def test_fields_that_leave_nothing_out_are_passed_over():
    assert chat.content({"text": "a", "labels": [0, 1], "weight": 0}).text == "a"
    row = FOUR | {"segment_ids": [0] * 4, "seq_len": [4], "target": "a"}
    assert chat.content(row).to_bytes() == chat.content(FOUR).to_bytes()


IMAGE = [{"type": "image_url", "image_url": {"url": "cat.png"}}]


@pytest.mark.parametrize(
    ("row", "cause"),
    [
        (
            {"messages": [{"speaker": "human", "content": "a"}]},
            "but one has ['speaker', 'content']",
        ),
        ({"messages": [{"role": "Assistant 2", "content": "a"}]}, "rename it to 'assistant'"),
        ({"messages": [chat.CHAT[2] | {"weight": 0.5}]}, "the 'weight' 0.5"),
        ({"messages": [chat.CHAT[1] | {"weight": 1}]}, "role 'user' has the 'weight' 1"),
        ({"messages": [chat.CHAT[2] | {"train": False}]}, "a message has 'train'"),
        ({"messages": [chat.CHAT[2] | {"function_call": {"name": "f"}}]}, "as the assistant's"),
        ({"conversations": [{"from": "function_call", "value": "{}"}]}, "as the assistant's"),
        ({"messages": chat.CHAT, "chat_template_kwargs": {"truncation": True}}, "cannot set"),
        ({"messages": chat.CHAT, "chat_template_kwargs": [1]}, "is not an object"),
        ({"messages": chat.CHAT, "loss_mask": [0, 0, 1, 0, 0]}, "'loss_mask' has no 'input_ids'"),
        ({"text": "a", "messages": chat.CHAT}, "'text' and 'messages', which count different"),
        ({"text": "ab", "prompt": "a", "completion": "b"}, "choose one with --field"),
        ({"text": "a", **FOUR, "completion_mask": [0, 0, 1, 1]}, "choose one with --field"),
        ({"messages": chat.CHAT, **FOUR, "seq_lengths": [2, 2]}, "choose one with --field"),
        ({"text": "a", **FOUR, "attention_mask": [1, 1, 1, 0]}, "choose one with --field"),
        ({"instruction": "a", "input": "", "output": "b"}, "convert them to 'messages'"),
        ({**FOUR, "response_mask": [0, 0, 1, 1]}, "'response_mask' may say which tokens count"),
        ({**FOUR, "target_labels": [-100, 6, 7, 8]}, "rename it to 'labels'"),
        ({**FOUR, "cu_seqlens": [0, 2, 4]}, "give 'seq_lengths'"),
        ({**FOUR, "loss_weights": [0, 0, 0.5, 0.5]}, "'loss_weights' may say"),
        ({**FOUR, "target_ids": [-100, 6, 7, 8]}, "rename it to 'labels'"),
        ({**FOUR, "chosen_attention_mask": [0, 1, 1, 1]}, "rename it to 'attention_mask'"),
        ({**FOUR, "seq_start_id": [0, 2]}, "give 'seq_lengths'"),
        ({**FOUR, "doc_lens": [2, 2]}, "give 'seq_lengths'"),
        ({**FOUR, "segment_ids": [1, 1, 2, 2]}, "give 'seq_lengths'"),
        ({"messages": chat.CHAT, "mask": [0, 0, 1]}, "'mask' has no 'input_ids'"),
        ({"text": "abc", "labels": [-100, -100, 7]}, "'labels' has no 'input_ids'"),
        ({"messages": chat.CHAT[1:], "system": "Be brief."}, "make it the first message"),
        ({**FOUR, "loss_mask": [0, 1, 1]}, "'loss_mask' is not a list of 4"),
        ({**FOUR, "attention_mask": [1, 1, 2, 2]}, "other values than 0 and 1"),
        ({**FOUR, "attention_mask": [1, 0, 1, 1]}, "padding must be at either end"),
        ({**FOUR, "seq_lengths": [1, 2]}, "add up to 3, but there are 4 ids"),
        ({**FOUR, "position_ids": [0, 1, 5, 6]}, "must rise by 1, or restart at 0"),
        ({**FOUR, "position_ids": [0, 1, 0, 1], "seq_lengths": [3, 1]}, "at different places"),
        ({"messages": [{"role": "user", "text": "a"}]}, "has no 'content'"),
        ({"messages": [{"role": "user", "content": IMAGE}]}, "images and sound cannot be scored"),
        ({"messages": "Hello"}, "'messages' holds text where"),
        ({"messages": chat.CHAT, "tools": [{"type": "function"}]}, "a tool has no function"),
        ({"prompt": "a", "completion": chat.CHAT}, "must both be text, or both lists"),
        ({"completion": "a"}, "must both be text"),
        ({"input_ids": [1, 2**63]}, "not a list of token ids"),
        ({"input_ids": [[1, 2]]}, "not a list of token ids"),
        ({"input_ids": [1, 2], "labels": [2]}, "'labels' is not a list of 2"),
        ({"input_ids": [1, 2], "labels": [2, -100]}, "are they shifted?"),
    ],
)
def test_a_bad_row_is_named_before_any_request(refusal, server, tmp_path, row, cause):
    error = refusal(chat.write(tmp_path / "a.jsonl", [{"text": "fine"}, row]), "--url", server.url)
    assert "a.jsonl, line 2: " in error and cause in error and not server.requests


def test_the_readable_report_of_conversations(server, tmp_path, capsys):
    rows = [{"messages": chat.CHAT}, {"messages": chat.said("Anyone?")}, {"messages": []}]
    rows += [{"input_ids": [5], "attention_mask": [1], "completion_mask": [0]}]
    assert main(["score", str(chat.write(tmp_path / "a.jsonl", rows)), "--url", server.url]) == 0
    output = capsys.readouterr()
    assert "1 scored, 3 skipped" in output.out and "bits per byte" not in output.out


def test_a_preference_column_is_read_only_beside_its_rival():
    names = ["text", "chosen", "rejected"]
    assert RowReader(None).columns(names) == RowReader("text").columns(names) == ["text"]
    assert RowReader("rejected").columns(names) == ["chosen", "rejected"]
