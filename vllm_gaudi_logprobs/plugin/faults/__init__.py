"""One fault of vllm-gaudi or vLLM in each file, which is named for it and opens with its cause.

A fault's patches are its workaround. They apply to every request, scored or not, since requests
share one engine. `doctor` reads these files in any environment, so nothing that they import at the
top may need torch, numpy or upstream.
"""

import os
from collections.abc import Callable
from dataclasses import KW_ONLY, dataclass
from typing import Any

from ... import settings
from ..patching.feature import Feature
from ..patching.seams import Request

PULLS = "https://github.com/vllm-project/vllm-gaudi/pull/"
FIELD_REPORTS = "https://github.com/thediymaker/gaudi-cookbook/blob/main/docs/fixes/"


@dataclass(frozen=True)
class LoadedModel:
    """A worker's model once its weights are loaded, and before its first forward."""

    runner: Any
    config: Any  # vLLM's `ModelConfig`
    model_type: str
    layers: list[Any]  # every torch module of the model
    setting: Callable[[str], Any]  # reads one of vllm-gaudi's settings

    @property
    def is_fused(self) -> bool:
        """Whether prefills use the fused attention kernel, as they do by default."""
        return bool(self.setting("prompt_attn_impl") == "fsdpa_impl")

    def having(self, attribute: str) -> list[Any]:
        """The layers in which the attribute is set."""
        return [each for each in self.layers if getattr(each, attribute, None) is not None]

    def of_class(self, name: str) -> list[Any]:
        """The layers whose class, or one of its bases, has this name."""
        return [x for x in self.layers if name in (base.__name__ for base in type(x).__mro__)]


@dataclass(eq=False)
class Fault(Feature):
    """The symptom is `without`. If the fault has no patch that is on, `in_model` decides the rest:

    The scored requests that it reaches are refused, unless the operator has accepted the fault.
    """

    _: KW_ONLY
    releases: str = "v0.24.0 to the main of August 2026"  # of vllm-gaudi, that have the fault
    upstream: str | None = None  # the change that ends it
    is_reproduced: bool = True  # on the real runner on a CPU; otherwise operators report it
    # Whether reused scores could be wrong without the workaround, given vLLM's `ModelConfig`.
    guards_reuse: Callable[[Any], bool] = lambda model: False
    # Whether this model has the fault. A true answer is plain data, which goes to `reaches`.
    in_model: Callable[[LoadedModel], Any] = lambda model: False
    reaches: Callable[[Request, Any], bool] = lambda request, found: True
    remedy: str = ""  # how else to get right numbers, as a sentence

    @property
    def title(self) -> str:
        return f"the workaround {self.name}"

    def way_out(self) -> str:
        """How to get right numbers while the fault is not mended."""
        is_off = self.patches and settings.lists(settings.load().workarounds_off, self.name)
        switch = f"Take it out of {settings.WORKAROUNDS_OFF}." if is_off else ""
        link = f"See {self.upstream}" if self.upstream else ""
        remedy = self.remedy or ("" if is_off else "Upgrade the plugin; `doctor` says more.")
        return " ".join(filter(None, (switch, remedy, link)))

    def explain(self) -> str:
        return (
            f"{self.name}: {self.without}. To have the scores as they are served, set "
            f"{settings.ACCEPT_FAULTS}={self.name}. For right ones: {self.way_out()}"
        )


def has_window(model: Any) -> bool:
    return bool(model.get_sliding_window())


def merges_prefills(model: Any) -> bool:
    return os.environ.get("VLLM_MERGED_PREFILL", "").lower() in ("1", "true", "t", "yes", "y", "on")
