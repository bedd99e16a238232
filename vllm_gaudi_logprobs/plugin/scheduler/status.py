"""Answers the API server's question for the metrics that only an engine knows."""

from typing import Any

from ..seams import EngineCore
from .reuse import reuse_of

METHOD = "gaudi_logprobs_status"


def patch(module: Any) -> None:
    setattr(module.EngineCore, METHOD, _status)


def _status(core: EngineCore) -> tuple[str | None, int]:
    """The scorer, or None if a worker lacks the plugin; and the score cache's bytes."""
    known = vars(core.scheduler)  # a model swap brings a new scheduler
    if "_scorer_name" not in known:
        # A lambda is sent by value, so a worker without the plugin can run it too.
        names = core.collective_rpc(
            lambda worker: getattr(
                getattr(worker.model_runner, "scoring_pipeline", None), "scorer_name", None
            )
        )
        known["_scorer_name"] = names[0] if all(names) else None
    reuse = reuse_of(core.scheduler)
    return known["_scorer_name"], reuse.cache.nbytes if reuse else 0
