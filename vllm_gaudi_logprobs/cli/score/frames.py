"""Finds where a turn begins and ends in a frame: what a chat template writes between two texts.

Small probe conversations show the template's header of a turn, and its closing. They are compared
with a frame as words and tags, since the same characters may be cut into other tokens there.
"""

import re
from bisect import bisect_left, bisect_right
from collections.abc import Callable, Sequence
from functools import cache
from itertools import accumulate, takewhile
from typing import Any

from . import messages
from .contents import Conversation
from .messages import Message
from .tokenizers import Tokenizer

TAG = re.compile(r"<[^<>\n]+>|\[/?[A-Z_]+\]")
_WORD = re.compile(rf"{TAG.pattern}|\w+|\S")
# It stands for each text of a probe. Mistral takes only nine characters as a call's id.
_PLACEHOLDER = "zq7zq7zq7"
_FUNCTION = {"name": "look", "arguments": {"key": _PLACEHOLDER}}
_TOOL = messages.tool({"name": "look", "description": "", "parameters": {"properties": {}}})
_QUESTION: Message = {"role": "user", "content": _PLACEHOLDER}
_ANSWER: Message = {"role": "assistant", "content": _PLACEHOLDER}
_CALL = messages.message({"role": "assistant", "tool_calls": [{"id": _PLACEHOLDER, **_FUNCTION}]})
_RESULT: Message = {"role": "tool", "content": _PLACEHOLDER, "tool_call_id": _PLACEHOLDER}


def speller(tokenizer: Tokenizer) -> Callable[[int], str]:
    @cache
    def spell(token: int) -> str:
        """It is decoded after a copy of itself, since a first token may lose its space."""
        once, twice = tokenizer.detokenize([token]), tokenizer.detokenize([token, token])
        return (twice[len(once) :] or once).replace("\u2581", " ")  # Mistral's decoder keeps these

    return spell


