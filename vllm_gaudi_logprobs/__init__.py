"""Correct prompt logprobs in bounded memory for vLLM on Intel Gaudi."""

from typing import TYPE_CHECKING

from .errors import ScoringError
from .version import __version__ as __version__

if TYPE_CHECKING:
    from .client.arrays import Client

__all__ = ["Client", "ScoringError", "register"]


def register() -> None:
    """vLLM's entry point. It runs in every vLLM process, and may run more than once."""
    from .plugin.install import install

    install()


def __getattr__(name: str) -> "type[Client]":
    """`Client` is imported late, since every vLLM process and `doctor` import this package."""
    if name != "Client":
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
    from .client.arrays import Client

    return Client
