"""Everything that the plugin uses of vllm-gaudi and vLLM, declared once.

The code is typed with these protocols, and `drift` checks that each member is defined on its owner.
A method lists its leading parameters. This module imports neither host, so `doctor` can read it.
"""

from __future__ import annotations

from collections.abc import Callable
from typing import Any, Protocol, TypeVar

T = TypeVar("T", bound=type)

RUNNER = "vllm_gaudi.v1.worker.hpu_model_runner"
BATCH = "vllm_gaudi.v1.worker.hpu_input_batch"
WORKER = "vllm_gaudi.v1.worker.hpu_worker"
SCHEDULER = "vllm.v1.core.sched.scheduler"
STEP = "vllm.v1.core.sched.output"
KV_MANAGER = "vllm.v1.core.kv_cache_manager"
ENGINE_CORE = "vllm.v1.engine.core"
INPUT_PROCESSOR = "vllm.v1.engine.input_processor"
ASYNC_LLM = "vllm.v1.engine.async_llm"
ROUTERS = "vllm.entrypoints.serve"
COMPLETIONS = "vllm.entrypoints.openai.completion.serving"

OWNERS: dict[type, tuple[str, str]] = {}  # the module, and the class or "" for the module itself
# A vLLM without its first GPU runner sends a resumed request as a new one, and lists none.
ONLY_BESIDE = {"ResumedRequests": "vllm.v1.worker.gpu_model_runner"}


def _of(module: str, owner: str = "") -> Callable[[T], T]:
    def declare(protocol: T) -> T:
        OWNERS[protocol] = (module, owner)
        return protocol

    return declare


# In a worker.


@_of(WORKER)
class WorkerModule(Protocol):
    HPUModelRunner: type


@_of(WORKER, "HPUWorker")
class Worker(Protocol):
    model_runner: Any


@_of(RUNNER, "HPUModelRunner")
class Runner(Protocol):
    device: Any
    enable_bucketing: bool
    input_batch: Batch
    is_pooling_model: bool
    lora_config: Any
    model_config: Any
    parallel_config: Any
    requests: dict[str, RequestState]
    skip_warmup: bool
    use_merged_prefill: bool

    def get_model(self) -> Any: ...
    def warmup_model(self) -> None: ...
    def _update_states(self, scheduler_output: Step) -> Any: ...
    def _prepare_inputs(self, scheduler_output: Step) -> Any: ...
    def _get_prompt_logprobs_dict(self) -> Any: ...
    def _execute_model_generic(
        self,
        token_ids: Any,
        position_ids: Any,
        attn_metadata: Any,
        logits_indices: Any,
        kv_caches: Any,
        lora_logits_mask: Any,
    ) -> Any: ...


@_of(RUNNER, "PrefillInputData")
class Prefills(Protocol):
    request_ids: list[list[str]]
    token_ids: list[Any]


@_of(RUNNER, "BatchContents")
class PrefillContents(Protocol):
    context_lens: list[int]


@_of(BATCH, "InputBatch")
class Batch(Protocol):
    num_prompt_logprobs: dict[str, int]


@_of(BATCH, "CachedRequestState")
class RequestState(Protocol):
    num_computed_tokens: int
    output_token_ids: list[int]
    prompt_token_ids: list[int]
    sampling_params: Any


@_of(RUNNER, "HPUModelRunner")
class SlottedRunner(Protocol):
    input_batch: Slots
    requests: dict[str, RequestState]

    def _update_states(self, scheduler_output: Step) -> Any: ...


@_of(BATCH, "InputBatch")
class Slots(Protocol):
    """Each scheduled request has a slot in the batch's arrays."""

    num_computed_tokens_cpu: Any
    num_prompt_tokens: Any
    num_tokens: Any
    num_tokens_no_spec: Any
    req_id_to_index: dict[str, int]


