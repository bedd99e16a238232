"""Puts messages and tools into the form in which a vLLM server hands them to a chat template.

A local run then renders the same tokens as a server. A bad value raises ValueError.
"""

import json
import re
import unicodedata
from typing import Any

Message = dict[str, Any]

REASONING = ("reasoning", "reasoning_content")  # a message has its reasoning under both
_LABELS = ("name", "tool_call_id")
_ROLES = {"system": "system", "user": "user", "human": "user", "tool": "tool"}
_ROLES |= {"observation": "tool"}
_ROLES |= dict.fromkeys(("assistant", "gpt", "chatgpt", "model", "bot", "ai"), "assistant")
_ROLES |= dict.fromkeys(("chatbot", "bing", "bard"), "assistant")
# Other trainers read these fields, so a figure that ignored them would not be the trainer's.
_LIKE_WEIGHT = re.compile(r"(^|_)(train|loss)|mask|weight")
_LIKE_CALLS = ("function_call", "function_calls", "tool_responses")


def objects(value: Any, name: str) -> list[dict[str, Any]]:
    """A list of objects. Arrow has no column for objects of mixed shapes, so they may be JSON."""
    items = parsed(value, name)
    if isinstance(items, list):
        items = [parsed(item, name) for item in items]
        if all(isinstance(item, dict) for item in items):
            return items
    raise ValueError(f"{name} is not a list of objects")


def with_usual_names(given: Message) -> Message:
    """Translates ShareGPT's fields, the synonyms of a role, and gpt-oss's `thinking`."""
    found = {name: value for name, value in given.items() if value is not None}
    for usual, other in (("role", "from"), ("content", "value"), ("reasoning", "thinking")):
        if other in found and not found.get(usual):
            found[usual] = found[other]
    if isinstance(role := found.get("role"), str):
        plain = "".join(filter(str.isalnum, unicodedata.normalize("NFKC", role))).lower()
        found["role"] = _ROLES.get(plain, role)
        if plain not in _ROLES and _ROLES.get(plain.strip("0123456789")) == "assistant":
            raise ValueError(f"a message has the role {role!r}; rename it to 'assistant'")
    fields = [name for name in found if name != "weight"]
    for part in found["content"] if isinstance(found.get("content"), list) else ():
        fields += (
            [name for name in part if part[name] is not None] if isinstance(part, dict) else []
        )
    if field := next(filter(_LIKE_WEIGHT.search, fields), None):
        raise ValueError(
            f"a message has {field!r}; say whether the whole message counts by its 'weight', 0 or 1"
        )
    for name in found:
        if (name in _LIKE_CALLS and found[name]) or role in _LIKE_CALLS:
            raise ValueError(
                f"a message has {role if role in _LIKE_CALLS else name!r}; give calls as the "
                "assistant's 'tool_calls', and results as messages of the role 'tool'"
            )
    return found


def is_context_only(given: Message) -> bool:
    weight = given.get("weight")
    if weight not in (None, 0, 1) or (weight and given["role"] != "assistant"):
        raise ValueError(
            f"a message of the role {given['role']!r} has the 'weight' {weight!r}; "
            "it can be 0, or 1 for the assistant"
        )
    return bool(weight == 0)


def message(given: Message) -> Message:
    if not isinstance(role := given.get("role"), str):
        raise ValueError(f"a message needs 'role' and 'content', but one has {list(given)[:12]}")
    reasoning = next(filter(None, map(given.get, REASONING)), None)
    if given.get("content") is None and not (given.get("tool_calls") or reasoning):
        raise ValueError(f"a message of the role {role!r} has no 'content'")
    found: Message = {"role": role, "content": _text(given.get("content"))}
    if role == "assistant" and given.get("tool_calls"):
        found["tool_calls"] = [_call(call) for call in objects(given["tool_calls"], "'tool_calls'")]
    if role == "assistant" and reasoning:
        found |= dict.fromkeys(REASONING, _text(reasoning))
    return found | {name: str(given[name]) for name in _LABELS if given.get(name) is not None}


def tool(given: dict[str, Any]) -> dict[str, Any]:
    # Templates print a tool as JSON, so the order of its keys matters.
    function = {"name": None, "description": None, "parameters": None} | _function(given, "a tool")
    return {"type": "function", "function": function}


def _call(given: dict[str, Any]) -> dict[str, Any]:
    function = _function(given, "a tool call")
    arguments = parsed(function.get("arguments") or {}, "a tool call's 'arguments'")
    if not isinstance(arguments, dict):
        raise ValueError("a tool call's 'arguments' is not an object")
    called = {"arguments": arguments, "name": function["name"]}
    return {"id": str(given.get("id") or ""), "function": called, "type": "function"}


def _function(given: dict[str, Any], name: str) -> dict[str, Any]:
    function = given.get("function", given)
    if not (isinstance(function, dict) and isinstance(function.get("name"), str)):
        raise ValueError(f"{name} has no function with a 'name'")
    return function


def _text(content: Any) -> str:
    if content is None or isinstance(content, str):
        return content or ""
    if isinstance(content, list):
        texts = [part.get("text") if isinstance(part, dict) else part for part in content]
        if all(isinstance(text, str) for text in texts):
            return "\n".join(map(str, texts))
    raise ValueError("a message's content is not text; images and sound cannot be scored")


def parsed(value: Any, name: str) -> Any:
    try:
        return json.loads(value) if isinstance(value, str) else value
    except json.JSONDecodeError:
        raise ValueError(f"{name} holds text where an object or its JSON belongs") from None
