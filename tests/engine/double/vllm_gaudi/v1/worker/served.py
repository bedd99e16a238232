"""The worker that puts the runner's double behind a real engine core, for one rank."""

from types import SimpleNamespace

import torch
import transformers
from vllm.distributed import parallel_state
from vllm.v1 import kv_cache_interface as kv
from vllm.v1.core.single_type_kv_cache_manager import FullAttentionManager
from vllm.v1.outputs import LogprobsLists
from vllm.v1.worker.worker_base import CompilationTimes, WorkerBase
from vllm_gaudi.v1.worker import hpu_worker


class ServedWorker(WorkerBase):
    def init_device(self):
        alone = SimpleNamespace(world_size=1, rank_in_group=0, is_last_rank=True)
        parallel_state._TP = parallel_state._PP = alone

    def load_model(self):
        path = self.model_config.model
        self._model = transformers.AutoModelForCausalLM.from_pretrained(path, dtype=torch.float32)
        self.model_runner = hpu_worker.HPUWorker(self.vllm_config, self._model, False).model_runner
        # By default, vllm-gaudi gives each prompt a forward of its own.
        self.model_runner._can_merge_prefill_contents = lambda lhs, rhs: False

    def get_supported_tasks(self):
        return ("generate",)

    # The double keeps no KV cache, but the scheduler needs blocks to hand out.
    def get_kv_cache_spec(self):
        return {"layer": kv.FullAttentionSpec(**self._layer())}

    def get_kv_cache_layer_configs(self):
        """vLLM 0.35 asks for this instead."""
        manager = kv.ManagerConfig(FullAttentionManager, FullAttentionManager.Params())
        return {"layer": kv.KVCacheLayerConfig(manager, kv.AttentionSpec(**self._layer()))}

    def get_supported_kv_cache_layouts(self):
        return ["LBNHC"]

    def _layer(self):
        size = self.cache_config.block_size
        return {"block_size": size, "num_kv_heads": 1, "head_size": 1, "dtype": torch.float32}

    def determine_available_memory(self):
        return 2**20  # 1,024 blocks

    def compile_or_warm_up_model(self):
        return CompilationTimes(0, 0)

    def _nothing(self, *args):
        pass

    initialize_from_config = reset_encoder_cache = synchronize_device = _nothing

    def execute_model(self, scheduler_output):
        self._output = self.model_runner.step(scheduler_output)
        self._output.logprobs = self._sampled_logprobs(self._output)
        return None if scheduler_output.total_num_scheduled_tokens else self._output

    def sample_tokens(self, grammar_output):
        return self._output

    @torch.inference_mode()
    def _sampled_logprobs(self, output):
        """A row for each request, with the sampled token and then the top k. `echo` needs them."""
        states = [self.model_runner.requests[req_id] for req_id in output.req_ids]
        ks = [state.sampling_params.logprobs for state in states]
        if all(k is None for k in ks):
            return None
        scores = torch.zeros(len(states), self.vocab_size)
        sampled = torch.zeros(len(states), 1, dtype=torch.long)
        for row, (state, tokens) in enumerate(zip(states, output.sampled_token_ids, strict=True)):
            if tokens:
                context = state.prompt_token_ids + tokens * (len(state.output_token_ids) - 1)
                scores[row] = self._model(torch.tensor([context])).logits[0, -1].log_softmax(-1)
                sampled[row] = tokens[0]
        k = self.vocab_size if -1 in ks else max(k or 0 for k in ks)
        ids = torch.cat([sampled, scores.topk(k).indices], 1)
        ranks = (scores >= scores.gather(1, sampled)).sum(1)
        return LogprobsLists(ids.numpy(), scores.gather(1, ids).numpy(), ranks.numpy())
