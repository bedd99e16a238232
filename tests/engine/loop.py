"""vLLM's real front end, scheduler, codec and output processor around the runner's double."""

import collections
import contextlib
import copy
import functools
import pickle
from types import SimpleNamespace
from unittest import mock

import torch
from vllm import SamplingParams
from vllm.config import (
    CacheConfig,
    DeviceConfig,
    LoRAConfig,
    ModelConfig,
    SchedulerConfig,
    VllmConfig,
)
from vllm.sampling_params import RequestOutputKind
from vllm.utils.hashing import sha256
from vllm.v1 import kv_cache_interface as kv
from vllm.v1.core.kv_cache_utils import get_request_block_hasher, init_none_hash
from vllm.v1.core.sched.interface import PauseState
from vllm.v1.core.single_type_kv_cache_manager import FullAttentionManager
from vllm.v1.engine import EngineCoreOutputs
from vllm.v1.engine.input_processor import InputProcessor
from vllm.v1.engine.output_processor import OutputProcessor
from vllm.v1.request import Request, RequestStatus
from vllm.v1.serial_utils import MsgpackDecoder, MsgpackEncoder
from vllm.v1.structured_output import StructuredOutputManager

from tests.support.arrays import sampling_options

BLOCK = 16
HAS_LOOKAHEAD = hasattr(VllmConfig, "num_hash_lookahead_tokens")
WINDOW = {"get_sliding_window": lambda: 4096}


@contextlib.contextmanager
def failing(checkpoint, *prompts):
    """The model gives NaN in the chunk that has the last row of one of these prompts."""

    def poison(module, args, output):
        tokens = args[0][0].tolist()
        return (
            output * torch.nan if any(tokens[: len(p) - 1] == p[:-1] for p in prompts) else output
        )

    with checkpoint.model.get_input_embeddings().register_forward_hook(poison):
        yield


@functools.cache
def front_end(path):
    config = VllmConfig(
        model_config=ModelConfig(path, dtype="float32", max_model_len=1024, max_logprobs=-1),
        device_config=DeviceConfig("cpu"),
        cache_config=CacheConfig(block_size=BLOCK),
        scheduler_config=SchedulerConfig(max_model_len=1024, is_encoder_decoder=False),
    )
    init_none_hash(sha256)
    return config, InputProcessor(config), StructuredOutputManager(config)


