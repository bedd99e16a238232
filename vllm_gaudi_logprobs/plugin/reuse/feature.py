"""Score reuse: a prefix that scored requests share is computed once."""

from __future__ import annotations

from typing import TYPE_CHECKING, Any

from ..patching import drift
from ..patching.feature import Feature
from ..patching.hooks import Call, shadowed
from ..patching.seams import (
    ENGINE,
    KV_COORDINATOR,
    KV_MANAGER,
    MODEL_CONFIG,
    REQUEST,
    SAMPLING_PARAMS,
    SCHEDULER,
    Request,
    Step,
)

if TYPE_CHECKING:
    from .sharing import Reuse

REUSE = Feature(
    "score reuse",
    "every scored prompt is computed in full",
    {
        SCHEDULER: "max_num_running_reqs max_num_scheduled_tokens running",
        REQUEST: "max_tokens num_tokens is_finished()",
        "vllm.multimodal.inputs:MultiModalFeatureSpec": "mm_position",
        "vllm.multimodal.inputs:PlaceholderRange": "offset",
        SAMPLING_PARAMS: "seed temperature",
        MODEL_CONFIG: "attention_chunk_size hf_config is_hybrid",
        "vllm.config.vllm:VllmConfig": "cache_config lora_config speculative_config",
        "vllm.config.cache:CacheConfig": "block_size cache_dtype",
        "vllm.config.lora:LoRAConfig": "max_cpu_loras",
        "vllm.lora.request:LoRARequest": "load_inplace lora_int_id lora_path",
        KV_MANAGER: "block_pool coordinator enable_caching",
        "vllm.v1.core.block_pool:BlockPool": "hash_block_size num_gpu_blocks get_num_free_blocks()",
        KV_COORDINATOR: "single_type_managers cache_blocks(request, num_computed_tokens)",
    },
    for_scheduler=lambda scheduler: scheduler.score_keeper.reuse,
)

_HOOKS = f"{__package__}.sharing:Reuse"
REUSE.delegate(KV_MANAGER, "get_computed_blocks", f"{_HOOKS}.get_computed_blocks")
REUSE.delegate(KV_COORDINATOR, "find_longest_cache_hit", f"{_HOOKS}.find_longest_cache_hit")
REUSE.delegate(KV_MANAGER, "allocate_slots", f"{_HOOKS}.allocate_slots")
REUSE.delegate(KV_COORDINATOR, "cache_blocks", f"{_HOOKS}.cache_blocks")
REUSE.delegate(SCHEDULER, "schedule", f"{_HOOKS}.schedule")
if drift.defines(SCHEDULER, "_mamba_block_aligned_split"):  # only a hybrid model needs it
    REUSE.delegate(SCHEDULER, "_mamba_block_aligned_split", f"{_HOOKS}.cut_at_the_shared_prefix")

# If vLLM has neither of these two methods, requests that arrive together each compute the prefix.
if drift.defines(SCHEDULER, "_handle_blocked_waiting_request"):  # from 0.33 on

    @REUSE.around(SCHEDULER, "_handle_blocked_waiting_request")
    def is_ready(call: Call, reuse: Reuse, request: Request) -> bool:
        """Passes over a request whose prefix another request is about to finish."""
        return call() and not reuse.passes_over(request)

elif drift.defines(SCHEDULER, "_try_promote_blocked_waiting_request"):
    REUSE.seams[SCHEDULER] += " _is_blocked_waiting_status(status)"

    @REUSE.around(SCHEDULER, "_try_promote_blocked_waiting_request")
    def promote(call: Call, reuse: Reuse, request: Request) -> bool:
        """Passes over a request whose prefix another request is about to finish."""
        is_ready = not reuse.is_blocked(request.status) or call()
        return is_ready and not reuse.passes_over(request)

    @REUSE.around(SCHEDULER, "schedule")
    def ask_about_every_request(call: Call, reuse: Reuse) -> Step:
        """While a prefix is being computed, has vLLM ask whether each waiting request can start."""

        def may_be_blocked(status: Any) -> bool:
            return reuse.has_writers or reuse.is_blocked(status)

        reuse.is_blocked = reuse.scheduler._is_blocked_waiting_status
        with shadowed(reuse.scheduler, "_is_blocked_waiting_status", may_be_blocked):
            return call()


@REUSE.around(SCHEDULER, "reset_prefix_cache")
@REUSE.around(SCHEDULER, "set_pause_state")
def renew_at_a_reset(call: Call, reuse: Reuse) -> Any:
    """Ends the sharing of older scores, since new weights may follow."""
    reuse.salts.renew()
    return call()


@REUSE.around(ENGINE, "collective_rpc")
@REUSE.around(ENGINE, "remove_lora")
def renew_at_a_call(call: Call, core: Any) -> Any:
    """Ends the sharing of older scores, since this call to the workers may change the weights."""
    # The engine calls its workers before it has a scheduler, too.
    if reuse := getattr(core, "scheduler", None) and core.scheduler.score_keeper.reuse:
        reuse.salts.renew()
    return call()


@REUSE.around(ENGINE, "add_lora")
def renew_at_an_adapter(call: Call, core: Any, lora_request: Any) -> Any:
    """Ends the sharing of older scores, and counts the adapter among those that workers keep."""
    if reuse := core.scheduler.score_keeper.reuse:
        reuse.salts.on_adapter(lora_request.lora_int_id)
    return renew_at_a_call(call, core)
