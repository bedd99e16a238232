"""`Client`: the scores of `POST /v1/prompt_logprobs` as numpy arrays."""

import io
import threading
from collections.abc import Iterable, Mapping
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass
from typing import Any

import numpy as np
import pybase64  # several times as fast as base64
from numpy.lib.format import read_array
from numpy.typing import NDArray

from ..errors import ScoringError
from .connection import Connection
from .errors import CannotRun, HttpFailure, Malformed, Unscorable

ARRAY_ROUTE = "/v1/prompt_logprobs"
_HOW_TO_TURN_IT_ON = (
    "The array route is off. On the server, export the VLLM_PLUGINS that "
    "`vllm-gaudi-logprobs doctor` prints, and start vLLM (0.26 or later) again"
)


@dataclass(frozen=True, eq=False)
class PromptScores:
    """N tokens have R = N - 1 - s rows, where s is `prompt_logprob_start`."""

    prompt_token_ids: NDArray[np.int32]  # [N]
    usage: dict[str, Any]
    logprobs: NDArray[np.float32]  # [R]; row i scores token s + i + 1
    ranks: NDArray[np.int32]  # [R]
    top_token_ids: NDArray[np.int32]  # [R, k]
    top_logprobs: NDArray[np.float32]  # [R, k]
    prompt_token_id_logprobs: NDArray[np.float32] | None  # [R, m]
    entropy: NDArray[np.float32] | None  # [R]


class Client:
    """Scores prompts on a running server. Threads may share it. A failure raises `ScoringError`.

    `model` is a served name or a LoRA adapter. `api_key` defaults to VLLM_API_KEY.
    """

    def __init__(
        self, url: str | Connection, model: str | None = None, api_key: str | None = None
    ) -> None:
        if isinstance(url, str):  # the commands pass the connection that they already have
            url = Connection(url, "VLLM_API_KEY", retry=True, key=api_key)
        self._connection, self._model = url, model

    def score(
        self,
        prompt: Any,
        *,
        prompt_logprobs: int = 0,
        prompt_logprob_start: int = 0,
        prompt_logprob_token_ids: Any = None,
        entropy: bool = False,
        temperature: float = 1.0,
        cache_salt: str | None = None,
        priority: int = 0,
        add_special_tokens: bool = True,
    ) -> PromptScores:
        """`prompt` is text or ids. Ids may be lists, numpy arrays or tensors on any device."""
        prompt = _plain(prompt)
        chosen = None if prompt_logprob_token_ids is None else _table(prompt_logprob_token_ids)
        answer = self._post(
            prompt=prompt,
            prompt_logprobs=prompt_logprobs,
            prompt_logprob_start=prompt_logprob_start,
            prompt_logprob_token_ids=None if chosen is None else _to_npy(chosen),
            entropy=entropy,
            temperature=temperature,
            cache_salt=cache_salt,
            priority=priority,
            add_special_tokens=add_special_tokens,
        )
        ids = _prompt_ids(answer, prompt)
        rows = len(ids) - 1 - int(prompt_logprob_start)
        k = None if prompt_logprobs == -1 else int(prompt_logprobs)  # -1 is the whole vocabulary
        top_ids = _from_npy(answer, "top_token_ids", "<i4", rows, k)
        of_chosen = "prompt_token_id_logprobs"
        return PromptScores(
            ids,
            answer["usage"],
            _from_npy(answer, "logprobs", "<f4", rows),
            _from_npy(answer, "ranks", "<i4", rows),
            top_ids,
            _from_npy(answer, "top_logprobs", "<f4", *top_ids.shape),
            None if chosen is None else _from_npy(answer, of_chosen, "<f4", *chosen.shape),
            _from_npy(answer, "entropy", "<f4", rows) if entropy else None,
        )

    def score_many(
        self, requests: Iterable[Mapping[str, Any]], *, concurrency: int = 32
    ) -> list[PromptScores]:
        """Each request has the arguments of `score`. The results are in the requests' order.

        If some fail, the error's `outputs` is that list, with None for each that has no scores.
        """
        failures: dict[int, CannotRun] = {}
        is_hopeless = threading.Event()  # so a dead server's retries are not waited for each time

        def attempt(index: int, request: Mapping[str, Any]) -> PromptScores | None:
            try:
                return None if is_hopeless.is_set() else self.score(**request)
            except CannotRun as error:
                failures[index] = error
                if not isinstance(error, Unscorable):
                    is_hopeless.set()
                return None

        with ThreadPoolExecutor(concurrency) as pool:
            outputs = list(pool.map(lambda pair: attempt(*pair), enumerate(requests)))
        if not failures:
            return [output for output in outputs if output]
        # A failure of the server itself explains most, so it comes first.
        shown = sorted(failures, key=lambda i: (isinstance(failures[i], Unscorable), i))[:3]
        causes = " ".join(f"Prompt {index}: {failures[index]}" for index in shown)
        message = f"{outputs.count(None)} of {len(outputs)} prompts got no scores. {causes}"
        raise ScoringError(message, outputs) from failures[shown[0]]

    def _post(self, **fields: Any) -> Any:
        body = {"model": self._model, **fields}
        try:
            return self._connection.call(
                ARRAY_ROUTE, None, {name: it for name, it in body.items() if it is not None}
            )
        except HttpFailure as error:
            # vLLM also answers 404 for a model that it does not serve.
            if error.status not in (404, 405) or "does not exist" in str(error):
                raise
            raise HttpFailure(f"{error}. {_HOW_TO_TURN_IT_ON}", error.status) from None


