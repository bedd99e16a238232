"""Locates the assistant's turns among a conversation's tokens.

A server gives only tokens, few templates mark the turns, and many render a part of a conversation
differently from the whole. So only the whole is rendered, once more for each of its texts, with
that text changed. The tokens that change show where the text lies, and that the template shows it
at all. The template's own tokens between two texts are then divided by `frames`.
"""

import json
import re
from collections.abc import Iterator
from dataclasses import dataclass, replace
from functools import lru_cache
from itertools import groupby

import numpy as np

from ..errors import Unscorable
from .contents import Conversation
from .frames import Frames, common_prefix, speller
from .messages import REASONING, Message
from .outcomes import Array
from .tokenizers import Tokenizer

_IN_TAGS = re.compile(r"(<(\w+)>)(.*)(</\2>)", re.S)


@dataclass(frozen=True, order=True)
class _Text:
    """Where a message's content, its reasoning, or the arguments of one of its calls lie."""

    begin: int
    end: int
    message: int
    kind: str


class ChatTemplate:
    def __init__(self, tokenizer: Tokenizer) -> None:
        self._tokenizer, spell = tokenizer, speller(tokenizer)
        self._frames = lru_cache(64)(
            lambda has_tools, options: Frames(tokenizer, spell, has_tools, json.loads(options))
        )

    def encode(self, chat: Conversation, turns: str | None) -> tuple[list[int], Array]:
        """The tokens, and whether each counts. `turns` is --turns."""
        counted = [
            index
            for index, message in enumerate(chat.messages)
            if index not in chat.context_only
            and (turns == "all" or (message["role"] == "assistant" and index >= chat.prompt_length))
        ]
        if not counted:
            return [], np.zeros(0, bool)
        counted = counted[-1:] if turns == "last" else counted
        tokens = self._tokenizer.render(chat)
        texts = sorted(self._texts(chat, tokens))
        is_scored = np.full(len(tokens), turns == "all")
        if turns != "all" or chat.context_only:
            for index, span in self._spans(chat, tokens, texts):
                if (index in counted) != (turns == "all"):
                    is_scored[span] = index in counted
        for text in texts:
            part = is_scored[text.begin : text.end]
            if turns != "all" and text.message not in counted and part.any():
                raise _lost(f"the chat template mixes message {text.message + 1} into a turn")
        return tokens, is_scored

    def _texts(self, chat: Conversation, tokens: list[int]) -> Iterator[_Text]:
        """Fails if the template leaves out a message or a call. It may leave out reasoning."""
        for index, message in enumerate(chat.messages):
            for kind, changed in _changes(message):
                messages = [*chat.messages[:index], changed, *chat.messages[index + 1 :]]
                other = self._tokenizer.render(replace(chat, messages=messages))
                if other != tokens:
                    begin = common_prefix(tokens, other)
                    end = len(tokens) - common_prefix(tokens[begin:][::-1], other[begin:][::-1])
                    yield _Text(begin, end, index, kind)
                elif kind == "call":
                    raise Unscorable(f"the chat template leaves out a call of message {index + 1}")
                elif kind == "content" and "tool_calls" not in message:
                    raise Unscorable(
                        f"the chat template leaves out message {index + 1}, "
                        f"whose role is {message['role']!r}"
                    )

    def _spans(
        self, chat: Conversation, tokens: list[int], texts: list[_Text]
    ) -> Iterator[tuple[int, slice]]:
        """Each message's tokens. Gemma 4 puts a tool's result between two spans of a turn."""
        frames = self._frames(bool(chat.tools), json.dumps(chat.options))
        runs = [list(run) for _, run in groupby(texts, lambda text: text.message)]
        limits = [run[0].begin for run in runs[1:]] + [len(tokens)]
        done, speaker = 0, None
        for run, limit in zip(runs, limits, strict=True):
            first, last = run[0], max(run, key=lambda text: text.end)
            start, end, role = first.begin, last.end, chat.messages[first.message]["role"]
            if role == "assistant":
                frame = range(done, start)
                found = frames.start(tokens, frame, after_tool=speaker == "tool")
                if found is None and speaker == "assistant":  # one turn goes on
                    found = done
                if found is None and first.kind != "content":
                    found = frames.opening(tokens, frame, first.kind == "call")
                    if found is None:
                        raise _lost(f"message {first.message + 1} follows no generation prompt")
                start = start if found is None else found
                end = frames.end(tokens, range(end, max(end, limit)), last.kind == "call")
            yield first.message, slice(start, end)
            done, speaker = max(done, end), role


def _changes(message: Message) -> Iterator[tuple[str, Message]]:
    """The message with each of its texts changed in turn, and that text's kind."""
    content, calls = message["content"], message.get("tool_calls", [])
    if message["role"] != "assistant":
        # The text is kept, as templates look for such marks as /no_think or <tool_response> in it.
        tags = _IN_TAGS.fullmatch(content)
        opening, inner, closing = tags.group(1, 3, 4) if tags else ("", content, "")
        digit = _unlike(inner)
        yield "content", message | {"content": f"{opening}{digit}{inner}{digit}{closing}"}
        return
    if content.strip() or not calls:
        yield "content", message | {"content": _unlike(content)}
    if "reasoning" in message:
        yield "reasoning", message | dict.fromkeys(REASONING, _unlike(message["reasoning"]))
    for place, call in enumerate(calls):
        arguments = {"8": 8} if "7" in call["function"]["arguments"] else {"7": 7}
        changed = call | {"function": call["function"] | {"arguments": arguments}}
        yield "call", message | {"tool_calls": [*calls[:place], changed, *calls[place + 1 :]]}


def _unlike(text: str) -> str:
    """A digit that is at neither end of the text. Digits seldom share a token with other signs."""
    ends = text.strip()[:1], text.strip()[-1:]
    return next(digit for digit in "789" if digit not in ends)


def _lost(reason: str) -> Unscorable:
    return Unscorable(f"its turns cannot be located: {reason}; --turns all scores every token")
