"""Chat templates in the shapes of several families, and rows of each kind with their right tokens.

Each template marks what should be scored with `{% generation %}`, which transformers turns into the
expected mask. `score` gets the template without the marks.
"""

import itertools
import json
import re
import shutil

import tokenizers
import torch
import transformers

from tests.cli import oracle
from tests.support.models import Checkpoint
from vllm_gaudi_logprobs.cli.score.encoder import Encoder, TokenizerProbe
from vllm_gaudi_logprobs.cli.score.rows import RowReader
from vllm_gaudi_logprobs.cli.score.tokenizers import LocalTokenizer

SPECIAL = "<s> </s> <go> <stop> <done> <call> <think> </think> [Q] [/Q] <user> <bot>".split()  # noqa: SIM905
BOS = 0
MERGES = [
    ("Ċ", "Ċ"),
    ("Ġ", "Ġ"),
    ("Ġ", "t"),
    (".", "Ċ"),
    ("h", "e"),
    ("e", "l"),
]  # Ċ is LF, Ġ space

_PARTS = {
    "((": "{% generation %}",
    "))": "{% endgeneration %}",
    "EACH": "{% for m in messages %}",
    "IF_BOT": "{% if m.role == 'assistant' %}",
    "ELSE": "{% else %}",
    "NEXT": "{% endif %}{% endfor %}",
    "PROMPT": "{% if add_generation_prompt %}",
    "END": "{% endif %}",
    "LF": "{{ '\\n' }}",
    "TOOLS": "{% if tools %}{{ tools | tojson }}{% endif %}",
    "CALLS": "{% for c in m.tool_calls or [] %}<call>{{ c.function.name }}"
    "{{ c.function.arguments | tojson }}{% endfor %}",
    "ANSWER": "{{ m.content.split('</think>')[-1] }}",
    "THOUGHT": "{{ m.reasoning_content or m.content.rpartition('</think>')[0][7:] }}",
    "IF_CURRENT": "{% if 'user' not in messages[loop.index:] | map(attribute='role') | list %}",
    "OTHER": "<go>{{ m.role }}LF{{ m.content }}<stop>LF",
}
_SHAPES = {
    "chatml": "TOOLS EACH IF_BOT <go>assistant LF (({{ m.content }} CALLS <stop>)) LF ELSE OTHER "
    "NEXT PROMPT <go>assistant LF END",
    # A BOS token, trimmed texts, and another end for a call.
    "llama": "<s> TOOLS EACH <go>{{ m.role }} LF LF IF_BOT (({% if m.tool_calls %} CALLS <done> "
    "ELSE {{ m.content | trim }}<stop> END )) ELSE {{ m.content | trim }}<stop> NEXT "
    "PROMPT <go>assistant LF LF END",
    # No generation prompt, and the system prompt and tools move to the last question.
    "mistral": "<s> EACH IF_BOT (({% if m.tool_calls %} CALLS ELSE {{ m.content }} END </s>)) "
    "{% elif m.role != 'system' %}[Q]{% if m.role == 'user' %} IF_CURRENT TOOLS "
    "{% if messages[0].role == 'system' %}{{ messages[0].content }} END END END "
    "{{ m.content }}[/Q] NEXT",
    # Reasoning is kept only after the last question.
    "qwen3": "TOOLS EACH IF_BOT <go>assistant LF (( IF_CURRENT <think> THOUGHT </think> LF END "
    "ANSWER CALLS <stop>)) LF ELSE OTHER NEXT PROMPT <go>assistant LF END",
    # The generation prompt opens the reasoning, which no finished turn has.
    "r1": "<s> EACH IF_BOT <bot>(( ANSWER CALLS </s>)) ELSE <user>{{ m.content }} NEXT "
    "PROMPT <bot><think> LF END",
    # The whole ends with one more token.
    "phi": "EACH IF_BOT <bot> LF (({{ m.content }} CALLS <stop>)) LF ELSE OTHER NEXT "
    "PROMPT <bot> LF ELSE </s> END",
    # The last turn has its reasoning, and an end of its own.
    "gpt-oss": "EACH IF_BOT <go>assistant(({% if loop.last and not add_generation_prompt %}"
    "<think> THOUGHT <stop><go>assistant<bot> ANSWER CALLS <done> ELSE <bot> ANSWER CALLS <stop> "
    "END )) ELSE OTHER NEXT PROMPT <go>assistant END",
    # The last turn has an end of its own, even before a generation prompt.
    "olmo": "EACH IF_BOT <go>assistant LF (({{ m.content }} CALLS {% if loop.last %}</s> ELSE "
    "<stop> END )) LF ELSE OTHER NEXT PROMPT <go>assistant LF END",
    # A turn without its reasoning has the closing tag where the generation prompt has the opening.
    "glm-4.7": "EACH IF_BOT <bot> IF_CURRENT <think>(( THOUGHT </think> ANSWER CALLS </s>)) ELSE "
    "</think>(( ANSWER CALLS </s>)) END ELSE <user>{{ m.content }} NEXT PROMPT <bot><think> END",
    # A tool's result lies inside the turn, and the generation prompt has an empty reasoning block.
    "gemma4": "EACH {% set goes_on = not loop.first and messages[loop.index0 - 1].role == 'tool' %}"
    "IF_BOT {% if not goes_on %}<go>assistant LF END (({% if m.tool_calls %} CALLS [Q] ELSE "
    "ANSWER <stop> END )){% elif m.role == 'tool' %}{{ m.content }}[/Q] ELSE OTHER NEXT "
    "PROMPT {% if messages[-1].role != 'tool' %}<go>assistant LF <think></think> END END",
    # No end-of-turn token.
    "glm": "EACH IF_BOT <bot>((<think> IF_CURRENT THOUGHT END </think>"
    "{{ m.content.split('</think>')[-1] | trim }} CALLS )) ELSE <user>{{ m.content }} NEXT "
    "PROMPT <bot> END",
}
FAMILIES = list(_SHAPES)


