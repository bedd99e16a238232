"""With LoRA or Eagle, a forward that holds several prompts stops the engine.

The LoRA masks assume exactly one prompt in each line, so merging and padding break them. Eagle's
drafter assumes one prompt in each forward. So with either, each prompt gets a forward of its own.
"""

from typing import Any

from ..hooks import Original, around
from ..seams import MergingRunner, PrefillContents, WorkerModule


def patch(module: WorkerModule) -> None:
    around(module.HPUModelRunner, "_can_merge_prefill_contents")(_keep_apart)


def _keep_apart(
    can_merge: Original, runner: MergingRunner, lhs: PrefillContents, *args: Any, **kwargs: Any
) -> Any:
    has_eagle = "eagle" in str(getattr(runner.speculative_config, "method", ""))
    if (runner.lora_config or has_eagle) and lhs.context_lens:
        return False
    return can_merge(runner, lhs, *args, **kwargs)
