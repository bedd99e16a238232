"""Locates a conversation's texts from an earlier conversation with the same roles.

Probing takes a dozen renderings, but a template writes the same frames around most texts. So one
conversation of placeholders is probed, and its frames are looked up in each real conversation.
"""

from collections.abc import Sequence
from dataclasses import replace

from .contents import Conversation
from .frames import TAG
from .messages import REASONING
from .tokenizers import Tokenizer

_TEXTS = ("content", *REASONING)


def with_placeholders(chat: Conversation) -> Conversation | None:
    """None if the conversation has more than roles and texts, which few others would share."""
    if chat.tools or any(message.keys() - {"role", *_TEXTS} for message in chat.messages):
        return None
    messages = [it | {name: "Hello" for name in _TEXTS if name in it} for it in chat.messages]
    return replace(chat, messages=messages, prompt_length=0, context_only=[])


class Outline:
    """A template's frames: its tokens before, between and after the texts at `bounds`."""

    def __init__(
        self, tokenizer: Tokenizer, tokens: list[int], bounds: Sequence[tuple[int, int]]
    ) -> None:
        edges, whole = [0, *(edge for pair in bounds for edge in pair), None], searchable(tokens)
        self._frames = [whole[a:b] for a, b in zip(edges[::2], edges[1::2], strict=True)]
        self._counts = {frame: whole.count(frame) for frame in self._frames if frame}
        tags = {it: TAG.findall(tokenizer.detokenize(list(map(ord, it)))) for it in self._counts}
        self._tags = {tag for found in tags.values() for tag in found}
        # A frame of plain words could also be a part of a text.
        self._is_usable = all(tags.get(frame) for frame in self._frames[1:-1])
        self._is_usable = self._is_usable and self._search(whole) == list(bounds)

    def bounds(self, chat: Conversation, tokens: list[int]) -> list[tuple[int, int]] | None:
        """Where each text lies. None if a text quotes the template, or has changed a frame."""
        texts = "\0".join(message.get(name, "") for message in chat.messages for name in _TEXTS)
        if not self._is_usable or any(tag in texts for tag in self._tags):
            return None
        return self._search(searchable(tokens))

    def _search(self, whole: str) -> list[tuple[int, int]] | None:
        first, *inner, last = self._frames
        if any(whole.count(frame) != count for frame, count in self._counts.items()):
            return None
        if not (whole.startswith(first) and whole.endswith(last)):
            return None
        found, begin = [], len(first)
        for frame in inner:
            found.append((begin, end := whole.find(frame, begin)))
            begin = end + len(frame)
        found.append((begin, len(whole) - len(last)))
        return found if all(begin < end for begin, end in found) else None


def searchable(tokens: Sequence[int]) -> str:
    """A character for each token, since a string can be searched."""
    return "".join(map(chr, tokens))
