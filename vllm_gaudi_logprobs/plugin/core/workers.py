"""What the engine core has learned from its workers."""

from typing import Any

from ... import settings
from ..patching.order import FAULTS
from ..patching.seams import Request


class Workers:
    def __init__(self) -> None:
        self.scorer: str | None = None  # None too if a worker lacks the plugin
        self.accepted_faults: dict[str, str] = {}  # each one's effect, by its name
        self._refusing_faults: dict[str, Any] = {}  # what each one's `in_model` found
        self._is_asked = False

    def ask_once(self, executor: Any) -> None:
        if self._is_asked:
            return
        # The engine's own `collective_rpc` would count as a change of weights. A lambda is sent
        # by value, so a worker without the plugin can run it too.
        answers = executor.collective_rpc(
            lambda worker: (
                getattr(
                    getattr(worker.model_runner, "scoring_pipeline", None), "scorer_name", None
                ),
                getattr(worker.model_runner, "unmended_faults", {}),
            )
        )
        self._is_asked, scorers = True, [scorer for scorer, _ in answers]
        self.scorer = scorers[0] if all(scorers) else None
        for name, found in (item for _, faults in answers for item in faults.items()):
            if settings.lists(settings.load().accept_faults, name):
                self.accepted_faults[name] = FAULTS[name].without
            else:
                self._refusing_faults[name] = found

    def refusal_of(self, request: Request) -> str | None:
        """Names each unmended fault that reaches this scored request, if any does."""
        found = self._refusing_faults
        faults = [FAULTS[name] for name in found if FAULTS[name].reaches(request, found[name])]
        return " ".join(fault.explain() for fault in faults) or None
