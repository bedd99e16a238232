"""Locates the assistant's turns among a conversation's tokens.

A server gives only tokens, few templates mark the turns, and many render a part of a conversation
differently from the whole. So only the whole is rendered, and then again with its texts changed.
The tokens that change show where a text lies, and that the template shows it at all. The
template's own tokens between two texts are then divided by `frames`.
"""

import json
import re
import threading
from collections import defaultdict
from collections.abc import Iterator
from dataclasses import dataclass, replace
from functools import lru_cache
from itertools import groupby, pairwise

import numpy as np

from ..errors import Unscorable
from .contents import Conversation
from .frames import Frames, common_prefix, speller
from .messages import REASONING, Message
from .outcomes import Array
from .outline import Outline, searchable, with_placeholders
from .tokenizers import Tokenizer

_NEVER_ANSWER = {"system", "developer", "user", "tool"}
_IN_TAGS = re.compile(r"(<(\w+)>)(.*)(</\2>)", re.S)
_FEW = 4  # so many texts are changed one at a time

# A message's place, and two versions of it, in which other digits stand for one of its texts.
_Change = tuple[int, Message, Message]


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
        self._outline = lru_cache(256)(self._find_outline)
        self._probing = threading.Lock()  # without it, every thread would fill the same caches

    def encode(self, chat: Conversation, turns: str | None) -> tuple[list[int], Array]:
        """The tokens, and whether each counts. `turns` is --turns."""
        counted = [
            index
            for index, message in enumerate(chat.messages)
            if index not in chat.context_only
            and (turns == "all" or (message["role"] == "assistant" and index >= chat.prompt_length))
        ]
        if not counted:
            roles = {message["role"] for message in chat.messages}
            if "assistant" not in roles and (unknown := roles - _NEVER_ANSWER):
                raise Unscorable(f"rename the role {min(unknown)!r} to 'assistant' or 'user'")
            return [], np.zeros(0, bool)
        counted = counted[-1:] if turns == "last" else counted
        tokens = self._tokenizer.render(chat)
        texts = self._outlined_texts(chat, tokens) or sorted(self._texts(chat, tokens))
        is_scored = np.full(len(tokens), turns == "all")
        if turns != "all" or chat.context_only:
            with self._probing:
                spans = list(self._spans(chat, tokens, texts))
            for index, span in spans:
                if (index in counted) != (turns == "all"):
                    is_scored[span] = index in counted
        for text in texts:
            part = is_scored[text.begin : text.end]
            if turns != "all" and text.message not in counted and part.any():
                raise _lost(f"the chat template mixes message {text.message + 1} into a turn")
        return tokens, is_scored

    def _outlined_texts(self, chat: Conversation, tokens: list[int]) -> list[_Text]:
        """Found with no further rendering. The list is empty where that leaves a doubt."""
        if not (placeholders := with_placeholders(chat)):
            return []
        with self._probing:
            outline, texts = self._outline(json.dumps(vars(placeholders)))
        if not (bounds := outline and outline.bounds(chat, tokens)):
            return []
        return [_Text(*at, it.message, it.kind) for at, it in zip(bounds, texts, strict=True)]

    def _find_outline(self, fields: str) -> tuple[Outline | None, list[_Text]]:
        chat = Conversation(**json.loads(fields))
        try:
            tokens = self._tokenizer.render(chat)
            texts = sorted(self._texts(chat, tokens))
            return Outline(self._tokenizer, tokens, [(it.begin, it.end) for it in texts]), texts
        except Unscorable:  # the real conversation's own probes will name the cause
            return None, []

    def _texts(self, chat: Conversation, tokens: list[int]) -> Iterator[_Text]:
        """Fails if the template leaves out a message or a call. It may leave out reasoning."""
        alike: dict[tuple[str, str, bool, int], list[_Change]] = defaultdict(list)
        for index, message in enumerate(chat.messages):
            versions = zip(_changes(message, 0), _changes(message, 1), strict=True)
            for (kind, place, one), (*_, other) in versions:
                key = kind, message["role"], "tool_calls" in message, place
                alike[key].append((index, one, other))
        left_out = []
        for (kind, role, has_calls, _), changes in alike.items():
            # Every second text stays as it is, so that no two changed texts are neighbours.
            for half in (changes[::2], changes[1::2]):
                for index, found in self._locate(chat, tokens, half, 1 + (role != "assistant")):
                    if found:
                        yield _Text(*found, index, kind)
                    elif kind == "call":
                        left_out.append((index, f"a call of message {index + 1}"))
                    elif kind == "content" and not has_calls:
                        left_out.append((index, f"message {index + 1}, whose role is {role!r}"))
        if left_out:
            raise Unscorable(f"the chat template leaves out {min(left_out)[1]}")

    def _locate(
        self, chat: Conversation, tokens: list[int], changes: list[_Change], digits: int
    ) -> Iterator[tuple[int, tuple[int, int] | None]]:
        """Where each text lies, or None. The two versions of a change differ in `digits` tokens.

        All the texts are changed in one rendering. If that leaves a doubt, each half is tried.
        """

        def render(versions: dict[int, Message]) -> list[int]:
            messages = [versions.get(i, message) for i, message in enumerate(chat.messages)]
            return self._tokenizer.render(replace(chat, messages=messages))

        if len(changes) <= _FEW:
            for index, message, _ in changes:
                yield index, _difference(tokens, render({index: message}), 0)
            return
        changed = render({index: message for index, message, _ in changes})
        if changed == tokens:
            yield from ((index, None) for index, *_ in changes)
            return
        second = render({index: message for index, _, message in changes})
        places = [i for i, (a, b) in enumerate(zip(changed, second, strict=False)) if a != b]
        is_each_shown = len(changed) == len(second) and len(places) == digits * len(changes)
        gaps = zip(places[digits - 1 :: digits], places[digits::digits], strict=False)
        if not (cuts := is_each_shown and _cuts(tokens, changed, gaps)):
            for half in (changes[: len(changes) // 2], changes[len(changes) // 2 :]):
                yield from self._locate(chat, tokens, half, digits)
            return
        for (index, *_), (start, stop) in zip(changes, pairwise(cuts), strict=True):
            ours, theirs = tokens[start[0] : stop[0]], changed[start[1] : stop[1]]
            yield index, _difference(ours, theirs, start[0])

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


def _difference(ours: list[int], theirs: list[int], offset: int) -> tuple[int, int] | None:
    """The part of `ours` between what the two share at either end."""
    begin = common_prefix(ours, theirs)
    end = len(ours) - common_prefix(ours[begin:][::-1], theirs[begin:][::-1])
    return None if ours == theirs else (offset + begin, offset + end)


def _cuts(
    tokens: list[int], changed: list[int], gaps: Iterator[tuple[int, int]]
) -> list[tuple[int, int]] | None:
    """Places in both renderings that correspond: the ends, and one in each gap.

    A gap lies between the digits of two texts in `changed`, and its middle half is looked up in
    `tokens`. A conversation may repeat itself, so the middles must fit there in just one way.
    """
    middles = [slice(a + 1 + (b - a) // 4, b - (b - a) // 4) for a, b in gaps]
    ours, theirs = searchable(tokens), searchable(changed)
    places, done = [], 0
    for middle in middles:
        if (place := ours.find(theirs[middle], done)) < 0:
            return None
        places.append(place)
        done = place + len(theirs[middle])
    for middle, place, limit in zip(middles, places, [*places[1:], len(ours)], strict=True):
        if ours.rfind(theirs[middle], 0, limit) != place:
            return None
    found = zip(places, (middle.start for middle in middles), strict=True)
    return [(0, 0), *found, (len(tokens), len(changed))]


def _changes(message: Message, version: int) -> Iterator[tuple[str, int, Message]]:
    """For each of its texts: the kind, the place among calls, and the message with it changed."""

    def unlike(text: str) -> str:
        """A digit that is at neither end of the text. Digits seldom share a token with signs."""
        ends = text.strip()[:1], text.strip()[-1:]
        return [digit for digit in "7896" if digit not in ends][version]

    content, calls = message["content"], message.get("tool_calls", [])
    if message["role"] != "assistant":
        # The text is kept, as templates look in it for /no_think, <tool_response> and the like.
        tags = _IN_TAGS.fullmatch(content)
        opening, inner, closing = tags.group(1, 3, 4) if tags else ("", content, "")
        digit = unlike(inner)
        yield "content", 0, message | {"content": f"{opening}{digit}{inner}{digit}{closing}"}
        return
    if content.strip() or not calls:
        yield "content", 0, message | {"content": unlike(content)}
    if "reasoning" in message:
        yield "reasoning", 0, message | dict.fromkeys(REASONING, unlike(message["reasoning"]))
    for place, call in enumerate(calls):
        key = 8 if "7" in call["function"]["arguments"] else 7
        function = call["function"] | {"arguments": {str(key): key + version}}
        changed = [*calls[:place], call | {"function": function}, *calls[place + 1 :]]
        yield "call", place, message | {"tool_calls": changed}


def _lost(reason: str) -> Unscorable:
    return Unscorable(f"its turns cannot be located: {reason}; --turns all scores every token")
