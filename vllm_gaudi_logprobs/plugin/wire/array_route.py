"""Whether a server has the array route. Workers need to know, as its requests take more shapes."""

import os

from ..patching import drift

ENTRY_POINT = "gaudi_logprobs_arrays"


def is_asked_for() -> bool:
    """vLLM loads the route only if this variable names it, and only in its Python front end."""
    is_named = ENTRY_POINT in os.environ.get("VLLM_PLUGINS", "").split(",")
    return is_named and can_be_loaded() and not uses_rust_front_end()


def can_be_loaded() -> bool:
    return drift.source_of("vllm.plugins.endpoint_plugins").exists()  # from vLLM 0.26 on


def uses_rust_front_end() -> bool:
    """With "auto", vLLM 0.36 keeps its Python front end for a server that has our route."""
    return os.environ.get("VLLM_USE_RUST_FRONTEND", "").strip() not in ("", "0", "auto")
