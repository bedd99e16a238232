"""The array route's request, and the checks that turn it into `ScoringParams`.

An id takes 2 bytes in JSON and up to 40 as a Python object. So the two fields that can be long stay
JSON text until their size has been checked, and a bad body costs a few times its own size at most.
"""

import re
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from types import GenericAlias
from typing import Annotated, Any

import msgspec
import numpy as np
from msgspec import Meta, Raw
from numpy.typing import NDArray

from ...scoring.params import ScoringParams
from ...scoring.shapes import real_k
from ..core.refusal import Refusal
from . import npy

_IDS = {"type": "array", "items": {"type": "integer"}}
_AS_USUAL = "as in /v1/completions"


def _text_or(array: dict[str, Any], description: str) -> Meta:
    return Meta(description=description, extra_json_schema={"anyOf": [{"type": "string"}, array]})


class PromptLogprobsRequest(msgspec.Struct, forbid_unknown_fields=True):
    prompt: Annotated[Raw, _text_or(_IDS, "text or a list of N token ids")]
    model: Annotated[
        Annotated[str, Meta(max_length=4096)] | None,
        Meta(description="the served model or a LoRA adapter"),
    ] = None
    prompt_logprobs: Annotated[
        int, Meta(ge=-1, description="k, or -1 for the whole vocabulary")
    ] = 0
    prompt_logprob_start: Annotated[
        int, Meta(ge=0, description="s: row i scores token s + i + 1")
    ] = 0
    prompt_logprob_token_ids: Annotated[
        Raw,
        _text_or(
            {"type": "array", "items": _IDS},
            "[N - 1 - s, m] integer ids, as nested lists or base64 .npy; -1 pads",
        ),
    ] = msgspec.field(default_factory=lambda: Raw(b"null"))
    entropy: Annotated[bool, Meta(description="whether to return each row's entropy")] = False
    temperature: Annotated[float, Meta(gt=0, description="what the logits are divided by")] = 1.0
    cache_salt: Annotated[
        Annotated[str, Meta(min_length=1, max_length=1024)] | None, Meta(description=_AS_USUAL)
    ] = None
    priority: Annotated[int, Meta(ge=-(2**63), le=2**63 - 1, description=_AS_USUAL)] = 0
    add_special_tokens: Annotated[bool, Meta(description=_AS_USUAL)] = True


JSON_SCHEMA = msgspec.json.schema(PromptLogprobsRequest)["$defs"]["PromptLogprobsRequest"]


@dataclass(frozen=True)
class Limits:
    """What the served model allows."""

    vocab_size: int
    max_model_len: int
    max_logprobs: int  # -1 is the whole vocabulary
    longest_token: int  # in characters

    @property
    def max_k(self) -> int:
        return real_k(self.max_logprobs, self.vocab_size)

    @property
    def body_bytes(self) -> int:
        """More than any valid request needs.

        An id may have an indented line of its own, and a character may be a pair of escapes.
        """
        id_bytes, character_bytes = 24, 12
        row_bytes = id_bytes * (self.max_k + 2) + character_bytes * self.longest_token
        return self.max_model_len * row_bytes + 2**20  # and the short fields


def parse(body: bytes | bytearray) -> PromptLogprobsRequest:
    try:
        return msgspec.json.decode(body, type=PromptLogprobsRequest)
    except msgspec.ValidationError as error:
        raise Refusal(_name_the_field(str(error)[:200])) from None
    except (msgspec.DecodeError, RecursionError, UnicodeError) as error:
        message = f"the body: {error}"
        # Quote the place, which is often a NaN or Infinity that JSON does not have.
        if place := re.search(r"\(byte (\d+)\)", message):
            near = body[max(0, int(place[1]) - 24) : int(place[1]) + 8]
            message += f", near {near.decode(errors='replace')!r}"
        raise Refusal(f"{message}.") from None


def prompt_of(request: PromptLogprobsRequest, limits: Limits) -> str | list[int]:
    with _refusing("prompt"):
        if re.match(rb'\[\s*["\[]', request.prompt):
            raise ValueError("a request has one prompt. To score several, send them concurrently")
        most = limits.max_model_len
        if re.match(rb"\[", request.prompt) and (length := _length(request.prompt)) > most:
            raise ValueError(f"it has {length} ids, but the maximum context length is {most}")
        prompt: str | list[int] = msgspec.json.decode(request.prompt, type=str | list[int])
        if not prompt:
            raise ValueError("it is empty")
        if isinstance(prompt, list) and not 0 <= min(prompt) <= max(prompt) < limits.vocab_size:
            raise ValueError(f"its token ids must be from 0 to {limits.vocab_size - 1}")
        return prompt


