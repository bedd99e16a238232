"""Correct prompt logprobs in bounded memory for vLLM on Intel Gaudi."""

from collections.abc import Iterable
from typing import Any

__version__ = "0.2.0"
__all__ = ["ScoringError", "register"]


class ScoringError(RuntimeError):
    """Some prompts got no scores. `outputs` has vLLM's `RequestOutput` for every prompt.

    A failed prompt's finish reason is "error", and its stop reason is the cause.
    """

    def __init__(self, message: str, outputs: Iterable[Any] = ()) -> None:
        super().__init__(message)
        self.outputs = list(outputs)  # pickle restores it along with the other attributes


def register() -> None:
    """vLLM's entry point. It runs in every vLLM process, and may run more than once."""
    from .plugin.install import install

    install()