class Frames:
    """Of one template, with one set of options."""

    def __init__(
        self,
        tokenizer: Tokenizer,
        spell: Callable[[int], str],
        has_tools: bool,
        options: dict[str, Any],
    ) -> None:
        self._tokenizer, self._spell, self._options = tokenizer, spell, options
        self._tools = [_TOOL] if has_tools else None
        self._header, self._closing = cache(self._find_header), cache(self._find_closing)
        self._opening = cache(self._find_opening)

    def start(self, tokens: Sequence[int], frame: range, after_tool: bool) -> int | None:
        """The first token after the header of a turn, or None if the frame has no header."""
        header, anchor = self._header(after_tool)
        wanted, (found, ends) = list(_WORD.finditer(header)), self._words(tokens, frame)
        ours, theirs = [word[0] for word in wanted], [word[0] for word in found]
        if not (matched := _best_match(ours, anchor, theirs)):
            return None
        in_header, in_frame = matched
        # GLM-4.7's header opens the reasoning. A turn with none has the closing tag in that place.
        if ours[in_header:] and theirs[in_frame : in_frame + 1] == [f"</{ours[in_header][1:]}"]:
            in_header, in_frame = in_header + 1, in_frame + 1
        last = found[in_frame - 1]
        whole = bisect_right(ends, last.end())  # so many tokens lie wholly in the matched words
        # The rest of the header may follow beyond the frame: its white space, or the <think> with
        # which a text begins. A token with only a part of a word is the text's.
        rest = last.string[ends[whole - 1] if whole else 0 : last.end()]
        rest += header[wanted[in_header - 1].end() :]
        start = frame.start + whole
        for place in range(start, len(tokens)):
            if not (rest and rest.startswith(text := self._spell(tokens[place]))):
                break
            rest = rest[len(text) :]
            if not any(word.start() < len(header) - len(rest) < word.end() for word in wanted):
                start = place + 1
        return start

    def opening(self, tokens: Sequence[int], frame: range, of_call: bool) -> int | None:
        """For a turn with no header: the first token of its call, or of its reasoning."""
        found, ends = self._words(tokens, frame)
        tags = (word for tag in self._opening(of_call) for word in found[::-1] if word[0] == tag)
        return next((frame.start + bisect_right(ends, tag.start()) for tag in tags), None)

    def end(self, tokens: Sequence[int], frame: range, after_call: bool) -> int:
        """The first token after the closing of a turn."""
        # The closing's first characters may share a token with the text before the frame.
        first = max(frame.start - 1, 0)
        found, ends = self._words(tokens, range(first, frame.stop))
        found = [word for word in found if word.end() > ends[0]]
        closing, stops = self._closing(after_call)
        last = next((word for stop in stops for word in found if word[0] == stop), None)
        if not last:  # the template has no end-of-turn token, or leaves it out here
            last = [None, *takewhile(lambda word: word[0] in closing, found)][-1]
        return first + bisect_left(ends, last.end()) + 1 if last else frame.start

    def _words(self, tokens: Sequence[int], part: range) -> tuple[list[re.Match[str]], list[int]]:
        """The words and tags of these tokens, and where in that text each token ends."""
        texts = [self._spell(tokens[place]) for place in part]
        return list(_WORD.finditer("".join(texts))), list(accumulate(map(len, texts)))

    def _find_header(self, after_tool: bool) -> tuple[str, int]:
        """The header of an assistant's turn, and its anchor.

        The header is all that the template writes between the previous message's text and the
        assistant's text: the end of that message, then the generation prompt. The anchor is the
        index of the generation prompt's first word among the header's words. Where a template
        has no generation prompt, as Mistral's has none, the header's last word is the anchor.
        """
        chat = [_QUESTION, _CALL, _RESULT] if after_tool else [_QUESTION]
        plain, header = self._probe(chat)[-1], self._probe(chat, prompted=True)[-1]
        answered = self._probe([*chat, _ANSWER, _QUESTION])[-3]
        prompted, written = _WORD.findall(header), _WORD.findall(answered)
        shared = common_prefix(prompted, written)
        # A generation prompt may add tags that a finished turn lacks, such as <think>.
        is_ignored = header == plain and len(written) > shared
        if is_ignored or (len(prompted) > shared and not TAG.fullmatch(prompted[shared])):
            header, shared = answered, len(written)
        return header, max(min(common_prefix(prompted, _WORD.findall(plain)), shared - 1), 0)

    def _find_opening(self, of_call: bool) -> list[str]:
        """The tags between the header and a turn's first call, or its reasoning."""
        turn = _CALL if of_call else _ANSWER | dict.fromkeys(messages.REASONING, _PLACEHOLDER)
        words = _WORD.findall(self._probe([_QUESTION, turn])[1])
        in_header = common_prefix(words, _WORD.findall(self._header(False)[0]))
        return list(filter(TAG.fullmatch, words[in_header:]))

    def _find_closing(self, after_call: bool) -> tuple[list[str], list[str]]:
        """The words that close a turn, and the tags that may be the last of them, best first."""
        question = _WORD.findall(self._probe([_QUESTION])[-1])
        closing = _WORD.findall(self._probe([_QUESTION, _CALL if after_call else _ANSWER])[-1])
        # Phi's template ends every conversation with one more tag, whoever spoke last.
        if (ending := question[1:]) and closing[-len(ending) :] == ending and closing != ending:
            closing = closing[: -len(ending)]
        # gpt-oss and OLMo end the last turn with a tag of its own, and the others as a question.
        stops = closing[-1:] + question[:1] if closing else []
        return closing, list(takewhile(TAG.fullmatch, stops))

    def _probe(self, chat: list[Message], prompted: bool = False) -> list[str]:
        """The frames of a probe conversation."""
        conversation = Conversation(chat, self._tools, options=self._options)
        tokens = self._tokenizer.render(conversation, prompted)
        return "".join(map(self._spell, tokens)).split(_PLACEHOLDER)


def _best_match(header: list[str], anchor: int, frame: list[str]) -> tuple[int, int] | None:
    """Where in each the longest shared run of words ends, of those with the header's anchor.

    A part of the header is enough, since a turn need not follow a question, or have reasoning.
    """
    best, longest = None, 0
    for place in range(len(frame)):
        onward = common_prefix(header[anchor:], frame[place : place + len(header)])
        back = common_prefix(header[:anchor][::-1], frame[max(place - anchor, 0) : place][::-1])
        if onward and onward + back > longest:
            best, longest = (anchor + onward, place + onward), onward + back
    return best


def common_prefix(first: Sequence[object], second: Sequence[object]) -> int:
    pairs = enumerate(zip(first, second, strict=False))
    return next((place for place, (a, b) in pairs if a != b), min(len(first), len(second)))
