"""What `score` needs of a tokenizer, and in that form a server's and a local checkpoint's."""

from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager, suppress
from dataclasses import replace
from functools import cached_property
from typing import Any, Protocol

from ...client.errors import RequestFailure
from ..client import Server
from ..errors import CannotRun, Unscorable, describe
from .contents import Conversation
from .messages import Message

_QUESTION: Message = {"role": "user", "content": "Hello"}
_ANSWER: Message = {"role": "assistant", "content": "Hi"}
_THOUGHT = "Pondering"
_CHANNEL = "<|start|>assistant<|channel|>"  # in gpt-oss's format, Harmony
_FINAL = f"{_CHANNEL}final<|message|>"


class Tokenizer(Protocol):
    def tokenize(self, text: str, add_special_tokens: bool = True) -> list[int]: ...

    def detokenize(self, tokens: Sequence[int]) -> str: ...

    def render(self, chat: Conversation, prompted: bool = False) -> list[int]:
        """From the chat template. `prompted` adds its generation prompt."""

    def declared_bos(self) -> int | None:
        """The BOS token that the tokenizer names, where that can be read."""


class ServedTokenizer:
    """vLLM's API is made for chats that end with a question. This makes up for what that loses."""

    def __init__(self, server: Server) -> None:
        self._server = server

    def tokenize(self, text: str, add_special_tokens: bool = True) -> list[int]:
        return self._server.tokenize(text, add_special_tokens)

    def detokenize(self, tokens: Sequence[int]) -> str:
        return self._server.detokenize(tokens)

    def declared_bos(self) -> int | None:
        return None

    def render(self, chat: Conversation, prompted: bool = False) -> list[int]:
        if any("reasoning" in message for message in chat.messages):
            if _FINAL in self._reasoned_answer:
                return self._in_harmony(chat, prompted)
            if chat.has_thinking and _THOUGHT not in self._reasoned_answer:
                raise Unscorable(
                    "vLLM does not pass 'thinking' to a chat template; rename it to 'reasoning' "
                    "if this template reads that, or give the row as 'input_ids' and 'labels'"
                )
        return self._render(chat, prompted)

    def _render(self, chat: Conversation, prompted: bool = False) -> list[int]:
        ending = self._missing_ending if chat.messages[-1]["role"] == "assistant" else []
        fields = {"add_generation_prompt": prompted, "continue_final_message": bool(ending)}
        options = {"chat_template_kwargs": chat.options} if chat.options else {}
        return self._server.render(chat.messages, chat.tools, **fields, **options) + ending

    @cached_property
    def _missing_ending(self) -> list[int]:
        """With --tokenizer-mode mistral, a last answer must be left open. This token closes it."""
        render, chat = self._server.render, [_QUESTION, _ANSWER]
        with _may_be_refused():
            render(chat, None, add_generation_prompt=False)
            return []
        left_open = render(chat, None, add_generation_prompt=False, continue_final_message=True)
        return [render([*chat, _QUESTION], None, add_generation_prompt=False)[len(left_open)]]

    @cached_property
    def _reasoned_answer(self) -> str:
        with _may_be_refused():  # the row's own rendering reports a template that raises
            chat = Conversation([_QUESTION, _ANSWER | {"reasoning": _THOUGHT}])
            return self.detokenize(self._render(chat))
        return ""

    def _in_harmony(self, chat: Conversation, prompted: bool) -> list[int]:
        """gpt-oss's template reads reasoning from `thinking` alone, which vLLM does not pass on."""
        messages = list(chat.messages)
        for index, message in enumerate(messages):
            if "reasoning" in message and "tool_calls" in message:
                if message["content"]:
                    raise Unscorable("gpt-oss's calls can have words or reasoning, but not both")
                messages[index] = message | {"content": message["reasoning"]}  # it is shown alike
        tokens, last = self._render(replace(chat, messages=messages), prompted), messages[-1]
        if "reasoning" not in last or "tool_calls" in last or _THOUGHT in self._reasoned_answer:
            return tokens
        before, _, answer = self.detokenize(tokens).rpartition(_FINAL)
        analysis = f"{_CHANNEL}analysis<|message|>{last['reasoning']}<|end|>"
        return self.tokenize(before + analysis + _FINAL + answer, add_special_tokens=False)


@contextmanager
def _may_be_refused() -> Iterator[None]:
    """A probe's outcome is kept for the whole run, so a passing fault must not count as one."""
    try:
        yield
    except RequestFailure as error:
        if error.status != 400:
            raise


class LocalTokenizer:
    """It is loaded when first needed, since a corpus of ids needs none."""

    def __init__(self, name: str, load: Callable[[], Any]) -> None:
        self._name, self._load = name, load

    def tokenize(self, text: str, add_special_tokens: bool = True) -> list[int]:
        return list(self._loaded.encode(text, add_special_tokens=add_special_tokens))

    def detokenize(self, tokens: Sequence[int]) -> str:
        return str(self._loaded.decode(tokens))

    def declared_bos(self) -> int | None:
        token: int | None = self._loaded.bos_token_id
        return token

    def render(self, chat: Conversation, prompted: bool = False) -> list[int]:
        if not (template := self._loaded.chat_template):
            raise CannotRun(f"{self._name} has no chat template")
        # A server would turn such a message into a system prompt, and so score other tokens.
        has_developer = any(message["role"] == "developer" for message in chat.messages)
        if has_developer and "developer" not in str(template):
            raise Unscorable("the chat template lacks the role 'developer'; rename it to 'system'")
        messages = [self._for_the_template(message) for message in chat.messages]
        options = {"tools": chat.tools, "add_generation_prompt": prompted, **chat.options}
        try:
            text = self._loaded.apply_chat_template(messages, tokenize=False, **options)
        except Exception as error:  # a template is a program, and may raise anything
            raise Unscorable(f"the chat template refuses it ({describe(error)})") from error
        return self.tokenize(text, add_special_tokens=False)

    def _for_the_template(self, message: Message) -> Message:
        if "reasoning" in message:
            message = message | {"thinking": message["reasoning"]}
        if self._needs_parts:
            message = message | {"content": [{"type": "text", "text": message["content"]}]}
        return message

    @cached_property
    def _needs_parts(self) -> bool:
        """Some multimodal templates print only lists of parts. A server wraps a string in one."""
        with suppress(Exception):  # `render` reports a template that raises
            return "Hello" not in self._loaded.apply_chat_template([_QUESTION], tokenize=False)
        return False

    @cached_property
    def _loaded(self) -> Any:
        return self._load()