def _plain(value: Any) -> Any:
    return value.tolist() if hasattr(value, "tolist") else value


def _table(ids: Any) -> NDArray[np.int32]:
    if hasattr(ids, "cpu"):  # a tensor
        ids = ids.cpu()
    elif isinstance(ids, list | tuple):
        ids = [_plain(row) for row in ids]
    try:
        table = np.asarray(ids)
        if table.size and table.dtype.kind not in "iu":
            raise TypeError(f"they are {table.dtype}")
    except (RuntimeError, TypeError, ValueError) as error:
        problem = "give integers, in rows of one length; -1 pads"
        raise Unscorable(f"prompt_logprob_token_ids: {problem} ({error})") from error
    if not np.array_equal(narrow := table.astype(np.int32), table):
        raise Unscorable("prompt_logprob_token_ids: an id is beyond any vocabulary")
    return narrow


def _to_npy(array: NDArray[Any]) -> str:
    np.save(file := io.BytesIO(), array)
    return pybase64.b64encode(file.getvalue()).decode()


def _from_npy(answer: Any, field: str, dtype: str, *shape: int | None) -> NDArray[Any]:
    """A length of None in `shape` stands for any."""
    try:
        values: NDArray[Any] = read_array(io.BytesIO(pybase64.b64decode(answer[field])))
    except Exception as error:  # numpy's parser of headers lets several kinds through
        raise Malformed(f"the answer has no readable {field} ({error!r})") from error
    lengths = tuple(values.shape[-1] if it is None and values.ndim else it for it in shape)
    found, wanted = (values.dtype.str, values.shape), (dtype, lengths)
    if found != wanted:
        raise Malformed(f"{field} has {values.size} values as {found}, not as {wanted}")
    return values


def _prompt_ids(answer: Any, prompt: Any) -> NDArray[np.int32]:
    ids = answer.get("prompt_token_ids") if isinstance(answer, dict) else None
    if not (isinstance(ids, list) and (isinstance(prompt, str) or ids == list(prompt))):
        raise Malformed("prompt_token_ids is not the prompt")
    if (answer.get("usage") or {}).get("prompt_tokens") != len(ids):
        raise Malformed(f"usage does not count {len(ids)} prompt tokens")
    return np.array(ids, np.int32)
