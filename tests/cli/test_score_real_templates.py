"""Every chat template that TRL ships, over all ordinary conversations. `-s` prints the counts."""

import importlib.util
import itertools
import random
import re
from collections import Counter
from pathlib import Path

import pytest

from tests.cli import chat
from vllm_gaudi_logprobs.cli.errors import Unscorable
from vllm_gaudi_logprobs.cli.score import turns

if not (TRL := importlib.util.find_spec("trl")):
    pytest.skip("TRL is not installed", allow_module_level=True)

TEMPLATES = sorted(Path(TRL.origin).with_name("chat_templates").glob("*.jinja"))
TAG = re.compile(r"""<[|/\uff5c]?[^<>\s'"{}()~+=]+>|\[/?[A-Z_]{3,}\]""")
OURS, THEIRS = "(?:Answer|Thought|Words|Argument)", "(?:System|Question|Result)"

# A letter for each message. Lower case has reasoning, and W is a call with words.
EXCHANGES = ["UA", "Ua", "UaUa", "UAU", "UUA", "UAA", "A", "AUA", "CTA", "UC", "UCT", "UCTA"]
EXCHANGES += ["UcTa", "UWTA", "UwTa", "UDTTA", "UcTcTa", "UcTaUWTa"]
SHAPES = [system + exchange for system in ("", "S") for exchange in EXCHANGES]


def conversation(shape):
    """Each text is a word that says who wrote it."""
    messages, unanswered = [], []
    for i, letter in enumerate(shape):
        role, word = {
            "S": ("system", "System"),
            "U": ("user", "Question"),
            "T": ("tool", "Result"),
            "A": ("assistant", "Answer"),
            "W": ("assistant", "Words"),
        }.get(letter.upper(), ("assistant", None))
        message = {"role": role, "content": f"{word}{i}." if word else ""}
        if letter.islower():
            message["reasoning"] = f"Thought{i}."
        if letter in "CcWwD":
            unanswered = [f"call{i:02}00{n}" for n in range(1 + (letter == "D"))]
            message["tool_calls"] = [
                {
                    "id": id_,
                    "function": {"name": "weather", "arguments": {"city": f"Argument{id_[4:]}"}},
                }
                for id_ in unanswered
            ]
        if letter == "T":
            message["tool_call_id"] = unanswered.pop(0)
        messages.append(message)
    return {"messages": messages, "tools": chat.TOOLS[:1] if set(shape) & set("CcWwD") else None}


def tokenizer_for(template):
    tokenizer = chat.tokenizer()
    tokenizer.add_tokens(sorted(set(TAG.findall(template))))
    tokenizer.chat_template = template
    return tokenizer


def marked_by_trl(local, content):
    """The tokens that lie in the template's own `{% generation %}` marks."""
    from transformers.utils.chat_template_utils import render_jinja_template

    tokenizer, messages = local._loaded, [local._for_the_template(m) for m in content.messages]
    (text,), (spans,) = render_jinja_template(
        [messages],
        tools=content.tools,
        chat_template=tokenizer.chat_template,
        return_assistant_tokens_mask=True,
        **tokenizer.special_tokens_map,
    )
    offsets = tokenizer(text, add_special_tokens=False, return_offsets_mapping=True).offset_mapping
    return {i for i, (a, b) in enumerate(offsets) if any(a < d and c < b for c, d in spans)} - {0}


def runs(tokenizer, tokens, positions):
    """The text of each run of consecutive positions."""
    groups = itertools.groupby(enumerate(sorted(positions)), lambda pair: pair[1] - pair[0])
    return [tokenizer.decode([tokens[place] for _, place in group]) for _, group in groups]


