"""Checks that vllm-gaudi and vLLM still have the seams that the plugin hooks into.

It reads their source and imports neither, so it is safe beside a server that holds the card.
"""

import ast
import importlib.util
from collections.abc import Iterator
from dataclasses import dataclass, field
from pathlib import Path

from .. import settings

WORKER = "vllm_gaudi.v1.worker.hpu_worker"
SCHEDULER = "vllm.v1.core.sched.scheduler"
INPUT_PROCESSOR = "vllm.v1.engine.input_processor"

REMEDY = (
    "Upgrade vllm-gaudi-logprobs, or use a vllm-gaudi release that it lists, or set "
    f"{settings.SCORER}=stock to accept the stock runner."
)


@dataclass(frozen=True)
class Seam:
    module: str
    uses: str  # the names that the module's code must still use
    owner: str = ""
    methods: dict[str, str] = field(default_factory=dict)  # of `owner`: their leading parameters


SEAMS = (
    Seam(
        "vllm_gaudi.v1.worker.hpu_model_runner",
        "_update_states _prepare_inputs _execute_model_generic _get_prompt_logprobs_dict "
        "input_batch num_prompt_logprobs requests use_merged_prefill is_pooling_model "
        "enable_bucketing skip_warmup model_config lora_config parallel_config device "
        "use_async_scheduling scheduler_output speculative_config req_id_to_index "
        "num_computed_tokens_cpu num_prompt_tokens num_tokens_no_spec num_tokens",
        "HPUModelRunner",
        {
            "_update_states": "scheduler_output",
            "sample_tokens": "grammar_output",
            "_prepare_inputs": "scheduler_output",
            "_execute_model_generic": "token_ids position_ids attn_metadata logits_indices "
            "kv_caches lora_logits_mask",
            "_get_prompt_logprobs_dict": "",
            "warmup_model": "",
            "get_model": "",
        },
    ),
    Seam(WORKER, "HPUModelRunner warmup_model"),
    Seam(
        SCHEDULER,
        "prompt_logprobs_dict num_output_tokens FINISHED_ERROR",
        "Scheduler",
        {
            "add_request": "request",
            "update_from_output": "scheduler_output model_runner_output",
            "finish_requests": "request_ids finished_status",
        },
    ),
    Seam(
        INPUT_PROCESSOR, "validate_request model_config", "InputProcessor", {"process_inputs": ""}
    ),
)


def drift() -> list[str]:
    """One line for each seam that is not as expected."""
    return [line for seam in SEAMS for line in _check(seam)]


def _check(seam: Seam) -> Iterator[str]:
    package, *path = seam.module.split(".")
    spec = importlib.util.find_spec(package)  # for a top-level name, this imports nothing
    try:
        root = Path(spec.origin).parent if spec and spec.origin else Path(package)
        tree = ast.parse(root.joinpath(*path).with_suffix(".py").read_bytes())
    except (OSError, SyntaxError, ValueError) as error:
        yield f"{seam.module} cannot be read ({error})"
        return

    used = {getattr(node, "attr", None) or getattr(node, "id", None) for node in ast.walk(tree)}
    found = {
        method.name: [parameter.arg for parameter in method.args.args[1:]]
        for owner in tree.body
        if isinstance(owner, ast.ClassDef) and owner.name == seam.owner
        for method in owner.body
        if isinstance(method, ast.FunctionDef)
    }
    for name, parameters in seam.methods.items():
        leading = parameters.split()
        if name not in found:
            yield f"{seam.owner}.{name} is gone"
        elif found[name][: len(leading)] != leading:
            yield f"{seam.owner}.{name} no longer starts with ({', '.join(leading)})"
    for name in seam.uses.split():
        if name not in used:
            yield f"{seam.module} no longer uses {name}"
