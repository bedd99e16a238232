"""Which tokens of a conversation, or of a prompt and its completion, are scored."""

import pytest
import tokenizers
from hypothesis import given, settings
from hypothesis import strategies as st
from transformers import AutoTokenizer

from tests.cli import chat
from tests.cli.fake_server import FakeServer
from vllm_gaudi_logprobs.cli.client import Server
from vllm_gaudi_logprobs.cli.errors import Unscorable
from vllm_gaudi_logprobs.cli.score.tokenizers import ServedTokenizer
from vllm_gaudi_logprobs.client.connection import Connection


def encode(tokenizer, row, turns="assistant"):
    tokenizer = tokenizer if isinstance(tokenizer, ServedTokenizer) else chat.local(tokenizer)
    found = chat.encoder(tokenizer, turns).encode(chat.content(row))
    return found.token_ids.tolist(), found.positions.tolist()


def scored_text(tokenizer, row, turns="assistant"):
    tokens, positions = encode(tokenizer, row, turns)
    return chat.tokenizer().decode([tokens[position] for position in positions])


@pytest.fixture
def served(llama):
    """Makes a server's tokenizer from a local one."""
    with FakeServer(llama) as server:

        def make(tokenizer):
            server.tokenizer = tokenizer
            return ServedTokenizer(Server(Connection(server.url, "NO_KEY"), None))

        yield make


CONVERSATIONS = {
    "chat": chat.ROWS["messages"],
    "agent": chat.ROWS["tools"],
    "ends with a question": {"messages": chat.said("a", "<think>b</think>c", "d")},
    "the assistant speaks first": {"messages": chat.said("a", "b", "c", "d")[1:]},
    "it follows the system prompt": {"messages": [chat.CHAT[0], *chat.CHAT[2:]]},
    "a result as a question": {
        "messages": chat.said("a", "<think>b</think>c", "<result>d</result>", "e")
    },
    "repeats itself": {"messages": chat.said("x", "x", "x", "<think>x</think>x", "7", "7")},
    "quotes the template": {
        "messages": chat.said("<go>assistant\nno<stop>", "<think>a</think><stop></s>b", "c", "d")
    },
    "white space at the joints": {"messages": chat.said("a.", "\nb.", "c\n", "\n\nd.")},
}


@pytest.mark.parametrize("row", CONVERSATIONS.values(), ids=CONVERSATIONS)
@pytest.mark.parametrize("family", chat.FAMILIES)
def test_the_turns_are_those_that_the_template_would_mark(family, row):
    assert "generation %" not in chat.tokenizer(family).chat_template
    assert encode(chat.tokenizer(family), row) == chat.expected(row, family)


PIECES = st.sampled_from(["x", "7", "h", "e", "l", "t", " ", ".", "\n", "東", "<"])
TEXTS = st.lists(PIECES, max_size=5).map("".join)


@settings(derandomize=True, deadline=None)
@given(
    st.sampled_from(chat.FAMILIES), st.lists(st.tuples(TEXTS, TEXTS, TEXTS), min_size=1, max_size=3)
)
def test_any_texts(family, exchanges):
    texts = [t for q, r, a in exchanges for t in (q, f"<think>{r}</think>{a}" if r else a)]
    row = {"messages": chat.said(*texts)}
    assert encode(chat.tokenizer(family), row) == chat.expected(row, family)


@settings(derandomize=True, deadline=None, max_examples=40)
@given(
    st.sampled_from(chat.FAMILIES),
    st.lists(st.tuples(TEXTS, TEXTS, TEXTS), min_size=1, max_size=4),
    st.booleans(),
)
def test_long_conversations_that_repeat_or_quote_themselves(family, exchanges, quotes):
    texts = [t for q, r, a in exchanges for t in (q, f"<think>{r}</think>{a}" if r else a)]
    texts = (texts * 8)[:16]
    if quotes:
        texts[1] = chat.tokenizer(family).apply_chat_template(chat.said(*texts), tokenize=False)
        texts[1] = f"<think>a</think>b{texts[1].replace('think>', '')}c"
    row = {"messages": chat.said(*texts)}
    assert encode(chat.tokenizer(family), row) == chat.expected(row, family)