@_of(BATCH, "InputBatch")
class RemovableSlots(Protocol):
    def remove_request(self, req_id: str) -> int | None: ...
    def condense(self, empty_req_indices: list[int]) -> None: ...


@_of(BATCH, "InputBatch")
class SwappableSlots(Protocol):
    def swap_states(self, i1: int, i2: int) -> None: ...


@_of(RUNNER, "HPUModelRunner")
class OrderingRunner(Protocol):
    def _ensure_decodes_first(self, scheduler_output: Step) -> None: ...
    def _is_prompt(self, req_idx: int, scheduler_output: Step) -> bool: ...


@_of(RUNNER, "HPUModelRunner")
class SamplingRunner(Protocol):
    lora_config: Any
    scheduler_output: Step | None
    speculative_config: Any
    use_async_scheduling: bool
    use_structured_output: bool

    def sample_tokens(self, grammar_output: Any) -> Any: ...


@_of(RUNNER, "HPUModelRunner")
class FeedingRunner(Protocol):
    input_ids_cpu: Any
    input_ids_hpu: Any

    def _prepare_input_ids(self, scheduler_output: Step) -> Any: ...


@_of(BATCH, "InputBatch")
class SampledSlots(Protocol):
    prev_req_id_to_index: dict[str, int] | None


@_of(RUNNER, "HPUModelRunner")
class MaskingRunner(Protocol):
    attn_block_size: int

    def _form_prefill_batch(self, contents: PrefillContents) -> Any: ...
    def _make_attn_bias(self) -> Any: ...


@_of(RUNNER, "HPUModelRunner")
class MergingRunner(Protocol):
    lora_config: Any
    speculative_config: Any

    def _can_merge_prefill_contents(self, lhs: PrefillContents) -> bool: ...


@_of(RUNNER, "HPUAttentionMetadataProcessor")
class WindowMasker(Protocol):
    def _set_attn_bias_for_sliding_window(
        self, attn_metadata: Any, batch_size: int, seq_len: int, window_size: int
    ) -> Any: ...


# Between the scheduler and the workers.


@_of(STEP, "SchedulerOutput")
class Step(Protocol):
    num_scheduled_tokens: dict[str, int]
    scheduled_cached_reqs: KnownRequests
    scheduled_new_reqs: list[Any]


@_of(STEP, "CachedRequestData")
class KnownRequests(Protocol):
    num_output_tokens: list[int]
    req_ids: list[str]


@_of(STEP, "CachedRequestData")
class ResumedRequests(Protocol):
    resumed_req_ids: set[str]


@_of("vllm.v1.outputs", "ModelRunnerOutput")
class RunnerOutput(Protocol):
    prompt_logprobs_dict: dict[str, Any]
    sampled_token_ids: list[list[int]]


# In the engine core.


@_of(SCHEDULER, "Scheduler")
class Scheduler(Protocol):
    block_size: int
    connector: Any
    kv_cache_manager: KVManager
    requests: dict[str, Request]
    vllm_config: Any

    def add_request(self, request: Request) -> None: ...
    def schedule(self) -> Step: ...
    def update_from_output(self, scheduler_output: Step, model_runner_output: Any) -> Any: ...
    def finish_requests(self, request_ids: str, finished_status: Any) -> Any: ...
    def reset_prefix_cache(self) -> bool: ...


@_of(SCHEDULER, "Scheduler")
class PreemptingScheduler(Protocol):
    def _preempt_request(self, request: Request) -> None: ...


@_of(SCHEDULER, "Scheduler")
class TokenScheduler(Protocol):
    def _update_request_with_output(self, request: Request) -> Any: ...


@_of("vllm.v1.request", "Request")
class Request(Protocol):
    block_hashes: list[bytes]
    kv_transfer_params: dict[str, Any] | None
    lora_request: Adapter | None
    num_computed_tokens: int
    num_output_tokens: int
    num_prompt_tokens: int
    num_tokens: int
    prompt_token_ids: list[int] | None
    request_id: str
    sampling_params: Any