def check(local, encoder, row):
    """What became of the row."""
    content, tokenizer = chat.content(row), local._loaded
    try:
        tokens = local.render(content)
    except Unscorable:
        return "the template raises"
    text = tokenizer.decode(tokens)
    if any(word not in text for word in re.findall(rf"(?:{THEIRS}|Answer|Argument)\d+", str(row))):
        with pytest.raises(Unscorable, match="leaves out"):
            encoder.encode(content)
        return "refused, as the template drops a message or a call"
    found = encoder.encode(content)
    assert found.token_ids.tolist() == tokens
    positions = set(found.positions.tolist())
    scored = "\0".join(runs(tokenizer, tokens, positions))
    assert re.findall(rf"{OURS}\d+\.?", scored) == re.findall(rf"{OURS}\d+\.?", text), scored
    assert scored.count("weather") >= text.count("Argument"), scored
    assert not re.search(rf"{THEIRS}|Gives the", scored), scored
    if "endgeneration" not in tokenizer.chat_template:
        return "scored; the template has no marks"
    marked = marked_by_trl(local, content)
    ours, theirs = (runs(tokenizer, tokens, it) for it in (positions - marked, marked - positions))
    if not "".join(ours + theirs).strip():
        return "scored as TRL marks it" + ", but for white space" * bool(ours or theirs)
    if any("Thought" in run for run in ours):
        return "scored as TRL marks it, and the reasoning that TRL leaves out"
    assert not "".join(ours).strip(), ours
    return "scored as TRL marks it, but for tags before or after the turn"


@pytest.mark.parametrize("path", TEMPLATES, ids=lambda path: path.stem)
def test_the_assistants_texts_are_scored_and_no_one_elses(path, counts):
    local = chat.local(tokenizer_for(path.read_text("utf-8")))
    encoder = chat.encoder(local)
    outcomes = {shape: check(local, encoder, conversation(shape)) for shape in SHAPES}
    counts.update(outcomes.values())
    # Every template takes a plain exchange, whatever else it refuses.
    assert all(outcomes[shape].startswith("scored") for shape in ("UA", "UaUa")), outcomes


@pytest.mark.parametrize("path", TEMPLATES, ids=lambda path: path.stem)
def test_many_texts_are_located_together_as_they_are_one_by_one(path, monkeypatch):
    encoder = chat.encoder(chat.local(tokenizer_for(path.read_text("utf-8"))))
    monkeypatch.setattr(turns, "with_placeholders", lambda _: None)

    def outcome(shape, few):
        monkeypatch.setattr(turns, "_FEW", few)
        try:
            return encoder.encode(chat.content(conversation(shape))).positions.tolist()
        except Unscorable as error:
            return str(error)

    for shape in ("SUaUaUaUaUaUa", "UCTAUwTaUwTaUcTcTcTcTa"):
        assert outcome(shape, 1) == outcome(shape, 99)
    assert isinstance(plain := outcome("UA" * 6, 1), list) and plain == outcome("UA" * 6, 99)


@pytest.mark.parametrize("path", TEMPLATES, ids=lambda path: path.stem)
def test_an_outline_gives_what_probing_gives(path, monkeypatch):
    template, rng = path.read_text("utf-8"), random.Random(path.stem)
    encoder = chat.encoder(chat.local(tokenizer_for(template)))
    odd = [" ", "\n", "", "7", "/no_think", "<think>a</think>", "</think>", "<b>c</b>", "user\n"]
    odd += ["<tool_response>d</tool_response>", *TAG.findall(template)[:4]]

    def outcome(row):
        try:
            return encoder.encode(chat.content(row)).positions.tolist()
        except Unscorable as error:
            return str(error)

    for shape in ["UAUA", "SUAU", "UaUa"] * 8:
        row = conversation(shape)
        for message in rng.sample(row["messages"], 2):
            parts = rng.sample([message["content"], *rng.choices(odd, k=2)], rng.randint(1, 3))
            message["content"] = "".join(parts)
        outlined = outcome(row)
        with monkeypatch.context() as patch:
            patch.setattr(turns, "with_placeholders", lambda _: None)
            assert outlined == outcome(row), row


@pytest.fixture(scope="module")
def counts():
    yield (found := Counter())
    print(f"\n{len(TEMPLATES)} templates, {len(SHAPES)} conversations:", dict(found))
