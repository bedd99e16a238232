"""The seams of the HPU runner around a transformers model. It always samples token 7."""

import inspect
from dataclasses import dataclass
from types import SimpleNamespace

import torch
from vllm.v1.outputs import ModelRunnerOutput
from vllm_gaudi.v1.worker.hpu_input_batch import CachedRequestState, InputBatch


@dataclass
class BatchContents:
    req_ids: list
    context_lens: list
    token_ids: tuple = ()
    blocks: tuple = ()
    logits_positions: tuple = ()


@dataclass
class PrefillInputData:
    request_ids: list
    token_ids: list
    attn_metadata: tuple = (SimpleNamespace(block_list=None),)  # the double has no KV cache


def custom_tuple_replace(obj, typename, **changes):
    return obj._replace(**changes)


trim_attn_metadata = None


class HpuModelAdapter:
    metadata_processor = None


class Sampler:
    def gather_logprobs(self):
        raise NotImplementedError("the double samples no logprobs")


class HPUModelRunner:
    def __init__(self, vllm_config, model, merged):
        self.model_config, self.lora_config = vllm_config.model_config, None
        self.parallel_config, self.device = vllm_config.parallel_config, torch.device("cpu")
        self.enable_bucketing, self.skip_warmup, self.is_pooling_model = True, True, False
        self.vllm_config, self.use_merged_prefill = vllm_config, merged
        self.use_async_scheduling = vllm_config.scheduler_config.async_scheduling
        self.speculative_config, self.use_structured_output = None, False
        self.block_size = self.attn_block_size = vllm_config.cache_config.block_size
        self.input_batch = InputBatch({})
        self.input_ids_cpu, self.input_ids_hpu = torch.zeros(1), torch.zeros(1)
        self.sliding_window, self.model_has_chunked_attention = None, False
        self.interleaved_sliding_window, self._compact_gdn_group_ids = False, set()
        self.mamba_chunk_size = 0
        self.kv_caches, self.num_mamba_like_layers, self.num_gdn = [], 0, 0
        self.use_prefix_caching = vllm_config.cache_config.enable_prefix_caching
        self.is_driver_worker, self.supports_mm_inputs = True, False
        self.max_num_batched_tokens = vllm_config.scheduler_config.max_num_batched_tokens
        self.max_prefill_batch_size = 3
        self.sampler = Sampler()
        self.requests = {}
        self._model, self.model = model, None
        self._graph_outputs = {}

    def get_model(self):
        model = self._model
        return SimpleNamespace(
            compute_logits=model.lm_head,
            forward=model.forward,
            modules=model.modules,
            load_weights=model.load_state_dict,
        )

    def load_model(self):
        pass

    def initialize_kv_cache(self, kv_cache_config):
        self._PAD_BLOCK_ID = self._PAD_SLOT_ID = -1

    def prepare_mamba_state_idxs(self, req_indices, block_table_offsets, target_bs):
        raise NotImplementedError("the double has no recurrent layers")

    def warmup_model(self):
        pass

    def _update_states(self, scheduler_output):
        for req_id in scheduler_output.finished_req_ids:
            self.requests.pop(req_id, None)
        for new in scheduler_output.scheduled_new_reqs:
            known = getattr(new, "prefill_token_ids", None)
            known = [] if known is None else list(known)
            self.requests[new.req_id] = CachedRequestState(
                req_id=new.req_id,
                block_ids=new.block_ids,
                prompt_token_ids=list(new.prompt_token_ids),
                sampling_params=new.sampling_params,
                num_computed_tokens=new.num_computed_tokens,
                output_token_ids=known[len(new.prompt_token_ids) :],
            )
        cached = scheduler_output.scheduled_cached_reqs
        for req_id, computed in zip(cached.req_ids, cached.num_computed_tokens, strict=True):
            self.requests[req_id].num_computed_tokens = computed
        if self.use_async_scheduling:  # the scheduler knows which tokens in flight were kept
            for req_id, count in zip(cached.req_ids, cached.num_output_tokens, strict=True):
                if count and req_id not in self.input_batch.req_id_to_index:
                    self.requests[req_id].output_token_ids = [7] * count

        self._lengths = scheduler_output.num_scheduled_tokens
        self.input_batch = InputBatch({req_id: self.requests[req_id] for req_id in self._lengths})

    def _is_prompt(self, req_idx, scheduler_output):
        state = self.requests[self._req_ids()[req_idx]]
        return state.num_computed_tokens < len(state.prompt_token_ids)

    def _ensure_decodes_first(self, scheduler_output):
        decodes = 0
        for index in range(len(self._lengths)):
            if not self._is_prompt(index, scheduler_output):
                self.input_batch.swap_states(decodes, index)
                decodes += 1

    def _prepare_inputs(self, scheduler_output, num_prefills, num_decodes, warmup=False):
        self._prepare_input_ids(scheduler_output)
        groups, self._early_rows = [], {}
        for index, req_id in enumerate(self._req_ids()):
            if self._is_prompt(index, scheduler_output):
                if not (groups and self._can_merge_prefill_contents(groups[-1], None)):
                    groups.append(BatchContents([], [], token_ids=[], logits_positions=[]))
                groups[-1].req_ids.append(req_id)
                groups[-1].context_lens.append(self.requests[req_id].num_computed_tokens)
                groups[-1].token_ids.append([0] * self._lengths[req_id])
                groups[-1].logits_positions.append(self._early_rows.setdefault(req_id, []))
        token_ids = [self._form_prefill_batch(group).token_ids[0] for group in groups]
        return (PrefillInputData([group.req_ids for group in groups], token_ids), None), (
            None,
            None,
        )

    def _prepare_input_ids(self, scheduler_output):
        pass

    def _prepare_sampling(self, batch_changed, request_ids):
        return self.input_batch.make_selective_sampling_metadata([(r, []) for r in request_ids])

    def _bucketize_2d_prompt(self): ...

    def _bucketize_merged_prompt(self): ...

    def _get_prompt_bucketing_fn(self):
        return self._bucketize_2d_prompt, self._bucketize_merged_prompt

    def _can_merge_prefill_contents(self, lhs, rhs):
        return len(lhs.req_ids) < 3

    def _form_prefill_batch(self, contents):
        self._make_attn_bias(None, None)
        token_ids = self._lay_out(contents.req_ids, torch.tensor, -1)
        return PrefillInputData([contents.req_ids], [token_ids])

    def _make_attn_bias(self, context_groups, token_groups):
        return torch.zeros(1, 1, 1, 1)

    def _execute_model_generic(
        self,
        token_ids,
        position_ids,
        attn_metadata,
        logits_indices,
        kv_caches,
        lora_logits_mask,
        lora_mask,
        warmup_mode=False,
        inputs_embeds=None,
        model_mm_kwargs=None,
    ):
        def forward(tokens):
            return self._model.model(torch.tensor([tokens])).last_hidden_state[0]

        output = self._lay_out(attn_metadata.req_ids, forward, torch.nan)
        output = self._graph_outputs.setdefault(output.shape, output).copy_(output)
        return output, None, None, None

    def _get_prompt_logprobs_dict(self, prefill_hidden_states, scheduler_output):
        raise AssertionError("the stock path ran")

    @torch.inference_mode()
    def step(self, scheduler_output, grammar_output=None):
        self._update_states(scheduler_output)
        self.scheduler_output = scheduler_output
        return self.sample_tokens(grammar_output)

    def sample_tokens(self, grammar_output):
        scheduler_output = self.scheduler_output
        self._ensure_decodes_first(scheduler_output)
        req_ids, results = self._req_ids(), {}
        if req_ids:
            (prefills, _), _ = self._prepare_inputs(scheduler_output, None, None)
            for group, token_ids in zip(prefills.request_ids, prefills.token_ids, strict=True):
                metadata = SimpleNamespace(req_ids=group, is_prompt=True)
                self._execute_model_generic(token_ids, None, metadata, None, None, None, None)
            results = self._get_prompt_logprobs_dict({}, scheduler_output)
        fields = {"req_ids": req_ids, "prompt_logprobs_dict": results}
        if "req_id_to_index" in inspect.signature(ModelRunnerOutput).parameters:
            fields["req_id_to_index"] = self.input_batch.req_id_to_index
        self._prepare_sampling(True, req_ids)
        sampled = list(map(self._sample, req_ids))
        if self.speculative_config and req_ids and not any(sampled):
            raise UnboundLocalError("sampling_metadata")
        self.use_structured_output = grammar_output is not None
        return ModelRunnerOutput(sampled_token_ids=sampled, **fields)

    def _req_ids(self):
        return sorted(self._lengths, key=self.input_batch.req_id_to_index.get)

    def _sample(self, req_id):
        request = self.requests[req_id]
        end = request.num_computed_tokens + self._lengths[req_id]
        is_early = end < len(request.prompt_token_ids) + len(request.output_token_ids)
        if is_early and not (self.use_structured_output or self._early_rows.get(req_id)):
            return []
        index = self.input_batch.req_id_to_index[req_id]
        self.input_batch.num_tokens[index] += 1
        self.input_batch.num_tokens_no_spec[index] += 1
        # As from v0.30.0 on, a token in flight has a placeholder, even if it is later discarded.
        request.output_token_ids.append(-1 if self.use_async_scheduling else 7)
        return [7]

    def _lay_out(self, group, rows_of, padding):
        lines = []
        for req_id in group:
            request = self.requests[req_id]
            start = request.num_computed_tokens
            tokens = request.prompt_token_ids + [7] * len(request.output_token_ids)
            lines.append(rows_of(tokens[: start + self._lengths[req_id]])[start:])
        if self.use_merged_prefill:
            lines = [torch.cat(lines)]
        width = -(-max(map(len, lines)) // 32) * 32
        padded = lines[0].new_full((len(lines), width, *lines[0].shape[1:]), padding)
        for line, rows in zip(padded, lines, strict=True):
            line[: len(rows)] = rows
        return padded


class HPUAttentionMetadataProcessor:
    prefill_use_fusedsdpa = True
    sliding_window = interleaved_sliding_window = None

    def process_metadata(self, attn_metadata, batch_size, seq_len, device, dtype):
        self._set_attn_bias_for_chunked_attention(attn_metadata, batch_size, seq_len, None)
        return self._set_attn_bias_for_sliding_window(attn_metadata, batch_size, seq_len, None)

    def _set_attn_bias_for_sliding_window(self, attn_metadata, batch_size, seq_len, window_size):
        return attn_metadata

    def _set_attn_bias_for_chunked_attention(self, attn_metadata, batch_size, seq_len, chunk_size):
        return attn_metadata