@_of("vllm.lora.request", "LoRARequest")
class Adapter(Protocol):
    load_inplace: bool
    lora_int_id: int
    lora_name: str
    lora_path: str


@_of("vllm.v1.engine", "EngineCoreOutput")
class Output(Protocol):
    finish_reason: Any
    kv_transfer_params: dict[str, Any] | None
    new_logprobs: Any
    new_prompt_logprobs_tensors: Any
    new_token_ids: list[int]
    request_id: str
    stop_reason: Any


@_of(KV_MANAGER, "KVCacheManager")
class KVManager(Protocol):
    block_pool: BlockPool
    coordinator: Coordinator
    enable_caching: bool

    def get_computed_blocks(self, request: Request) -> Any: ...
    def get_block_ids(self, request_id: str) -> tuple[list[int], ...]: ...
    def cache_blocks(self, request: Request, num_computed_tokens: int) -> None: ...
    def evict_blocks(self, block_ids: set[int]) -> None: ...
    def allocate_slots(
        self,
        request: Request,
        num_new_tokens: int,
        num_new_computed_tokens: int,
        *,
        delay_cache_blocks: bool,
    ) -> Any: ...


@_of("vllm.v1.core.block_pool", "BlockPool")
class BlockPool(Protocol):
    hash_block_size: int


@_of("vllm.v1.core.kv_cache_coordinator", "KVCacheCoordinator")
class Coordinator(Protocol):
    single_type_managers: tuple[Any, ...]

    def find_longest_cache_hit(self, block_hashes: Any, max_cache_hit_length: int) -> Any: ...


@_of("vllm.distributed.kv_transfer.kv_connector.v1.base", "KVConnectorBase_V1")
class Connector(Protocol):
    def get_num_new_matched_tokens(self, request: Request, num_computed_tokens: int) -> Any: ...


@_of(ENGINE_CORE, "EngineCore")
class EngineCore(Protocol):
    scheduler: Scheduler

    def collective_rpc(self, method: Any) -> list[Any]: ...


@_of(ENGINE_CORE, "EngineCore")
class AdapterHost(Protocol):
    scheduler: Scheduler

    def add_lora(self, lora_request: Adapter) -> bool: ...
    def remove_lora(self, lora_id: int) -> bool: ...


# In the front end.


@_of(INPUT_PROCESSOR, "InputProcessor")
class InputProcessor(Protocol):
    cache_config: Any
    model_config: Any

    def process_inputs(self) -> NewRequest: ...


@_of("vllm.v1.engine", "EngineCoreRequest")
class NewRequest(Protocol):
    prompt_token_ids: list[int] | None
    resumable: bool
    sampling_params: Any


@_of(ASYNC_LLM, "AsyncLLM")
class Engine(Protocol):
    engine_core: EngineClient
    model_config: Any

    def generate(self, prompt: Any, sampling_params: Any, request_id: str) -> Any: ...


@_of("vllm.v1.engine.core_client", "MPClient")
class EngineClient(Protocol):
    core_engines: list[bytes]


@_of("vllm.v1.engine.core_client", "AsyncMPClient")
class UtilityClient(Protocol):
    async def _call_utility_async(self, method: str, *, engine: bytes) -> Any: ...


@_of(ROUTERS)
class Routers(Protocol):
    def register_vllm_serve_api_routers(self, app: Any) -> None: ...


@_of(COMPLETIONS)
class ErrorTypes(Protocol):
    GenerationError: type[Exception]


@_of(COMPLETIONS, "OpenAIServingCompletion")
class Completions(Protocol):
    async def render_completion_request(self, request: Any) -> Any: ...


@_of(COMPLETIONS, "OpenAIServingCompletion")
class EchoingCompletions(Protocol):
    def _create_completion_logprobs(
        self, token_ids: Any, top_logprobs: Any, num_output_top_logprobs: int
    ) -> Any: ...
