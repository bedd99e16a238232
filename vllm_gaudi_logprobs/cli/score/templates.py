"""Whether this model's chat template renders conversations as the reference's did.

Both models are scored on the saved tokens, so the KL cannot show that users get another prompt.
"""

import re
import threading
from contextlib import suppress
from typing import Any

import numpy as np
from numpy.typing import ArrayLike

from ..errors import Unscorable
from .contents import Conversation
from .corpus import Document
from .frames import common_prefix
from .outcomes import Array
from .stored import Origin
from .tokenizers import Tokenizer

# Many chat templates write today's date into the system prompt.
_DATE = re.compile(r"\d+|\w{3,6}day|(Jan|Feb|Mar|Apr|May|Ju[nl]|Aug|Sep|Oct|Nov|Dec)[a-z]*")
_QUESTION = {"role": "user", "content": "Hello"}  # saved folders record it, so it must never change
_SHOWN = 60  # characters of a difference


class TemplateCheck:
    def __init__(self, tokenizer: Tokenizer, origin: Origin) -> None:
        self._tokenizer, self._lock = tokenizer, threading.Lock()
        self._first: dict[str, Any] | None = None
        saved = origin.against or {}
        self._prompts = origin.chat_prompt, saved.get("chat_prompt")
        while saved.get("against"):  # a comparison saves its own reference's tokens
            saved = saved["against"]
        self._has_one_renderer = bool(origin.url) == bool(saved.get("url"))
        self._has_compared = self._has_doubt = False

    def result(self) -> tuple[dict[str, Any] | None, bool]:
        """The first difference, and whether the check was conclusive."""
        ours, saved = self._prompts
        if self._first or not (ours and saved):
            return self._first, bool(self._first)
        if texts := difference(self._tokenizer, ours, saved):
            return {"index": None, "id": None, **texts}, True
        return None, self._has_compared and not self._has_doubt

    def add(self, document: Document, ours: Array, saved: Array) -> None:
        """Threads call it, in any order."""
        assert isinstance(document.content, Conversation)
        self._has_compared = True
        if not self._is_first(document):
            return
        if not (texts := difference(self._tokenizer, ours, saved)):
            return
        # With one template, vLLM and transformers still pass it tools and reasoning differently.
        if not (self._has_one_renderer or _is_plain(document.content)):
            self._has_doubt = True
            return
        with self._lock:
            if self._is_first(document):
                self._first = {"index": document.index, "id": document.id, **texts}

    def _is_first(self, document: Document) -> bool:
        return not self._first or document.index < self._first["index"]


def chat_prompt(tokenizer: Tokenizer) -> list[int] | None:
    """A finished conversation does not show the generation prompt, with which each chat ends."""
    with suppress(Unscorable):
        return tokenizer.render(Conversation([_QUESTION]), prompted=True)
    return None


def difference(tokenizer: Tokenizer, ours: ArrayLike, saved: ArrayLike) -> dict[str, str] | None:
    """Both texts from where they part, with # for each piece of a date. None if they do not."""
    tokens = np.asarray(ours).tolist(), np.asarray(saved).tolist()
    if tokens[0] == tokens[1]:
        return None
    text, reference = (_DATE.sub("#", tokenizer.detokenize(it)) for it in tokens)
    if text == reference:
        return None
    start = common_prefix(text, reference)
    return {"text": text[start:][:_SHOWN], "reference_text": reference[start:][:_SHOWN]}


def _is_plain(chat: Conversation) -> bool:
    return not chat.tools and all(
        message.keys() == {"role", "content"} and message["role"] in ("system", "user", "assistant")
        for message in chat.messages
    )