def _trace(steps):
    messages = chat.said("Go.")
    for step in range(steps):
        messages += [
            chat._call("time", zone=step) | {"reasoning_content": f"Step {step} is next."},
            {"role": "tool", "content": f"It is minute {step} now."},
        ]
    return {"messages": [*messages, chat.AGENT[-1]], "tools": chat.TOOLS}


@pytest.mark.parametrize("family", ["chatml", "qwen3", "gemma4"])
def test_a_long_trace_takes_few_renderings(family):
    local, renderings, row = chat.local(chat.tokenizer(family)), [], _trace(50)
    render = local.render
    local.render = lambda *given: renderings.append(given) or render(*given)
    found = chat.encoder(local).encode(chat.content(row))
    assert (found.token_ids.tolist(), found.positions.tolist()) == chat.expected(row, family)
    assert sum(len(given[0].messages) > 100 for given in renderings) < 20


@pytest.mark.parametrize("family", ["chatml", "llama", "qwen3"])
def test_a_conversation_with_known_roles_takes_one_rendering(family):
    local, renderings = chat.local(chat.tokenizer(family)), []
    render, encoder = local.render, chat.encoder(local)
    local.render = lambda *given: renderings.append(given) or render(*given)
    for word in ("First", "Second"):
        renderings.clear()
        row = {"messages": chat.said(*(f"{word} text, number {i}." for i in range(20)))}
        found = encoder.encode(chat.content(row))
        assert (found.token_ids.tolist(), found.positions.tolist()) == chat.expected(row, family)
    assert len(renderings) == 1


@pytest.mark.parametrize("dropped", ["== 12", "in (4, 8, 12, 16)", "< 99"])
def test_a_question_that_is_dropped_among_many_is_named(dropped):
    shape = f"EACH {{% if m.role != 'user' or not loop.index0 {dropped} %}} OTHER NEXT "
    row = {"messages": chat.said(*(f"Text number {i}." for i in range(32)))}
    first = {"== 12": 13, "< 99": 1}.get(dropped, 5)
    with pytest.raises(Unscorable, match=f"leaves out message {first},"):
        encode(chat.tokenizer(shape + "PROMPT <go>assistant LF END"), row)


@settings(derandomize=True, deadline=None)
@given(TEXTS, TEXTS)
def test_a_completion_begins_with_the_token_that_reaches_into_it(prompt, completion):
    row = {"prompt": prompt, "completion": completion + "!"}
    assert encode(chat.tokenizer(), row) == chat.expected(row)


def test_smollm2s_own_template():
    tokenizer = AutoTokenizer.from_pretrained("HuggingFaceTB/SmolLM2-135M-Instruct")
    messages = chat.said("Hi", "Hello!", "Two lines?", "One.\nTwo.")
    tokens, positions = encode(tokenizer, {"messages": messages})
    assert tokens == tokenizer.apply_chat_template(messages)["input_ids"]
    scored = tokenizer.decode([tokens[position] for position in positions])
    assert scored == "Hello!<|im_end|>One.\nTwo.<|im_end|>"

    # Alone, the prompt ends with one token of three spaces. Joined, two of them are still its own.
    tokens, positions = encode(tokenizer, {"prompt": "Say:   ", "completion": "yes"})
    assert tokenizer.decode(tokens[positions[0] :]) == " yes"

    # Likewise the two line feeds of a generation prompt are one token alone, and two before a word.
    tokenizer.chat_template = tokenizer.chat_template.replace("\n", "\n\n")
    tokens, positions = encode(tokenizer, {"messages": messages[:2]})
    assert tokenizer.decode([tokens[position] for position in positions]) == "Hello!<|im_end|>"


