"""With LoRA, a merged prefill of two prompts stops the engine.

The runner's LoRA masks assume a line of tokens for each request. So with LoRA, none are merged.
"""

from typing import Any

from ..hooks import Original, around
from ..seams import PrefillContents, Runner, WorkerModule


def patch(module: WorkerModule) -> None:
    around(module.HPUModelRunner, "_can_merge_prefill_contents")(_keep_apart)


def _keep_apart(
    can_merge: Original, runner: Runner, lhs: PrefillContents, *args: Any, **kwargs: Any
) -> Any:
    if runner.use_merged_prefill and runner.lora_config and lhs.context_lens:
        return False
    return can_merge(runner, lhs, *args, **kwargs)
