"""What the engine core has learned from its workers."""

from contextlib import suppress
from typing import Any

from ... import settings
from ..patching import plan
from ..patching.fault import EVERY_REQUEST, Fault
from ..patching.seams import Request
from ..wire.status import ModelStatus


class Workers:
    def __init__(self) -> None:
        # The last rank's, which has the model's head. It is None until every worker has sent one.
        self.status: ModelStatus | None = None
        self.accepted_faults: dict[str, str] = {}  # each one's effect, by its name
        self.reuse_obstacle: str | None = None  # that any worker has found
        self._refusing_faults: dict[Fault, Any] = {}  # what the search for each one found
        self._is_asked = False

    def ask_once(self, executor: Any) -> None:
        if self._is_asked:
            return
        # The engine's own `collective_rpc` would count as a change of weights. A lambda is sent
        # by value, so a worker without the plugin can run it too.
        statuses: list[ModelStatus | None] = executor.collective_rpc(
            lambda worker: getattr(getattr(worker, "model_runner", None), "model_status", None)
        )
        self._is_asked, self.status = True, statuses[-1] if all(statuses) else None
        faults = plan.faults_among(plan.applied)
        for status in filter(None, statuses):
            self.reuse_obstacle = self.reuse_obstacle or status["reuse_obstacle"]
            for name, found in status["unmended_faults"].items():
                if settings.lists(settings.load().accept_faults, name):
                    self.accepted_faults[name] = faults[name].without
                else:
                    self._refusing_faults[faults[name]] = found

    def refusal_of(self, request: Request) -> str | None:
        """Names each unmended fault that reaches this scored request, if any does."""
        found = self._refusing_faults.items()
        return " ".join(it.explain() for it, data in found if _reaches(it, request, data)) or None


def _reaches(fault: Fault, request: Request, found: Any) -> bool:
    with suppress(Exception):  # a fault that has drifted may read what a request no longer has
        return found == EVERY_REQUEST or fault.reaches(request, found)
    return True