def test_a_token_that_the_tokenizer_appends_does_not_move_the_joint():
    tokenizer = chat.tokenizer()
    tokenizer.backend_tokenizer.post_processor = tokenizers.processors.TemplateProcessing(
        single="<s> $A </s>", special_tokens=[("<s>", 0), ("</s>", 1)]
    )
    for completion in ("</b> is bold", "</s>", "yes"):
        row = {"prompt": "Say", "completion": completion}
        assert scored_text(tokenizer, row) == f"{completion}</s>"


@pytest.mark.parametrize(
    ("shape", "expected"),
    [
        ("EACH {{ m.role }}: {{ m.content }} LF {% endfor %}", "bd"),
        ("EACH OTHER {% endfor %}<go>assistant LF", "b<stop>d<stop>"),
        ("EACH OTHER {% endfor %} PROMPT <go>bot LF END", "b<stop>d<stop>"),
    ],
)
def test_a_template_whose_generation_prompt_is_no_guide(shape, expected):
    row = {"messages": chat.said("a", "b", "c", "d")}
    assert scored_text(chat.tokenizer(shape), row) == expected


@pytest.mark.parametrize("opening", ["<think>", "<reason>"])  # one token, and several
def test_the_generation_prompts_own_tag_is_context_in_a_text_too(opening):
    tokenizer = chat.tokenizer(f"EACH OTHER {{% endfor %}} PROMPT <go>assistant LF {opening} END")
    row = {"messages": chat.said("a", f"{opening}b", "c", "<re>d")}
    assert scored_text(tokenizer, row) == "b<stop><re>d<stop>"


def test_a_template_that_prints_only_lists_of_parts():
    shape = "EACH <go>{% for part in m.content %}{{ part.text }}{% endfor %}<stop>{% endfor %}"
    tokenizer = chat.tokenizer(shape + " PROMPT <go> END")
    assert scored_text(tokenizer, {"messages": chat.said("a", "b")}) == "b<stop>"


KNOWN_ROLES = (
    "EACH {% if m.role in ('user', 'assistant', 'tool') %} OTHER NEXT PROMPT <go>assistant LF END"
)


@pytest.mark.parametrize("roles", [("human", "gpt"), ("USER", "Assistant:"), ("Human", "\uff41i")])
def test_a_synonym_of_a_role_is_that_role(roles):
    row = {"messages": [{"role": role, "content": f"by {role}"} for role in roles]}
    usual = {"messages": chat.said(*(f"by {role}" for role in roles))}
    assert encode(chat.tokenizer(KNOWN_ROLES), row) == encode(chat.tokenizer(KNOWN_ROLES), usual)


@pytest.mark.parametrize("turns", ["assistant", "last", "all"])
@pytest.mark.parametrize(
    ("shape", "messages", "cause"),
    [
        (KNOWN_ROLES, [{"role": "client", "content": "a"}, *chat.CHAT[2:]], "role is 'client'"),
        (KNOWN_ROLES, chat.AGENT, "leaves out a call of message 2"),
        ("{{ raise_exception('roles must alternate') }}", chat.CHAT, "roles must alternate"),
    ],
)
def test_what_the_template_drops_fails_the_document(shape, messages, cause, turns):
    with pytest.raises(Unscorable, match=cause):
        encode(chat.tokenizer(shape), {"messages": messages}, turns)


def test_a_span_is_never_guessed():
    repeats_the_question = chat.template("chatml") + "{{ messages[0].content }}"
    with pytest.raises(Unscorable, match="mixes message 1 into a turn"):
        encode(chat.tokenizer(repeats_the_question), {"messages": chat.said("a", "b")})


