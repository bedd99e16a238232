"""A known fault of upstream: how to find it in a model, and what to tell those that it reaches."""

from collections.abc import Callable
from dataclasses import KW_ONLY, dataclass, field
from typing import Any, NamedTuple

from ... import settings
from .feature import Feature, Hook
from .seams import ModelConfig, Request, Runner

PULLS = "https://github.com/vllm-project/vllm-gaudi/pull/"
FIELD_REPORTS = "https://github.com/thediymaker/gaudi-cookbook/blob/main/docs/fixes/"
# What a search has found if it cannot even tell which requests the fault would reach.
EVERY_REQUEST = "every request"
# What a mend returns if it has changed nothing, and has shown that the model is right as it is.
NOT_AFFECTED = "not affected"
CHECK_RESULTS = ("right", "mended", "skipped", "failed")  # a kind of layer gets its last one


class Checked(NamedTuple):
    """What the start-up check of attention found for one fault, in one kind of layer."""

    result: str  # one of CHECK_RESULTS
    error: float  # this rank's largest, in tolerances


class NoSuchLayer(LookupError):
    """The search cannot tell whether the model has the fault."""


@dataclass(frozen=True)
class LoadedModel:
    """A worker's model once its weights are loaded, and before its first forward."""

    runner: Runner
    config: ModelConfig
    layers: list[Any]  # every torch module of the model
    setting: Callable[[str], Any]  # reads one of vllm-gaudi's settings
    # The search fills these as it goes: what it found of each fault that remains, by name, and
    # the results of the check of attention, by kind of layer and then by fault.
    unmended: dict[str, Any] = field(default_factory=dict)
    attention_checks: dict[str, dict[str, Checked]] = field(default_factory=dict)

    @property
    def model_type(self) -> str:
        return getattr(self.config.hf_config, "model_type", "")

    @property
    def is_fused(self) -> bool:
        """Whether prefills use the fused attention kernel, as they do by default."""
        return bool(self.setting("prompt_attn_impl") == "fsdpa_impl")

    def stated(self, name: str) -> Any:
        """A value in the checkpoint's own config, or None. Upstream cannot rename those."""
        return getattr(self.config.hf_text_config, name, None)

    def having(self, attribute: str) -> list[Any]:
        """The layers in which the attribute is set. There may be none."""
        return [each for each in self.layers if getattr(each, attribute, None) is not None]

    def of_class(self, name: str) -> list[Any]:
        """The layers whose class, or one of its bases, has this name. There is at least one."""
        layers = [x for x in self.layers if name in (base.__name__ for base in type(x).__mro__)]
        if not layers:
            raise NoSuchLayer(f"the model has no {name}")
        return layers


@dataclass(eq=False)
class Fault(Feature):
    """The symptom is `without`, and the patches are the workaround.

    A model is clear of the fault, affected by it, or unknown if `in_model` raises. The scored
    requests that the fault `reaches` are refused if the model is affected and not mended, or if it
    is unknown and `at_risk`. An operator may accept the fault instead.
    """

    _: KW_ONLY
    releases: str = "v0.24.0 to the main of August 2026"  # of vllm-gaudi, that have the fault
    upstream: str | None = None  # the change that ends it
    is_reproduced: bool = True  # on the real runner on a CPU; otherwise operators report it
    # Whether reused scores could be wrong without the workaround.
    guards_reuse: Callable[[ModelConfig], bool] = lambda config: False
    # From configs alone. A true answer, here and from `in_model`, is plain data for `reaches`.
    at_risk: Callable[[LoadedModel], Any] = lambda model: False
    # From the live layers and the runner. Without it, every model at risk is affected.
    in_model: Callable[[LoadedModel], Any] | None = None
    reaches: Callable[[Request, Any], bool] = lambda request, found: True
    remedy: str = ""  # how else to get right numbers, as a sentence

    @property
    def title(self) -> str:
        return f"the workaround {self.name}"

    def mend(self, place: str, attribute: str) -> Callable[[Hook], Hook]:
        """The hook gets an affected `LoadedModel`, and changes that attribute of its layers alone.

        It returns True only if it has mended this model. It may also return `NOT_AFFECTED`.
        """
        return self._declare("mend", place, attribute)

    def give_up(self, runner: Runner) -> None:
        """For a hook that runs after the search, and finds that it cannot mend this model."""
        runner.model_status["unmended_faults"][self.name] = EVERY_REQUEST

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