def template(shape, marked=False):
    """A shape is a family's name, or Jinja with the words of `_PARTS` and spaces around them."""
    parts = _PARTS if marked else _PARTS | {"((": "", "))": ""}
    word = re.compile(rf" ?({'|'.join(map(re.escape, parts))}) ?")
    text = _SHAPES.get(shape, shape)
    for _ in range(2):  # a part may use another
        text = word.sub(lambda found: parts[found[1]], text)
    return text


def tokenizer(shape="llama", adds_bos=True):
    """Bytes, and a few merges, so that a token can span a joint."""
    symbols = [*SPECIAL, *sorted(tokenizers.pre_tokenizers.ByteLevel.alphabet())]
    symbols += ["".join(pair) for pair in MERGES]
    found = tokenizers.Tokenizer(
        tokenizers.models.BPE({symbol: i for i, symbol in enumerate(symbols)}, MERGES)
    )
    found.add_special_tokens(SPECIAL)
    found.pre_tokenizer = tokenizers.pre_tokenizers.ByteLevel(False, use_regex=False)
    found.decoder = tokenizers.decoders.ByteLevel()
    if adds_bos:
        found.post_processor = tokenizers.processors.TemplateProcessing(
            single="<s> $A", special_tokens=[("<s>", 0)]
        )
    return transformers.PreTrainedTokenizerFast(
        tokenizer_object=found, bos_token="<s>", eos_token="</s>", chat_template=template(shape)
    )


def checkpoint(weights, path, shape="llama", adds_bos=True):
    """A copy of `weights` with that tokenizer, or with none if `shape` is None."""
    shutil.copytree(weights.path, path, ignore=shutil.ignore_patterns("tokenizer*", "*.jinja"))
    if shape:
        tokenizer(shape, adds_bos).save_pretrained(path)
    return Checkpoint(path)


def local(loaded):
    """`score`'s view of a transformers tokenizer."""
    return LocalTokenizer("tiny", lambda: loaded)


def encoder(tokenizer, turns="assistant"):
    return Encoder(tokenizer, TokenizerProbe.of(tokenizer), turns, None)


def content(row, field=None):
    (found,) = RowReader(field).documents(row)
    return found


