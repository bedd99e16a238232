"""The kinds of document. Saved folders record a hash of `to_bytes`, so it must never change."""

import json
from dataclasses import dataclass, field
from typing import Any

import numpy as np

from .messages import Message
from .outcomes import Array


@dataclass(frozen=True)
class Text:
    TAG = ""  # it tells the kinds apart in the hash of a corpus
    text: str

    def to_bytes(self) -> bytes:
        return self.text.encode()


@dataclass(frozen=True)
class Completion:
    TAG = "completion"
    prompt: str
    completion: str

    def to_bytes(self) -> bytes:
        return _json([self.prompt, self.completion])


@dataclass(frozen=True)
class Conversation:
    TAG = "conversation"
    messages: list[Message]
    tools: list[dict[str, Any]] | None = None
    prompt_length: int = 0  # so many messages at the start are a prompt, and the rest completes it
    context_only: list[int] = field(default_factory=list)  # the messages of weight 0
    options: dict[str, Any] = field(default_factory=dict)  # the row's `chat_template_kwargs`
    has_thinking: bool = False  # whether the row names its reasoning so

    def to_bytes(self) -> bytes:
        rare = [self.context_only, self.options] if self.context_only or self.options else []
        return _json([self.messages, self.tools, self.prompt_length, *rare])


@dataclass(frozen=True)
class TokenIds:
    TAG = "ids"
    ids: Array  # [N] int32
    is_scored: Array  # [N] bool

    def to_bytes(self) -> bytes:
        """An id that is not scored is stored as its complement, which is negative."""
        return np.where(self.is_scored, self.ids, ~self.ids).astype("<i4").tobytes()


Content = Text | Completion | Conversation | TokenIds


def _json(value: Any) -> bytes:
    try:
        return json.dumps(value, ensure_ascii=False).encode()
    except TypeError as error:  # Arrow has dates and bytes, which no template could be sent
        raise ValueError(str(error)) from error
