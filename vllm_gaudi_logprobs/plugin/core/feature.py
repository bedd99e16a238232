"""Scoring itself. If any of this has drifted, `drifted.py` refuses scored requests instead."""

from __future__ import annotations

from typing import TYPE_CHECKING, Any

from ..patching.feature import Feature
from ..patching.hooks import Call
from ..patching.seams import (
    ASYNC_LLM,
    ATTENTION,
    BATCH,
    BATCH_MODULE,
    ENGINE,
    INPUTS,
    KV_CONNECTOR,
    KV_MANAGER,
    MODEL_CONFIG,
    REQUEST,
    RUNNER,
    RUNNER_MODULE,
    SAMPLING_PARAMS,
    SCHEDULER,
    WORKER_MODULE,
    Request,
    Scheduler,
    Seams,
)

if TYPE_CHECKING:
    from .keeper import ScoreKeeper

_SEAMS: Seams = {
    # In every process.
    "vllm.config.vllm:VllmConfig": """cache_config compilation_config model_config
        speculative_config""",
    "vllm.config.cache:CacheConfig": "cache_dtype",
    "vllm.config.compilation:CompilationConfig": "static_forward_context",
    MODEL_CONFIG: """dtype enforce_eager hf_config hf_text_config logprobs_mode max_logprobs
        quantization get_hidden_size() get_vocab_size() get_sliding_window()""",
    SAMPLING_PARAMS: "allowed_token_ids extra_args n prompt_logprobs",
    "vllm.envs": "VLLM_PLUGINS",
    # In a worker.
    f"{WORKER_MODULE}:HPUWorker": "model_runner",
    "vllm_gaudi.extension.runtime": "get_config",
    RUNNER: """device enable_bucketing input_batch is_driver_worker is_pooling_model lora_config
        model_config parallel_config requests skip_warmup speculative_config use_merged_prefill
        vllm_config get_model() load_model() warmup_model()
        _update_states(scheduler_output) _prepare_inputs(scheduler_output)
        _get_prompt_logprobs_dict() _execute_model_generic(token_ids, position_ids, attn_metadata,
        logits_indices, kv_caches, lora_logits_mask)""",
    f"{RUNNER_MODULE}:PrefillInputData": "request_ids token_ids",
    ATTENTION: "is_prompt",
    BATCH: "num_prompt_logprobs",
    f"{BATCH_MODULE}:CachedRequestState": """num_computed_tokens output_token_ids prompt_token_ids
        sampling_params""",
    "vllm_gaudi.extension.ops:LoraMask": "getLoraMask setLoraMask",
    "vllm.config.lora:LoRAConfig": "lora_dtype max_lora_rank max_loras",
    "vllm.config.parallel:ParallelConfig": "distributed_executor_backend",
    "vllm.distributed.parallel_state": "get_pp_group get_tp_group",
    "vllm.distributed.parallel_state:GroupCoordinator": """cpu_group is_last_rank rank_in_group
        world_size all_gather(input_, dim) all_reduce(input_)""",
    "vllm.model_executor.layers.logits_processor:LogitsProcessor": "logits_as_input forward",
    # Between the scheduler and the workers.
    "vllm.v1.core.sched.output:SchedulerOutput": "num_scheduled_tokens scheduled_cached_reqs",
    "vllm.v1.core.sched.output:CachedRequestData": "num_output_tokens req_ids",
    "vllm.v1.outputs": "LogprobsTensors",
    "vllm.v1.outputs:ModelRunnerOutput": "prompt_logprobs_dict",
    # In the engine core.
    ENGINE: "model_executor scheduler",
    "vllm.v1.executor.abstract:Executor": "collective_rpc(method)",
    SCHEDULER: """connector kv_cache_manager requests vllm_config
        finish_requests(request_ids, finished_status)""",
    REQUEST: """block_hashes client_index kv_transfer_params lora_request mm_features
        num_computed_tokens num_preemptions num_prompt_tokens prompt_token_ids request_id
        sampling_params status""",
    "vllm.v1.request:RequestStatus": "FINISHED_ERROR RUNNING",
    KV_MANAGER: "get_block_ids(request_id) evict_blocks(block_ids)",
    "vllm.v1.engine:EngineCoreOutputs": "outputs",
    "vllm.v1.engine:EngineCoreOutput": """finish_reason kv_transfer_params
        new_prompt_logprobs_tensors new_token_ids request_id stop_reason""",
    "vllm.v1.engine:FinishReason": "ERROR",
    # In the front end.
    INPUTS: "cache_config model_config",
    ASYNC_LLM: "model_config",
    "vllm.v1.engine:EngineCoreRequest": "prompt_token_ids resumable sampling_params",
    "vllm.outputs:RequestOutput": "kv_transfer_params outputs prompt_logprobs request_id",
    "vllm.outputs:CompletionOutput": "finish_reason index stop_reason token_ids",
    "vllm.exceptions": "VLLMValidationError",
}


def _start_keeper(scheduler: Scheduler) -> ScoreKeeper:
    from .keeper import ScoreKeeper

    keeper = scheduler.score_keeper = ScoreKeeper(scheduler)
    return keeper


CORE = Feature("the plugin", "scored requests are refused", _SEAMS, for_scheduler=_start_keeper)


@CORE.assign(WORKER_MODULE, "HPUModelRunner")
def subclass_the_runner(module: Any) -> type:
    """Gives each worker a runner that scores the rows of its prefills."""
    from .worker.runner import subclass

    return subclass(module.HPUModelRunner)


@CORE.around(ENGINE, "add_request")
def ask_the_workers(call: Call, core: Any, request: Request) -> Any:
    """Learns the model's unmended faults before the first scored request is scheduled."""
    if core.scheduler.score_keeper.scoring_params_of(request):
        core.scheduler.score_keeper.workers.ask_once(core.model_executor)
    return call()


_KEEPER = f"{__package__}.keeper:ScoreKeeper"
CORE.delegate(SCHEDULER, "add_request", f"{_KEEPER}.add_request")
CORE.delegate(KV_CONNECTOR, "get_num_new_matched_tokens", f"{_KEEPER}.get_num_new_matched_tokens")
CORE.delegate(SCHEDULER, "schedule", f"{_KEEPER}.schedule")
CORE.delegate(SCHEDULER, "update_from_output", f"{_KEEPER}.update_from_output")

_LLM = "vllm.entrypoints.llm:OfflineInferenceMixin"
CORE.delegate(INPUTS, "process_inputs", f"{__package__}.admission:admit")
CORE.delegate(_LLM, "_run_engine", f"{__package__}.failures:raise_after_the_batch")
CORE.delegate(ASYNC_LLM, "generate", f"{__package__}.failures:raise_for_one_request")