def said(*texts):
    """The user and the assistant take turns."""
    return [{"role": ("user", "assistant")[i % 2], "content": t} for i, t in enumerate(texts)]


def _tool(name, **properties):
    function = {"name": name, "description": f"Gives the {name}."}
    return {"type": "function", "function": function | {"parameters": {"properties": properties}}}


def _call(name, **arguments):
    call = {"type": "function", "function": {"name": name, "arguments": arguments}}
    return {"role": "assistant", "content": "", "tool_calls": [call]}


TOOLS = [_tool("weather", city={"type": "string"}), _tool("time", zone={"type": "integer"})]
CHAT = [
    {"role": "system", "content": "Be brief."},
    *said("Name a fruit.", "<think>Not a nut.</think>A pear.", "Und in Köln?", "Eine 🍐 Birne"),
]
AGENT = [
    *said("Is it wet in Oslo?"),
    _call("weather", city="Oslo") | {"reasoning_content": "I should look."},
    {"role": "tool", "content": "rain"},
    {"role": "assistant", "content": "Yes.", "reasoning_content": "Rain is wet."},
    *said("And how late is it?"),
    _call("time", zone=1),
    {"role": "tool", "content": "noon"},
    {"role": "assistant", "content": "It is noon.", "reasoning_content": "Say so."},
]
PROMPT, COMPLETION = "Two spaces, and the word  h", "ello, which one token spans."
IDS = list(range(20, 120))
LABELS = [token if 30 <= token < 50 or 90 <= token < 100 else -100 for token in IDS]
ROWS = {
    "text": {"text": "A plain text.", "input_ids": IDS[:9]},
    "messages": {"messages": CHAT, "prompt": "as in many data sets"},
    "tools": {"messages": AGENT, "tools": TOOLS},
    "strings": {"prompt": PROMPT, "completion": COMPLETION},
    "lists": {"prompt": CHAT[:4], "completion": CHAT[4:]},
    "ids": {"input_ids": IDS},
    "labels": {"input_ids": IDS, "labels": LABELS},
}


def write(path, rows):
    path.write_text("".join(json.dumps(row, ensure_ascii=False) + "\n" for row in rows), "utf-8")
    return path


def marked_turns(shape, messages, tools=None):
    """The tokens, and a list of positions for each assistant's turn."""
    found = tokenizer(shape).apply_chat_template(
        messages,
        tools=tools,
        chat_template=template(shape, marked=True),
        return_assistant_tokens_mask=True,
        tokenizer_kwargs={"return_offsets_mapping": True},
    )
    # Where a span ends with a character of several tokens, transformers marks only the first.
    spans = found["offset_mapping"]
    marked = set(itertools.compress(spans, found["assistant_masks"]))
    runs = re.finditer("1+", "".join("01"[span in marked] for span in spans))
    return found["input_ids"], [list(range(*run.span())) for run in runs]


def expected(row, shape="llama", turns="assistant"):
    """A row's tokens, and the positions that count."""
    if "text" in row:
        tokens = tokenizer(shape).encode(row["text"])
        return tokens, list(range(1, len(tokens)))
    if "input_ids" in row:
        labels = row.get("labels", row["input_ids"])
        return row["input_ids"], [i for i in range(1, len(labels)) if labels[i] != -100]
    if isinstance(row.get("completion"), str):
        found = tokenizer(shape)(row["prompt"] + row["completion"], return_offsets_mapping=True)
        ends = [end for _, end in found["offset_mapping"]]
        return found["input_ids"], [i for i, end in enumerate(ends) if end > len(row["prompt"])]
    messages = row.get("messages") or row["prompt"] + row["completion"]
    tokens, spans = marked_turns(shape, messages, row.get("tools"))
    spans = spans[-1:] if turns == "last" or "completion" in row else spans
    return tokens, list(range(1, len(tokens))) if turns == "all" else sum(spans, [])  # noqa: RUF017


def logprobs(model, tokens, positions, window, stride, bos=BOS):
    rows, targets = torch.tensor(positions) - 1, torch.tensor(tokens)[positions]
    return oracle.distributions(model, tokens, window, stride, bos)[rows, targets]
