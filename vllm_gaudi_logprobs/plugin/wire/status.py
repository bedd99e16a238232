"""What a worker tells its engine core about the model, and what that tells the API server."""

from typing import Any, TypedDict

from ..patching.feature import OWN_PREFIX

STATUS_METHOD = f"{OWN_PREFIX}status"  # of the engine core; it returns an `EngineStatus`


class ModelStatus(TypedDict):
    scorer: str | None  # "fused" or "plain", once the runner is warmed up
    unmended_faults: dict[str, Any]  # by name, each with what its search found
    attention_checks: dict[str, str]  # the result for each kind of layer
    quantization: list[str]  # the methods in use
    reuse_obstacle: str | None  # a label of `ReuseState`, if this model's layers rule reuse out
    nan_remedies: list[str]  # a sentence for each known cause of NaN that fits this server


class EngineStatus(TypedDict):
    scorer: str | None  # None if a worker lacks the plugin
    cache_bytes: int
    reuse: str  # a label of `ReuseState`
    known_faults: dict[str, str]  # the effect of each accepted fault, by its name
    attention_checks: dict[str, str]
    quantization: list[str]