class Loop:
    def __init__(
        self,
        checkpoint,
        *,
        is_async=False,
        budget=64,
        blocks=200,
        merged=False,
        caching=True,
        model=(),
        lookahead=0,
        adapters_kept=None,
        cache_dtype="auto",
        executor="uni",
        **options,
    ):
        from vllm_gaudi.v1.worker import hpu_worker

        config, self._inputs, grammars = front_end(checkpoint.path)
        config = copy.copy(config)
        config.cache_config = copy.copy(config.cache_config)
        config.cache_config.num_gpu_blocks = blocks
        config.cache_config.enable_prefix_caching = caching
        config.cache_config.cache_dtype = cache_dtype
        config.parallel_config = copy.copy(config.parallel_config)
        config.parallel_config.distributed_executor_backend = executor
        config.model_config = copy.copy(config.model_config)
        vars(config.model_config).update(model)
        config.scheduler_config = copy.copy(config.scheduler_config)
        vars(config.scheduler_config).update(
            async_scheduling=is_async,
            max_num_batched_tokens=budget,
            max_num_scheduled_tokens=budget,
            scheduler_reserve_full_isl=False,  # else no request is preempted in mid-prefill
            **{"max_num_seqs": 8} | options,
        )
        if adapters_kept:
            config.lora_config = LoRAConfig(max_loras=2, max_cpu_loras=adapters_kept)
        cache = kv.KVCacheConfig(blocks, [], [_full_attention()])
        self._hasher = get_request_block_hasher(BLOCK, sha256, *[lookahead] * bool(lookahead))
        lag = property(lambda config: lookahead)
        with mock.patch.object(VllmConfig, "num_hash_lookahead_tokens", lag, create=True):
            scheduler_class = config.scheduler_config.get_scheduler_cls()
            self.scheduler = scheduler_class(config, cache, grammars, BLOCK)
        worker = hpu_worker.HPUWorker(config, checkpoint.model, merged)
        self.runner = worker.model_runner
        self._executor = SimpleNamespace(collective_rpc=lambda method: [method(worker)])
        self._outputs = OutputProcessor(self._inputs.tokenizer, **_no_stats())
        self._in_flight, self._depth = collections.deque(), 2 if is_async else 1
        self.sent = collections.defaultdict(list)  # what the engine core sent for each request
        self.done = {}  # what each client got
        self.drafts = False  # whether each decode comes with two wrong drafts
        self.on_step = lambda step: None
        self.computed = 0  # tokens
        self.preemptions = 0  # for want of KV blocks

    def add(self, req_id, prompt, k, max_tokens=1, priority=0, salt=None, lora=None, **options):
        """`k` may be a `ScoringParams`, which is then sent as the array route sends it."""
        params = SamplingParams(
            **{"max_tokens": max_tokens} | sampling_options(k),
            output_kind=RequestOutputKind.FINAL_ONLY,
            **options,
        )
        inputs = {"type": "token", "prompt_token_ids": list(prompt)}
        request = self._inputs.process_inputs(req_id, inputs, params, supported_tasks=("generate",))
        request.external_req_id, request.priority = req_id, priority
        request.cache_salt, request.lora_request = salt, lora
        self.sent.pop(req_id, None)
        self._outputs.add_request(request, None)
        sent = MsgpackEncoder().encode(request.sampling_params)
        request.sampling_params = MsgpackDecoder(SamplingParams).decode(sent)
        if keeper := getattr(self.scheduler, "score_keeper", None):  # as the engine core does
            keeper.workers.ask_once(self._executor)
        self.scheduler.add_request(Request.from_engine_core_request(request, self._hasher))

    def abort(self, req_id):
        self._outputs.abort_requests([req_id], internal=True)
        self.scheduler.finish_requests(req_id, RequestStatus.FINISHED_ABORTED)

    def reset(self):
        """Preempts what is running, and discards any token in flight."""
        assert self.scheduler.reset_prefix_cache(reset_running_requests=True)

    def pause(self):
        """Keeps what is running, and both caches."""
        for state in (PauseState.PAUSED_ALL, PauseState.UNPAUSED):
            self.scheduler.set_pause_state(state)

    def step(self):
        """With async scheduling, a step is scheduled before the one before it is accounted for."""
        if self.scheduler.has_requests():
            running = set(self.scheduler.running)
            for request in running if self.drafts else ():
                if (
                    request.num_computed_tokens + 1
                    == request.num_tokens
                    > request.num_prompt_tokens
                ):
                    request.spec_token_ids = [8, 8]
            step = self.scheduler.schedule()
            self.preemptions += len(running - set(self.scheduler.running))
            self.on_step(step)
            self.computed += step.total_num_scheduled_tokens
            output = self.runner.step(pickle.loads(pickle.dumps(step)))
            self._in_flight.append((step, pickle.loads(pickle.dumps(output))))
            if len(self._in_flight) < self._depth:
                return
        if self._in_flight:
            for batch in self.scheduler.update_from_output(*self._in_flight.popleft()).values():
                self._receive(
                    MsgpackDecoder(EngineCoreOutputs).decode(MsgpackEncoder().encode(batch))
                )

    def run(self):
        for _ in range(5000):
            if not (self.scheduler.has_requests() or self._in_flight):
                assert not self.scheduler.score_keeper.pending, "a buffer outlived its request"
                return self.done
            self.step()
        raise AssertionError("the requests never finished")

    def _receive(self, batch):
        for output in batch.outputs:
            self.sent[output.request_id].append(output)
        packed = {name: getattr(batch, name) for name in {"packed_logprobs"} & {*dir(batch)}}
        for output in self._outputs.process_outputs(batch.outputs, **packed).request_outputs:
            self.done[output.request_id] = output


def _no_stats():
    renamed = "collect_stats" in OutputProcessor.__init__.__code__.co_varnames
    return {"collect_stats" if renamed else "log_stats": False}


def _full_attention():
    layer = {"block_size": BLOCK, "num_kv_heads": 1, "head_size": 1, "dtype": torch.float32}
    if hasattr(kv, "FullAttentionSpec"):  # vLLM 0.35 has none
        return kv.KVCacheGroupSpec(["layer"], kv.FullAttentionSpec(**layer))
    manager = kv.ManagerConfig(FullAttentionManager, FullAttentionManager.Params())
    return kv.KVCacheGroup({"layer": kv.AttentionSpec(**layer)}, manager, BLOCK)
