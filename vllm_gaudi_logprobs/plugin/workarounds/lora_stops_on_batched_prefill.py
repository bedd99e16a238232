"""With LoRA, a forward of several prompts stops the engine if it is merged or padded.

The runner's LoRA masks assume exactly one prompt in each line. So each prompt gets a forward.
"""

from typing import Any

from ..hooks import Original, around
from ..seams import PrefillContents, Runner, WorkerModule


def patch(module: WorkerModule) -> None:
    around(module.HPUModelRunner, "_can_merge_prefill_contents")(_keep_apart)


def _keep_apart(
    can_merge: Original, runner: Runner, lhs: PrefillContents, *args: Any, **kwargs: Any
) -> Any:
    if runner.lora_config and lhs.context_lens:
        return False
    return can_merge(runner, lhs, *args, **kwargs)
