"""Turns a document into its tokens, and the positions of those that are to be scored."""

from dataclasses import dataclass

import numpy as np

from .contents import Completion, Content, Conversation, Text, TokenIds
from .models import Tokenizer
from .outcomes import Array
from .turns import ChatTemplate, Rendering, joint


@dataclass(frozen=True)
class Encoded:
    token_ids: Array  # [N]
    positions: Array  # [R], rising. The first token has no score, so 0 is never among them.


class Encoder:
    def __init__(self, tokenizer: Tokenizer, turns: str | None, bos: int | None) -> None:
        self._tokenizer, self._turns, self._bos = tokenizer, turns, bos
        self._template = ChatTemplate(tokenizer)

    def encode(self, content: Content) -> Encoded:
        if isinstance(content, TokenIds):
            ids, is_scored = content.ids, content.is_scored
        else:
            tokens, spans = self._tokenize(content)
            ids, is_scored = np.array(tokens, np.int32), np.zeros(len(tokens), bool)
            for span in spans:
                is_scored[span] = True
        if self._bos is not None and len(ids) and ids[0] != self._bos:
            ids, is_scored = np.insert(ids, 0, self._bos), np.insert(is_scored, 0, False)
        return Encoded(ids, np.arange(1, len(ids), dtype=np.int32)[is_scored[1:]])

    def _tokenize(self, content: Text | Completion | Conversation) -> tuple[list[int], list[slice]]:
        if isinstance(content, Text) and content.text.strip():
            return self._tokenizer.tokenize(content.text), [slice(None)]
        if isinstance(content, Completion) and content.completion:
            tokens = self._tokenizer.tokenize(content.prompt + content.completion)
            alone = self._tokenizer.tokenize(content.prompt) if content.prompt else []
            return tokens, [slice(joint(self._tokenizer, alone, tokens), None)]
        if isinstance(content, Conversation):
            return self._conversation(content)
        return [], []

    def _conversation(self, content: Conversation) -> tuple[list[int], list[slice]]:
        roles = list(enumerate(message["role"] for message in content.messages))
        turns = [index for index, role in roles[content.prompt_length :] if role == "assistant"]
        if not (roles if self._turns == "all" else turns):
            return [], []
        rendering = Rendering(self._template, content)
        if self._turns == "all":
            return rendering.tokens, [slice(None)]
        turns = turns[-1:] if self._turns == "last" else turns
        return rendering.tokens, [rendering.turn(index) for index in turns]
