"""With Eagle, a forward that holds two prompts stops the engine.

The drafter assumes one prompt in each prefill forward. So with Eagle, each gets its own.
"""

from typing import Any

from ..hooks import Original, around
from ..seams import PrefillContents, SamplingRunner, WorkerModule


def patch(module: WorkerModule) -> None:
    around(module.HPUModelRunner, "_can_merge_prefill_contents")(_keep_apart)


def _keep_apart(
    can_merge: Original, runner: SamplingRunner, lhs: PrefillContents, *args: Any, **kwargs: Any
) -> Any:
    has_eagle = "eagle" in str(getattr(runner.speculative_config, "method", ""))
    return not (has_eagle and lhs.context_lens) and can_merge(runner, lhs, *args, **kwargs)