@pytest.mark.parametrize(
    ("turns", "expected"),
    [
        ("assistant", "b<stop>d<stop>"),
        ("last", "d<stop>"),
        (
            "all",
            "user\n<stop>\n<go>assistant\nb<stop>\n<go>user\nc<stop>\n<go>assistant\nd<stop>\n"
            "<go>user\ne<stop>\n<go>assistant\n\n",
        ),
    ],
)
def test_a_message_of_weight_0_is_context(turns, expected):
    weights = (0, 1, None, None, None, 0.0)
    messages = [it | {"weight": w} for it, w in zip(chat.said(*"abcdef"), weights, strict=True)]
    assert scored_text(chat.tokenizer("chatml"), {"messages": messages}, turns) == expected


@pytest.mark.parametrize("where", ["server", "here"])
def test_a_rows_options_reach_the_template(served, where):
    thinking = "{% if enable_thinking is false %}<think></think> END"
    shape = f"EACH IF_BOT <bot>{thinking} (({{{{ m.content }}}}</s>)) ELSE OTHER NEXT "
    tokenizer = chat.tokenizer(f"{shape} PROMPT <bot>{thinking} END")
    tokenizer = served(tokenizer) if where == "server" else tokenizer
    row = {"messages": chat.said("a", "b"), "chat_template_kwargs": {"enable_thinking": False}}
    tokens, positions = encode(tokenizer, row)
    assert chat.tokenizer().decode(tokens).endswith("<bot><think></think>b</s>")
    assert positions == [len(tokens) - 2, len(tokens) - 1]


def _harmony(channel, text, end="<|end|>"):
    return f"<|start|>assistant<|channel|>{channel}<|message|>{text}{end}"


HARMONY = (
    "EACH {% if m.tool_calls %}{% if m.content or m.thinking %}"
    + _harmony("analysis", "{{ m.content or m.thinking }}")
    + " END "
    + _harmony("commentary", " CALLS ", "<|call|>")
    + "{% elif m.role == 'assistant' %}{% if loop.last and m.thinking %}"
    + _harmony("analysis", "{{ m.thinking }}")
    + " END "
    + _harmony("final", "{{ m.content }}")
    + " ELSE <|start|>{{ m.role }}<|message|>{{ m.content }}<|end|> NEXT "
    "PROMPT <|start|>assistant END"
)


@pytest.mark.parametrize("name", ["reasoning", "reasoning_content", "thinking"])
@pytest.mark.parametrize("where", ["server", "here"])
def test_gpt_oss_gets_its_reasoning_under_any_name(served, where, name):
    messages = [
        {name if key == "reasoning_content" else key: value for key, value in message.items()}
        for message in chat.AGENT[:4]
    ]
    tokenizer = chat.tokenizer(HARMONY)
    expected = [
        _harmony("analysis", "I should look.")
        + _harmony("commentary", '<call>weather{"city": "Oslo"}', "<|call|>"),
        _harmony("analysis", "Rain is wet.") + _harmony("final", "Yes."),
    ]
    found = scored_text(
        served(tokenizer) if where == "server" else tokenizer, {"messages": messages}
    )
    assert found == "".join(turn.removeprefix("<|start|>assistant") for turn in expected)


def test_thinking_that_a_server_cannot_pass_on_fails_the_document(served):
    tokenizer = chat.tokenizer(
        chat.template("chatml").replace("m.content", "m.thinking ~ m.content")
    )
    row = {"messages": [chat.CHAT[1], {"role": "assistant", "thinking": "a", "content": "b"}]}
    assert scored_text(tokenizer, row) == "ab<stop>"
    with pytest.raises(Unscorable, match="does not pass 'thinking'"):
        encode(served(tokenizer), row)


def test_a_role_that_a_server_would_rename_is_refused():
    row = {"messages": [{"role": "developer", "content": "Be brief."}, *chat.said("a", "b")]}
    with pytest.raises(Unscorable, match="rename it to 'system'"):
        encode(chat.tokenizer("chatml"), row)
    knows_it = "{% if messages[0].role == 'developer' %}<s> END " + chat.template("chatml", True)
    assert encode(chat.tokenizer(knows_it), row) == chat.expected(row, knows_it)
