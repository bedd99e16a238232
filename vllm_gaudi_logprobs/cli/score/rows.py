"""Reads a row as its trainer would. A bad or ambiguous row raises ValueError."""

from collections.abc import Callable, Collection
from dataclasses import dataclass, replace
from itertools import takewhile
from typing import Any

from . import messages, token_rows
from .contents import Completion, Content, Conversation, Text
from .messages import Message

Row = dict[str, Any]
Columns = Callable[[list[str]], list[str]]  # from those that a table has, to those to read

_WHOLE = ("text", "messages", "conversations")  # fields that never complete a `prompt`
_MAIN = (*_WHOLE, "completion", "input_ids")
_RIVALS = {"chosen": "rejected", "rejected": "chosen"}
_BESIDE = ("id", "prompt", "system", "tools", "chat_template_kwargs")
# transformers would take these for its own arguments, and cut or replace the conversation.
_NOT_FOR_TEMPLATES = {"add_generation_prompt", "continue_final_message", "chat_template", "tools"}
_NOT_FOR_TEMPLATES |= {"tokenize", "truncation", "padding", "max_length", "messages"}


@dataclass(frozen=True)
class RowReader:
    field: str | None  # --field, whose value shows its kind

    def documents(self, row: Row) -> list[Content]:
        """Only packed ids give more than one."""
        if self.field and (key := _outer_key(row, self.field)):
            inner = RowReader(self.field[len(key) + 1 :])
            # Otherwise a field of that name in the outer object would be taken for it.
            return inner.documents(row | row[key] if inner.finds(row[key]) else row[key])
        name = self._main_field(row)
        value = row[name]
        if value is None:
            raise ValueError(f"{name!r} is null, not text")
        is_ids = isinstance(value, list) and value and isinstance(value[0], int)
        if name == "input_ids" or (self.field and is_ids):
            return [*token_rows.documents(name, row)]
        has_prompt = name not in (*_WHOLE, "prompt") and row.get("prompt") is not None
        if has_prompt or (name == "completion" and not self.field):
            return [self._pair(name, row)]
        if isinstance(value, str) and name not in self._conversation_fields():
            return [Text(value)]
        if name in _WHOLE[1:] or (self.field and isinstance(value, list)):
            return [self._conversation([], name, row)]
        if isinstance(value, dict):
            first = next(iter(value), "text")
            is_column = first.isdecimal()  # as pandas writes JSON by default
            remedy = 'save it with orient="records"' if is_column else f"try --field {name}.{first}"
            raise ValueError(f"{name!r} is an object, not text; {remedy}")
        raise ValueError(f"{name!r} is of type {type(value).__name__}, not text")

    def finds(self, row: Row) -> bool:
        """Whether the row has a field to score."""
        if self.field and (key := _outer_key(row, self.field)):
            return RowReader(self.field[len(key) + 1 :]).finds(row[key])
        return any(name in row for name in ([self.field] if self.field else _MAIN))

    def columns(self, names: list[str]) -> list[str]:
        """Those of a table's columns that are read."""
        main = [name for name in names if self.field and is_within(self.field, name)]
        main = main or self._present(names, "column")
        wanted = (*main, *_BESIDE, _RIVALS.get(self.field or ""))
        return [name for name in names if name in wanted or token_rows.ABOUT_TOKENS.search(name)]

    def _conversation_fields(self) -> tuple[str, ...]:
        """Those whose value is a list of messages even if it is a string of JSON."""
        return _WHOLE[1:]

    def _present(self, names: Collection[str], unit: str) -> list[str]:
        if found := [name for name in ([self.field] if self.field else _MAIN) if name in names]:
            return found
        if not self.field and "instruction" in names:
            raise ValueError(
                "Alpaca's rows do not say how their prompt is worded; convert them to 'messages', "
                "or to 'prompt' and 'completion'"
            )
        wanted = repr(self.field) if self.field else f"of {', '.join(map(repr, _MAIN))}"
        raise ValueError(f"no {unit} {wanted}; give --field, one of {list(names)[:12]}")

    def _main_field(self, row: Row) -> str:
        present = self._present(row, "field")
        if self.field:
            return self.field
        given = [name for name in present if row[name] is not None] or present[:1]
        if "input_ids" not in given:
            if masks := token_rows.masks(row):
                raise ValueError(f"{masks[0]!r} has no 'input_ids' to apply to; see --field")
        elif len(given) > 1 and not token_rows.is_masked_or_packed(row):
            given.remove("input_ids")
        if len(given) > 1:
            raise ValueError(
                f"it has both {given[0]!r} and {given[1]!r}, which count different tokens; "
                "choose one with --field"
            )
        return given[0]

    def _pair(self, name: str, row: Row) -> Content:
        prompt, completion = row.get("prompt"), row[name]
        if isinstance(prompt, str) and isinstance(completion, str):
            return Completion(prompt, completion)
        if isinstance(completion, list) and isinstance(prompt, list):
            return self._conversation(messages.objects(prompt, "'prompt'"), name, row)
        if isinstance(completion, list) and isinstance(prompt, str) and self.field:
            # Preference data often repeats a question as text, beside whole conversations.
            whole = self._conversation([], name, row)
            if any(message["role"] == "user" for message in whole.messages):
                return whole
        raise ValueError(f"'prompt' and {name!r} must both be text, or both lists of messages")

    def _conversation(self, prompt: list[Message], name: str, row: Row) -> Conversation:
        rest = messages.objects(row[name], repr(name))
        if not prompt and isinstance(rival := row.get(_RIVALS.get(name, "")), list):
            # A preference trainer takes what the two conversations share for their prompt.
            pairs = zip(rest[:-1], messages.objects(rival, repr(_RIVALS[name])), strict=False)
            prompt = [ours for ours, _ in takewhile(lambda pair: pair[0] == pair[1], pairs)]
            rest = rest[len(prompt) :]
        given = [messages.with_usual_names(message) for message in prompt + rest]
        for mask in token_rows.masks(row):
            if len(row[mask]) == len(given):
                raise ValueError(f"{mask!r} may say which messages count; give each a 'weight'")
        if given and row.get("system") and given[0].get("role") != "system":
            if name != "conversations" and "from" not in given[0]:  # it is not ShareGPT's form
                raise ValueError(
                    f"only some trainers read 'system' beside {name!r}; "
                    "make it the first message, or remove it"
                )
            system = {"role": "system", "content": row["system"]}
            given, prompt = [system, *given], prompt and [system, *prompt]
        options = messages.parsed(row.get("chat_template_kwargs") or {}, "'chat_template_kwargs'")
        if not isinstance(options, dict):
            raise ValueError("'chat_template_kwargs' is not an object")
        if reserved := _NOT_FOR_TEMPLATES & set(options):
            raise ValueError(f"'chat_template_kwargs' cannot set {min(reserved)!r}")
        return replace(
            _plain_conversation(given, len(prompt), row),
            context_only=[i for i, it in enumerate(given) if messages.is_context_only(it)],
            options={name: options[name] for name in sorted(options) if options[name] is not None},
            has_thinking=any(message.get("thinking") for message in given),
        )