def to_scoring_params(request: PromptLogprobsRequest, length: int, limits: Limits) -> ScoringParams:
    """`length` is the prompt's, in tokens."""
    if length >= limits.max_model_len:  # the engine samples one token after it
        raise Refusal(
            f"prompt: it has {length} tokens, but at most {limits.max_model_len - 1} fit."
        )
    k, most = real_k(request.prompt_logprobs, limits.vocab_size), limits.max_k
    if max(k, request.prompt_logprobs) > most:
        raise Refusal(f"prompt_logprobs: --max-logprobs and the vocabulary allow at most {most}.")
    start = request.prompt_logprob_start
    if start and start >= length - 1:
        raise Refusal(f"prompt_logprob_start: it must be less than {length - 1} for this prompt.")
    with _refusing("prompt_logprob_token_ids"):
        chosen = _chosen(request.prompt_logprob_token_ids, length - 1 - start, limits)
    return ScoringParams(k, start, chosen, request.entropy, request.temperature)


def _chosen(given: Raw, rows: int, limits: Limits) -> NDArray[np.int32] | None:
    if re.match(rb"\[", given):
        return _chosen_from_lists(given, rows, limits)
    if (text := msgspec.json.decode(given, type=str | None)) is None:
        return None
    ids = npy.parse_integers(text)
    _check_shape(list(ids.shape), rows, limits)
    if ids.size:
        _check_range(int(ids.min()), int(ids.max()), limits)
    return ids.astype(np.int32)


def _chosen_from_lists(given: Raw, rows: int, limits: Limits) -> NDArray[np.int32]:
    """Only one row at a time becomes Python objects."""
    try:  # unlike a list, a tuple of a fixed length stops the decoder at the first item too many
        lines = msgspec.json.decode(given, type=GenericAlias(tuple, (Raw,) * rows))
    except msgspec.ValidationError:
        raise ValueError(f"its shape must be [{rows}, m], but it has more or fewer rows") from None
    widths = set(map(_length, lines))
    if len(widths) > 1:
        raise ValueError("its rows differ in length; pad them with -1")
    _check_shape(shape := [rows, max(widths, default=0)], rows, limits)
    chosen = np.empty(shape, np.int32)
    for number, line in enumerate(lines):
        if ids := msgspec.json.decode(line, type=list[int]):
            _check_range(min(ids), max(ids), limits)
            chosen[number] = ids
    return chosen


def _check_shape(shape: list[int], rows: int, limits: Limits) -> None:
    if len(shape) != 2 or shape[0] != rows:
        raise ValueError(f"its shape must be [{rows}, m], not {shape}")
    if shape[1] > limits.max_k:
        raise ValueError(f"it has {shape[1]} ids a row, but --max-logprobs allows {limits.max_k}")


def _check_range(lowest: int, highest: int, limits: Limits) -> None:
    if lowest < -1 or highest >= limits.vocab_size:
        raise ValueError(f"its ids must be from 0 to {limits.vocab_size - 1}, or -1 to pad")


def _length(array: Raw) -> int:
    """Of an array of numbers, without decoding it."""
    return 0 if re.match(rb"\[\s*\]", array) else bytes(array).count(b",") + 1


@contextmanager
def _refusing(field: str) -> Iterator[None]:
    try:
        yield
    except (ValueError, msgspec.DecodeError, RecursionError) as error:
        raise Refusal(f"{field}: {error}.") from None


def _name_the_field(message: str) -> str:
    """Rewrites msgspec's message so that, like every other refusal, it starts with the field."""
    if unknown := re.match(r"Object contains unknown field `([^`]{0,80})", message):
        return f"{unknown[1]}: there is no such field."
    if missing := re.match(r"Object missing required field `(\w+)", message):
        return f"{missing[1]}: it is required."
    problem, _, name = message.removesuffix("`").partition(" - at `$.")
    if field := JSON_SCHEMA["properties"].get(name):
        return f"{name}: {problem} (it is {field['description']})."
    return f"the body: {message}."
