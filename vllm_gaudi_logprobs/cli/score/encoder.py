"""Turns a document into its tokens, and the positions of those that are to be scored."""

from dataclasses import dataclass

import numpy as np

from .contents import Completion, Content, Conversation, Text, TokenIds
from .frames import common_prefix
from .outcomes import Array
from .tokenizers import Tokenizer
from .turns import ChatTemplate

# Saved folders record this text's ids, so it must never change.
_PROBE = "Score 12345 tokens,  don't GUESS:\n\tdef f(x): return x**2 # Größe, 東京, да 🙂"


@dataclass(frozen=True)
class Encoded:
    token_ids: Array  # [N]
    positions: Array  # [R], rising. The first token has no score, so 0 is never among them.


@dataclass(frozen=True)
class TokenizerProbe:
    """What a fixed text shows of a tokenizer. The defaults stand for a model that has none."""

    probe_ids: list[int] | None = None
    added_at_the_start: tuple[int, ...] = ()  # the tokens that it puts before a text
    bos_text: str = ""  # those, as a rendered text spells them
    added_at_the_end: int = 0  # how many tokens it puts after a text

    @classmethod
    def of(cls, tokenizer: Tokenizer) -> "TokenizerProbe":
        full, bare = (tokenizer.tokenize(_PROBE, flag) for flag in (True, False))
        added = len(full) - len(bare)
        before = next((n for n in range(added + 1) if full[n : n + len(bare)] == bare), added)
        text = tokenizer.detokenize(full[:before]) if before > 0 else ""
        return cls(full or None, tuple(full[: max(before, 0)]), text, added - before)

    @property
    def added_bos(self) -> int | None:
        return self.added_at_the_start[0] if len(self.added_at_the_start) == 1 else None

    @property
    def doubt(self) -> str | None:
        """Why it is unknown how a later window must start. A wrong guess gives nonsense."""
        if not self.probe_ids:
            return "no tokenizer tells whether they start with a BOS token"
        count = len(self.added_at_the_start)
        return f"they cannot start with the tokenizer's {count} tokens" if count > 1 else None


class Encoder:
    def __init__(
        self, tokenizer: Tokenizer, probe: TokenizerProbe, turns: str | None, bos: int | None
    ) -> None:
        self._tokenizer, self._probe, self._turns, self._bos = tokenizer, probe, turns, bos
        self._template = ChatTemplate(tokenizer)

    def encode(self, content: Content) -> Encoded:
        if isinstance(content, TokenIds):
            ids, is_scored = content.ids, content.is_scored
        elif isinstance(content, Conversation):
            tokens, is_scored = self._template.encode(content, self._turns)
            ids = np.array(tokens, np.int32)
        else:
            tokens, start = self._text(content)
            ids, is_scored = np.array(tokens, np.int32), np.arange(len(tokens)) >= start
        if self._bos is not None and len(ids) and ids[0] != self._bos:
            ids, is_scored = np.insert(ids, 0, self._bos), np.insert(is_scored, 0, False)
        return Encoded(ids, np.arange(1, len(ids), dtype=np.int32)[is_scored[1:]])

    def _text(self, content: Text | Completion) -> tuple[list[int], int]:
        """The tokens, and the place of the first that counts."""
        if isinstance(content, Text):
            return self._tokenize(content.text) if content.text.strip() else [], 0
        if not content.completion:
            return [], 0
        joined = self._tokenize(content.prompt + content.completion)
        alone = self._tokenize(content.prompt) if content.prompt else []
        return joined, self._joint(alone[: len(alone) - self._probe.added_at_the_end], joined)

    def _tokenize(self, text: str) -> list[int]:
        """A text that a chat template rendered has its BOS token already."""
        tokens, start = self._tokenizer.tokenize(text), list(self._probe.added_at_the_start)
        return tokens[len(start) :] if tokens[: 2 * len(start)] == 2 * start else tokens

    def _joint(self, alone: list[int], joined: list[int]) -> int:
        """The place in `joined` of the first token that reaches beyond the prompt, `alone`."""
        found = shared = common_prefix(alone, joined)
        if shared == len(alone):
            return found
        # The prompt's end is now cut up in another way, and some new tokens may lie wholly in it.
        # Decoding starts a token early, since some tokenizers drop a space at the start.
        begin = max(shared - 1, 0)
        rest = self._tokenizer.detokenize(alone[begin:])
        for end in range(shared + 1, len(joined) + 1):
            text = self._tokenizer.detokenize(joined[begin:end])
            if rest.startswith(text):
                found = end
            elif not text.endswith("\ufffd") or len(text) > len(rest):  # not half a character
                break
        return found
