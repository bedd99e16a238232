"""Correct prompt logprobs in bounded memory for vLLM on Intel Gaudi."""

__version__ = "0.2.0"
__all__ = ["register"]


def register() -> None:
    """vLLM's entry point. It runs in every vLLM process, and may run more than once."""
    from .plugin.install import install

    install()
