"""What the commands ask of a vLLM server."""

import json
from collections.abc import Sequence
from concurrent.futures import ThreadPoolExecutor
from typing import Any

from ..client.arrays import ARRAY_ROUTE, Client
from ..client.connection import Connection
from ..client.errors import HttpFailure
from .errors import CannotRun, note
from .metrics import Sample, samples
from .status import Status

COMPLETIONS = "/v1/completions"
TOKEN_ROUTE = "/inference/v1/generate"
KNOWN_FAULT, _DRIFT = "known_fault", "refused (drift)"  # in a refusal's message


class Server:
    def __init__(self, connection: Connection, model: str | None) -> None:
        self._connection, self.url = connection, connection.url
        cards = {card["id"]: card for card in connection.call("/v1/models", "data")}
        self.model: str = model or next(iter(cards), "")
        if self.model not in cards:
            raise CannotRun(f"{self.url} has no model {self.model!r}; it serves {list(cards)}")
        self.client = Client(connection, self.model)  # for the array route
        card = cards[self.model]
        self.checkpoint: str = card.get("root") or self.model
        # An adapter has its base model's context. Each request also samples one token.
        context = cards.get(card.get("parent"), card).get("max_model_len")
        self.longest_prompt: int | None = context - 1 if context else None
        self.is_rust = card.get("owned_by") == "vllm-frontend-rs"
        if self.is_rust:
            note(
                f"{self.url} is vLLM's Rust front end, which has no array route and none of the "
                "plugin's metrics. Only its log shows whether the plugin is active, or a fault "
                "is known."
            )

    def tokenize(self, text: str, add_special_tokens: bool = True) -> list[int]:
        fields = {"prompt": text, "add_special_tokens": add_special_tokens}
        return list(self._post("/tokenize", "tokens", **fields))

    def detokenize(self, tokens: Sequence[int]) -> str:
        return str(self._post("/detokenize", "prompt", tokens=tokens))

    def render(
        self, messages: Sequence[Any], tools: Sequence[Any] | None, **fields: Any
    ) -> list[int]:
        """A conversation's tokens, from the server's chat template."""
        fields |= {"messages": [_for_the_api(message) for message in messages], "tools": tools}
        return list(self._post("/tokenize", "tokens", add_special_tokens=False, **fields))

    def complete(
        self, prompts: Sequence[Sequence[int]], k: int, echo: bool, **fields: Any
    ) -> list[Any]:
        """One choice for each prompt, from one request if the server takes that."""
        fields |= {"echo": True, "logprobs": k} if echo else {"prompt_logprobs": k}
        if echo or self.is_rust:  # these name a token by its text otherwise
            fields["return_tokens_as_token_ids"] = True
        return self._choices(prompts, fields | {"max_tokens": 1})

    def continue_greedily(
        self, prompts: Sequence[Sequence[int]], steps: int, k: int, **fields: Any
    ) -> list[Any]:
        """Like `complete`, with the top k logprobs of each generated token."""
        fields |= {"max_tokens": steps, "logprobs": k, "return_tokens_as_token_ids": True}
        # A checkpoint's generation config may set a penalty, which prompt scores do not have.
        return self._choices(prompts, fields | {"ignore_eos": True, "repetition_penalty": 1.0})

    def _choices(self, prompts: Sequence[Sequence[int]], fields: dict[str, Any]) -> list[Any]:
        # vLLM's Rust front end takes a list of ids, but no list of such lists.
        if self.is_rust and len(prompts) > 1:
            with ThreadPoolExecutor(len(prompts)) as pool:
                sent = [pool.submit(self._choices, [prompt], fields) for prompt in prompts]
            return [choice for future in sent for choice in future.result()]
        prompt = prompts[0] if len(prompts) == 1 else prompts
        choices = self._post(COMPLETIONS, "choices", prompt=prompt, temperature=0, **fields)
        if len(choices) != len(prompts):
            raise CannotRun(f"{self.url} gave {len(choices)} choices for {len(prompts)} prompts")
        return sorted(choices, key=lambda choice: choice["index"])

    def generate(self, prompt: Sequence[int], k: int) -> Any:
        """Like a choice of `complete`. On the Rust front end, only this route gives ranks."""
        params = {"max_tokens": 1, "temperature": 0, "prompt_logprobs": k}
        try:
            return self._post(TOKEN_ROUTE, None, token_ids=prompt, sampling_params=params)
        except HttpFailure as error:
            if error.status != 404:
                raise
            raise CannotRun(
                f"{self.url} has no {TOKEN_ROUTE}, where the Rust front end gives ranks. Start it "
                "with --enable-scale-out, or without VLLM_USE_RUST_FRONTEND"
            ) from error

    def has_array_route(self) -> bool:
        try:
            self._post(ARRAY_ROUTE, None, prompt=[1, 1], prompt_logprobs=0)
        except HttpFailure as error:
            if is_refused_as_wrong(error):  # by the route itself, and perhaps at this length only
                return True
            if error.status not in (400, 401, 403, 404, 405, 501):
                raise
            if error.status not in (404, 405):  # a gateway's answer; /v1/models took the key
                note(f"{self.url}{ARRAY_ROUTE} gave HTTP {error.status}, so it is taken to be off")
            return False
        return True

    def status(self) -> Status:
        return Status() if self.is_rust else Status.of(self.metrics())

    def vllm_version(self) -> str | None:
        try:
            return str(self._connection.call("/version", "version"))
        except CannotRun:
            return None

    def metrics(self) -> list[Sample]:
        """Empty if /metrics is unreadable."""
        try:
            return samples(self._connection.read("/metrics").decode(errors="replace"))
        except CannotRun:
            return []

    def _post(self, path: str, field: str | None, **body: Any) -> Any:
        return self._connection.call(path, field, {"model": self.model, **body})


def is_refused_as_wrong(error: Exception, causes: Sequence[str] = (KNOWN_FAULT, _DRIFT)) -> bool:
    """Whether the plugin refused a request because its scores would be wrong, or might be."""
    is_refusal = isinstance(error, HttpFailure) and error.status == 400
    return is_refusal and any(cause in str(error) for cause in causes)


def _for_the_api(message: Any) -> Any:
    """A template takes a tool call's arguments as an object, but the API takes them as JSON."""
    calls = [
        call | {"function": {**function, "arguments": json.dumps(function["arguments"])}}
        for call in message.get("tool_calls", ())
        for function in [call["function"]]
    ]
    return message | {"tool_calls": calls} if calls else message
