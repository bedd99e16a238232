"""A small client for vLLM's OpenAI-compatible server."""

import http.client
import json
import urllib.error
import urllib.request
from collections.abc import Sequence
from typing import Any

from .errors import CannotVerify
from .verdict import Malformed, Position

_TIMEOUT_SECONDS = 900  # a server that skipped warm-up compiles on its first requests


class Server:
    def __init__(self, url: str, model: str | None, key: str | None, key_variable: str) -> None:
        url = url.strip().rstrip("/").removesuffix("/v1")
        self.url = url if "://" in url else f"http://{url}"
        if not self.url.startswith(("http://", "https://")):
            raise CannotVerify(f"{url} is not an http or https URL")
        self._key, self._key_variable = (key or "").strip(), key_variable
        if not (self._key.isascii() and self._key.isprintable()):
            raise CannotVerify(f"{key_variable} holds characters that an API key cannot have")

        cards = {card["id"]: card for card in self._call("/v1/models", "data", timeout=20)}
        self.model: str = model or next(iter(cards), "")
        if self.model not in cards:
            raise CannotVerify(f"{self.url} has no model {self.model!r}; it serves {list(cards)}")
        self.checkpoint: str = cards[self.model].get("root") or self.model
        self.context: int | None = cards[self.model].get("max_model_len")

    def tokenize(self, text: str) -> list[int]:
        return list(self._call("/tokenize", "tokens", {"model": self.model, "prompt": text}))

    def complete(self, prompts: Sequence[Sequence[int]], k: int, echo: bool) -> list[Any]:
        """One request; one choice for each prompt."""
        body = {"model": self.model, "prompt": prompts, "max_tokens": 1, "temperature": 0}
        if echo:
            body |= {"echo": True, "logprobs": k, "return_tokens_as_token_ids": True}
        else:
            body |= {"prompt_logprobs": k}
        choices = self._call("/v1/completions", "choices", body)
        return sorted(choices, key=lambda choice: choice["index"])

    def _call(
        self, path: str, field: str, body: Any = None, timeout: int = _TIMEOUT_SECONDS
    ) -> Any:
        try:
            data = None if body is None else json.dumps(body).encode()
            request = urllib.request.Request(self.url + path, data)
            request.add_header("Content-Type", "application/json")
            if self._key:
                request.add_unredirected_header("Authorization", f"Bearer {self._key}")
            with urllib.request.urlopen(request, timeout=timeout) as response:
                answer = response.read()
        except urllib.error.HTTPError as error:
            raise CannotVerify(self._explain(path, error)) from error
        except (OSError, ValueError, http.client.HTTPException) as error:
            state = (
                "cannot be reached" if body is None else "stopped answering; its engine may be dead"
            )
            raise CannotVerify(f"{self.url} {state} ({getattr(error, 'reason', error)})") from error
        try:
            return json.loads(answer)[field]
        except (ValueError, LookupError, TypeError) as error:
            raise CannotVerify(f"{self.url}{path} does not answer as vLLM does") from error

    def _explain(self, path: str, error: urllib.error.HTTPError) -> str:
        if error.code in (401, 403):
            return f"{self.url} refused the API key (HTTP {error.code}); set {self._key_variable}"
        if error.code >= 500 and not self._is_healthy():
            return f"the engine at {self.url} is dead (HTTP {error.code}); see the server's log"
        try:
            message = json.load(error)["error"]["message"]
        except (OSError, ValueError, LookupError, TypeError):
            message = error.reason
        advice = "; see the server's log" if error.code >= 500 else ""
        return f"{self.url}{path} answered HTTP {error.code}: {message}{advice}"

    def _is_healthy(self) -> bool:
        try:
            urllib.request.urlopen(self.url + "/health", timeout=20).close()
        except urllib.error.HTTPError as error:
            return error.code < 500
        except (OSError, http.client.HTTPException):
            return False
        return True


def positions(choice: Any, prompt: Sequence[int], k: int, echo: bool) -> list[Position]:
    """Reads the prompt's scores out of a choice."""
    try:
        entries = _echoed(choice["logprobs"], prompt) if echo else choice["prompt_logprobs"]
        if len(entries) != len(prompt) or entries[0] is not None:
            raise Malformed(f"{len(entries)} entries for {len(prompt)} tokens, or the first is set")
        return [_position(entries[i], i, str(prompt[i]), k) for i in range(1, len(prompt))]
    except (AttributeError, LookupError, TypeError, ValueError) as error:
        raise Malformed(f"the answer has no readable prompt logprobs ({error!r})") from error


def _echoed(logprobs: Any, prompt: Sequence[int]) -> list[Any]:
    """In the form of `prompt_logprobs`, less the sampled token at the end."""
    if logprobs["tokens"][:-1] != [f"token_id:{token}" for token in prompt]:
        raise Malformed("the echoed tokens are not the prompt")
    entries: list[Any] = [logprobs["top_logprobs"][0]]
    for index in range(1, len(prompt)):
        top = logprobs["top_logprobs"][index]
        if top[logprobs["tokens"][index]] != logprobs["token_logprobs"][index]:
            raise Malformed(f"token {index} has two different logprobs")
        entries.append({name.removeprefix("token_id:"): {"logprob": top[name]} for name in top})
    return entries


def _position(entries: Any, index: int, token: str, k: int) -> Position:
    if token not in entries:
        raise Malformed(f"entry {index} lacks the prompt's token")
    # The target is listed once: among the top k if it is one of them, else beside them.
    top = [
        (int(name), entry) for name, entry in entries.items() if name != token or len(entries) == k
    ]
    top.sort(key=lambda pair: pair[1].get("rank", -pair[1]["logprob"]))
    if any(entry.get("rank", place) != place for place, (_, entry) in enumerate(top, 1)):
        raise Malformed(f"the top ranks of entry {index} are not 1 to {k}")
    pairs = [(token_id, float(entry["logprob"])) for token_id, entry in top]
    return Position(float(entries[token]["logprob"]), entries[token].get("rank"), pairs)
