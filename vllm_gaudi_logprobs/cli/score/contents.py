"""What a document holds, and how a row's fields give it. A bad row raises ValueError."""

import json
from collections.abc import Container
from dataclasses import dataclass
from typing import Any

import numpy as np

from . import messages
from .messages import Message
from .outcomes import Array

_MAIN_FIELDS = ("text", "messages", "completion", "input_ids")  # the first that a row has wins
_MASKS = ("attention_mask", "completion_mask", "assistant_masks")
OTHER_FIELDS = ("tools", "labels", "chat_template_kwargs", *_MASKS)  # also read with --field
FIELDS = (*_MAIN_FIELDS, "prompt", *OTHER_FIELDS)
_UNSCORED = -100  # as a label
_EXCERPT = 60


@dataclass(frozen=True)
class Text:
    TAG = ""  # it tells the kinds apart in the hash of a corpus
    text: str

    def to_bytes(self) -> bytes:
        return self.text.encode()

    def excerpt(self) -> str:
        return self.text[:_EXCERPT]


@dataclass(frozen=True)
class Completion:
    TAG = "completion"
    prompt: str
    completion: str

    def to_bytes(self) -> bytes:
        return _json([self.prompt, self.completion])

    def excerpt(self) -> str:
        return self.completion[:_EXCERPT]


@dataclass(frozen=True)
class Conversation:
    TAG = "conversation"
    messages: list[Message]
    tools: list[dict[str, Any]] | None
    prompt_length: int  # so many messages at the start are context alone
    unused_fields: set[str]  # those that a user may expect to matter

    def to_bytes(self) -> bytes:
        return _json([self.messages, self.tools, self.prompt_length])

    def excerpt(self) -> str:
        return str(self.messages[-1]["content"][:_EXCERPT]) if self.messages else ""


@dataclass(frozen=True)
class TokenIds:
    TAG = "ids"
    ids: Array  # [N] int32
    is_scored: Array  # [N] bool
    unused_fields: set[str]  # masks that leave out some of the ids

    def to_bytes(self) -> bytes:
        """An id that is not scored is stored as its complement, which is negative."""
        return np.where(self.is_scored, self.ids, ~self.ids).astype("<i4").tobytes()

    def excerpt(self) -> str:
        return " ".join(map(str, self.ids[:_EXCERPT]))[:_EXCERPT]


Content = Text | Completion | Conversation | TokenIds


def parse(row: dict[str, Any], field: str | None) -> Content:
    """`field` is the one given with --field, whose value shows its kind."""
    if not (present := main_fields(row, field)):
        raise ValueError(f"no field {missing(field, list(row))}")
    name = next((name for name in present if row[name] is not None), present[0])
    value = row[name]
    if value is None:
        raise ValueError(f"{name!r} is null, not text")
    if not field and name == "completion":
        return _pair(row)
    if not field and name == "messages":
        return _conversation([], messages.objects(value, "'messages'"), row)
    if isinstance(value, str) and (field or name == "text"):
        return Text(value)
    if name == "input_ids" or (field and _starts_with(value, int)):
        return _token_ids(name, value, row if name == "input_ids" else {})
    if field and (value == [] or _starts_with(value, dict)):
        return _conversation([], messages.objects(value, repr(name)), row)
    raise ValueError(f"{name!r} is of type {type(value).__name__}, not text")


def main_fields(names: Container[str], field: str | None) -> list[str]:
    return [name for name in ([field] if field else _MAIN_FIELDS) if name in names]


def missing(field: str | None, names: list[str]) -> str:
    """Ends a message about a row or a table that has only these names."""
    wanted = repr(field) if field else "'text', 'messages', 'completion' or 'input_ids'"
    return f"{wanted}; give --field, one of {names[:12]}"


def _starts_with(value: Any, kind: type) -> bool:
    return isinstance(value, list) and bool(value) and isinstance(value[0], kind)


def _pair(row: dict[str, Any]) -> Content:
    prompt, completion = row.get("prompt"), row["completion"]
    if isinstance(prompt, str) and isinstance(completion, str):
        return Completion(prompt, completion)
    if not (isinstance(prompt, list) and isinstance(completion, list)):
        raise ValueError("'prompt' and 'completion' must both be text, or both lists of messages")
    return _conversation(
        messages.objects(prompt, "'prompt'"), messages.objects(completion, "'completion'"), row
    )


def _conversation(prompt: list[Message], rest: list[Message], row: dict[str, Any]) -> Conversation:
    given = prompt + rest
    tools = [messages.tool(tool) for tool in messages.objects(row.get("tools") or [], "'tools'")]
    names = {name for message in given for name, value in message.items() if value is not None}
    if row.get("chat_template_kwargs"):
        names.add("chat_template_kwargs")
    found = [messages.message(message) for message in given]
    return Conversation(found, tools or None, len(prompt), names - messages.FIELDS)


def _token_ids(name: str, ids: Any, row: dict[str, Any]) -> TokenIds:
    if not (isinstance(ids, list) and all(type(i) is int and 0 <= i < 2**31 for i in ids)):
        raise ValueError(f"{name!r} is not a list of token ids")
    labels = ids if row.get("labels") is None else row["labels"]
    if not isinstance(labels, list) or len(labels) != len(ids):
        raise ValueError(f"'labels' is not a list of {len(ids)}, one for each of 'input_ids'")
    for place, (token, label) in enumerate(zip(ids, labels, strict=True)):
        if label not in (token, _UNSCORED):
            raise ValueError(f"label {place} is neither -100 nor its token; are they shifted?")
    masks = {mask for mask in _MASKS if isinstance(row.get(mask), list) and 0 in row[mask]}
    return TokenIds(np.array(ids, np.int32), np.array(labels) != _UNSCORED, masks)


def _json(value: Any) -> bytes:
    try:
        return json.dumps(value, ensure_ascii=False).encode()
    except TypeError as error:  # Arrow has dates and bytes, which no template could be sent
        raise ValueError(str(error)) from error
