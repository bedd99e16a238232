"""A feature is a set of patches that are on or off together. A patch names its target once."""

import inspect
from collections.abc import Callable, Iterator
from dataclasses import dataclass, field
from typing import Any, Literal, TypeVar

from .hooks import imported_late
from .seams import Scheduler, Seams

Hook = TypeVar("Hook", bound=Callable[..., Any])
Kind = Literal["around", "assign", "mend"]
OWN_PREFIX = "gaudi_logprobs_"  # of an attribute that we add, so that upstream need not have it


@dataclass(frozen=True)
class Patch:
    kind: Kind
    place: str  # `module` or `module:Class`
    attribute: str
    hook: Callable[..., Any]  # its docstring opens with the patch's purpose

    @property
    def purpose(self) -> str:
        return (self.hook.__doc__ or "").partition("\n")[0]

    @property
    def seam(self) -> Seams:
        """The target must exist. A wrapped method must take the parameters that the hook names."""
        if self.kind != "around":
            return {} if self.attribute.startswith(OWN_PREFIX) else {self.place: self.attribute}
        skipped = 2 if ":" in self.place else 1  # `call`, and a method's `self`
        parameters = list(inspect.signature(self.hook).parameters.values())[skipped:]
        names = [each.name for each in parameters if each.kind is not each.KEYWORD_ONLY]
        return {self.place: f"{self.attribute}({', '.join(names)})"}


@dataclass(eq=False)
class Feature:
    name: str
    without: str  # what can happen while it is off
    seams: Seams = field(default_factory=dict)  # what it uses beyond its targets and the core's
    needs: tuple["Feature", ...] = ()
    # Whether the installed upstream has any use for it. This may read source, but imports nothing.
    is_needed: Callable[[], bool] = lambda: True
    # Patches on a scheduler or its parts get what this returns, in place of `self`. If that is
    # None, this scheduler does without them.
    for_scheduler: Callable[[Scheduler], Any] = lambda scheduler: scheduler
    patches: list[Patch] = field(default_factory=list, init=False)

    @property
    def title(self) -> str:
        return self.name

    def all_seams(self) -> Iterator[Seams]:
        yield self.seams
        yield from (patch.seam for patch in self.patches)

    def around(self, place: str, method: str) -> Callable[[Hook], Hook]:
        """Wraps the method, as `hooks.wrap` describes."""
        return self._declare("around", place, method)

    def delegate(self, place: str, method: str, hook: str) -> None:
        """Like `around`, for a hook in a module that is too heavy for `doctor` to import."""
        self.around(place, method)(imported_late(hook))

    def assign(self, place: str, attribute: str) -> Callable[[Hook], Hook]:
        """Sets the attribute to what the hook returns. The hook gets the attribute's owner."""
        return self._declare("assign", place, attribute)

    def _declare(self, kind: Kind, place: str, attribute: str) -> Callable[[Hook], Hook]:
        def declare(hook: Hook) -> Hook:
            self.patches.append(Patch(kind, place, attribute, hook))
            return hook

        return declare
