"""The LoRA masks assume exactly one prompt in each line, so merging and padding break them.

Eagle's drafter assumes one prompt in each forward. So with either, prompts are kept apart.
"""

from typing import Any

from ...patching.hooks import Call
from ...patching.seams import RUNNER, RUNNER_MODULE, Runner
from .. import Fault

FAULT = Fault(
    "batched_prefill_stops_lora_and_eagle",
    "with LoRA or Eagle, two prompts in one forward may stop the engine",
    {
        RUNNER: "speculative_config",
        f"{RUNNER_MODULE}:BatchContents": "context_lens",
        "vllm.config.speculative:SpeculativeConfig": "method",
    },
)


@FAULT.around(RUNNER, "_can_merge_prefill_contents")
def keep_apart(call: Call, runner: Runner, lhs: Any) -> Any:
    """With LoRA or Eagle, gives each prompt a forward of its own."""
    has_eagle = runner.speculative_config and "eagle" in runner.speculative_config.method
    return False if (runner.lora_config or has_eagle) and lhs.context_lens else call()
