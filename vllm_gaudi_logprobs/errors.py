"""The one public error."""

from collections.abc import Iterable
from typing import Any


class ScoringError(RuntimeError):
    """Some prompts got no scores. `outputs` has an entry for every prompt of the batch.

    From vLLM, each is a `RequestOutput`. A failed prompt's finish reason is "abort", or "error"
    with the cause as its stop reason. From `Client.score_many`, each is the scores, or None.
    """

    __module__ = "vllm_gaudi_logprobs"  # a traceback shows the name that users import

    def __init__(self, message: str, outputs: Iterable[Any] = ()) -> None:
        super().__init__(message)
        self.outputs = list(outputs)  # pickle restores it along with the other attributes
