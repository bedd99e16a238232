"""Seams: the names in vllm-gaudi and vLLM that the plugin relies on.

A key is `module` or `module:Class`. Its value lists the names that must be defined there; a method
comes with the leading parameters that we rely on. A test holds these lists against our code.
"""

from typing import Any, TypeAlias

Seams: TypeAlias = dict[str, str]

# Upstream's objects. Upstream is not imported here, so that `doctor` can read the declarations.
Runner: TypeAlias = Any
Scheduler: TypeAlias = Any
Request: TypeAlias = Any
ModelConfig: TypeAlias = Any
Step: TypeAlias = Any  # a `SchedulerOutput`

RUNNER_MODULE = "vllm_gaudi.v1.worker.hpu_model_runner"
BATCH_MODULE = "vllm_gaudi.v1.worker.hpu_input_batch"
WORKER_MODULE = "vllm_gaudi.v1.worker.hpu_worker"
SCHEDULER_MODULE = "vllm.v1.core.sched.scheduler"
ENGINE_MODULE = "vllm.v1.engine.core"
INPUT_MODULE = "vllm.v1.engine.input_processor"
ASYNC_LLM_MODULE = "vllm.v1.engine.async_llm"
ROUTERS_MODULE = "vllm.entrypoints.serve"
COMPLETIONS_MODULE = "vllm.entrypoints.openai.completion.serving"

RUNNER = f"{RUNNER_MODULE}:HPUModelRunner"
MASKS = f"{RUNNER_MODULE}:HPUAttentionMetadataProcessor"
ATTENTION = "vllm_gaudi.attention.backends.hpu_attn:HPUAttentionMetadata"
BATCH = f"{BATCH_MODULE}:InputBatch"
SCHEDULER = f"{SCHEDULER_MODULE}:Scheduler"
REQUEST = "vllm.v1.request:Request"
KV_MANAGER = "vllm.v1.core.kv_cache_manager:KVCacheManager"
KV_COORDINATOR = "vllm.v1.core.kv_cache_coordinator:KVCacheCoordinator"
KV_CONNECTOR = "vllm.distributed.kv_transfer.kv_connector.v1.base:KVConnectorBase_V1"
ENGINE = f"{ENGINE_MODULE}:EngineCore"
INPUTS = f"{INPUT_MODULE}:InputProcessor"
ASYNC_LLM = f"{ASYNC_LLM_MODULE}:AsyncLLM"
COMPLETIONS = f"{COMPLETIONS_MODULE}:OpenAIServingCompletion"
MODEL_CONFIG = "vllm.config.model:ModelConfig"
SAMPLING_PARAMS = "vllm.sampling_params:SamplingParams"
