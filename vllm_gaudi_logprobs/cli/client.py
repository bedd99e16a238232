"""What the commands ask of a vLLM server."""

import json
from collections.abc import Sequence
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass
from typing import Any

from ..client.arrays import ARRAY_ROUTE, Client
from ..client.connection import Connection
from ..client.errors import HttpFailure
from .errors import CannotRun, note
from .metrics import Sample, samples

COMPLETIONS = "/v1/completions"
TOKEN_ROUTE = "/inference/v1/generate"


@dataclass(frozen=True)
class Plugin:
    active: bool
    scorer: str | None
    rows_reused: int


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
        # vLLM's Rust front end takes a list of ids, but no list of such lists.
        if self.is_rust and len(prompts) > 1:
            with ThreadPoolExecutor(len(prompts)) as pool:
                asked = [pool.submit(self.complete, [p], k, echo, **fields) for p in prompts]
            return [choice for future in asked for choice in future.result()]
        fields["prompt"] = prompts[0] if len(prompts) == 1 else prompts
        fields |= {"max_tokens": 1, "temperature": 0}
        fields |= {"echo": True, "logprobs": k} if echo else {"prompt_logprobs": k}
        if echo or self.is_rust:  # these name a token by its text otherwise
            fields["return_tokens_as_token_ids"] = True
        choices = self._post(COMPLETIONS, "choices", **fields)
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

    def arrays(self, prompt: Sequence[int], k: int, **fields: Any) -> Any:
        return self._post(ARRAY_ROUTE, None, prompt=prompt, prompt_logprobs=k, **fields)

    def has_array_route(self) -> bool:
        try:
            self._post(ARRAY_ROUTE, None, prompt=[1, 1], prompt_logprobs=0)
        except HttpFailure as error:
            if is_known_fault(error):  # the route itself refused, and perhaps only this length
                return True
            if error.status not in (400, 401, 403, 404, 405, 501):
                raise
            if error.status not in (404, 405):  # a gateway's answer; /v1/models took the key
                note(f"{self.url}{ARRAY_ROUTE} gave HTTP {error.status}, so it is taken to be off")
            return False
        return True

    def plugin(self) -> Plugin | None:
        """What /metrics says of the plugin; None if it is unreadable or cannot tell."""
        if self.is_rust:
            return None
        page = self._metrics()
        active = [sample for sample in _named(page, "active") if sample.value]
        if not active and not any(sample.name.startswith("vllm:") for sample in page):
            return None
        scorers = {sample.labels.get("scorer", "") for sample in active}  # engines may differ
        reused = sum(sample.value for sample in _named(page, "rows_reused_total"))
        return Plugin(bool(active), ",".join(sorted(scorers)) or None, int(reused))

    def known_faults(self) -> list[dict[str, str]]:
        """Each fault once, however many engines announce it. Empty if /metrics is unreadable."""
        raised = [sample for sample in _named(self._metrics(), "known_fault") if sample.value]
        effects = {it.labels.get("fault", ""): it.labels.get("effect", "") for it in raised}
        return [{"fault": fault, "effect": effect} for fault, effect in sorted(effects.items())]

    def reuse(self) -> dict[str, Any] | None:
        """Whether every engine reuses scores, and if not, why; None if /metrics does not say."""
        if not (engines := _named(self._metrics(), "reuse_enabled")):
            return None
        lowest = min(engines, key=lambda sample: sample.value)
        return {"enabled": bool(lowest.value), "reason": lowest.labels.get("reason", "")}

    def _metrics(self) -> list[Sample]:
        try:
            return samples(self._connection.read("/metrics").decode(errors="replace"))
        except CannotRun:
            return []

    def _post(self, path: str, field: str | None, **body: Any) -> Any:
        return self._connection.call(path, field, {"model": self.model, **body})


def is_known_fault(error: Exception) -> bool:
    """Whether the server refused a request because its model would score it wrongly."""
    return isinstance(error, HttpFailure) and error.status == 400 and "known_fault" in str(error)


def _named(page: list[Sample], name: str) -> list[Sample]:
    return [sample for sample in page if sample.name == f"gaudi_logprobs_{name}"]


def _for_the_api(message: Any) -> Any:
    """A template takes a tool call's arguments as an object, but the API takes them as JSON."""
    calls = [
        call | {"function": {**function, "arguments": json.dumps(function["arguments"])}}
        for call in message.get("tool_calls", ())
        for function in [call["function"]]
    ]
    return message | {"tool_calls": calls} if calls else message