class EarlierRowReader(RowReader):
    """Reads rows by the rules of folder versions 1 and 2, so that their corpus is recognised.

    The first main field won, and only `labels` said which tokens count.
    """

    def documents(self, row: Row) -> list[Content]:
        name = self._main_field(row)
        beside = {"input_ids": "labels", "completion": None if self.field else "prompt"}.get(name)
        return super().documents({key: row[key] for key in row if key in (name, beside, "tools")})

    def _conversation_fields(self) -> tuple[str, ...]:
        return () if self.field else ("messages",)

    def _main_field(self, row: Row) -> str:
        present = sorted(self._present(row, "field"), key="conversations".__eq__)
        return next((name for name in present if row[name] is not None), present[0])

    def _conversation(self, prompt: list[Message], name: str, row: Row) -> Conversation:
        rest = messages.objects(row[name], repr(name))
        return _plain_conversation(prompt + rest, len(prompt), row)


def value_at(row: Row, name: str) -> Any:
    """A field, or with a dotted name a field of a field. None if the row lacks it."""
    key = _outer_key(row, name)
    return value_at(row[key], name[len(key) + 1 :]) if key else row.get(name)


def is_within(name: str, column: str) -> bool:
    return f"{name}.".startswith(f"{column}.")


def _outer_key(row: Row, name: str) -> str | None:
    """For a dotted name, the key of the object to look into. A key may itself hold a dot."""
    if name in row:
        return None
    return next((key for key in row if is_within(name, key) and isinstance(row[key], dict)), None)


def _plain_conversation(given: list[Message], prompt_length: int, row: Row) -> Conversation:
    tools = [messages.tool(tool) for tool in messages.objects(row.get("tools") or [], "'tools'")]
    return Conversation([messages.message(it) for it in given], tools or None, prompt_length)
