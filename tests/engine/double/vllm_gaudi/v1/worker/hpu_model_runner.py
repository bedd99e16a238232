"""The seams of the HPU runner around a transformers model. It always samples token 7."""

import inspect
from types import SimpleNamespace

import torch
from vllm.v1.outputs import ModelRunnerOutput


class HPUModelRunner:
    def __init__(self, vllm_config, model, merged):
        self.model_config, self.lora_config = vllm_config.model_config, None
        self.parallel_config, self.device = vllm_config.parallel_config, torch.device("cpu")
        self.enable_bucketing, self.skip_warmup, self.is_pooling_model = True, True, False
        self.use_merged_prefill = merged
        self.use_async_scheduling = vllm_config.scheduler_config.async_scheduling
        self.speculative_config = None
        self.input_batch = SimpleNamespace(num_prompt_logprobs={})
        self.requests = {}
        self._model = model
        self._graph_outputs = {}

    def get_model(self):
        return SimpleNamespace(compute_logits=self._model.lm_head, modules=self._model.modules)

    def warmup_model(self):
        pass

    def _update_states(self, scheduler_output):
        for req_id in scheduler_output.finished_req_ids:
            self.requests.pop(req_id, None)
        for new in scheduler_output.scheduled_new_reqs:
            known = getattr(new, "prefill_token_ids", None) or []
            self.requests[new.req_id] = SimpleNamespace(
                prompt_token_ids=new.prompt_token_ids,
                sampling_params=new.sampling_params,
                num_computed_tokens=new.num_computed_tokens,
                output_token_ids=known[len(new.prompt_token_ids) :],
            )
            self.input_batch.num_prompt_logprobs[new.req_id] = new.sampling_params.prompt_logprobs
        cached = scheduler_output.scheduled_cached_reqs
        for req_id, computed in zip(cached.req_ids, cached.num_computed_tokens, strict=True):
            self.requests[req_id].num_computed_tokens = computed

        batch, ids = self.input_batch, list(scheduler_output.num_scheduled_tokens)
        states = [self.requests[req_id] for req_id in ids]
        batch.req_id_to_index = {req_id: index for index, req_id in enumerate(ids)}
        batch.num_computed_tokens_cpu = [state.num_computed_tokens for state in states]
        batch.num_tokens = [len(s.prompt_token_ids) + len(s.output_token_ids) for s in states]
        batch.num_prompt_tokens = batch.num_tokens_no_spec = batch.num_tokens

    def _prepare_inputs(self, scheduler_output, num_prefills, num_decodes, warmup=False):
        """Up to three requests share a forward."""
        self._lengths = scheduler_output.num_scheduled_tokens
        prefills = [
            req_id
            for req_id in self._lengths
            if self.requests[req_id].num_computed_tokens
            < len(self.requests[req_id].prompt_token_ids)
        ]
        groups = [prefills[first : first + 3] for first in range(0, len(prefills), 3)]
        token_ids = [self._lay_out(group, torch.tensor, -1) for group in groups]
        return (SimpleNamespace(request_ids=groups, token_ids=token_ids), None), (None, None)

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
    def step(self, scheduler_output):
        self._update_states(scheduler_output)
        assert not self.input_batch.num_prompt_logprobs, "the stock path is still switched on"
        self.scheduler_output = scheduler_output
        return self.sample_tokens(None)

    def sample_tokens(self, grammar_output):
        scheduler_output = self.scheduler_output
        req_ids, results = list(scheduler_output.num_scheduled_tokens), {}
        if req_ids:
            (prefills, _), _ = self._prepare_inputs(scheduler_output, None, None)
            for group, token_ids in zip(prefills.request_ids, prefills.token_ids, strict=True):
                metadata = SimpleNamespace(req_ids=group, is_prompt=True)
                self._execute_model_generic(token_ids, None, metadata, None, None, None, None)
            results = self._get_prompt_logprobs_dict({}, scheduler_output)
        fields = {"req_ids": req_ids, "prompt_logprobs_dict": results}
        if "req_id_to_index" in inspect.signature(ModelRunnerOutput).parameters:
            fields["req_id_to_index"] = self.input_batch.req_id_to_index
        return ModelRunnerOutput(sampled_token_ids=list(map(self._sample, req_ids)), **fields)

    def _sample(self, req_id):
        request = self.requests[req_id]
        end = request.num_computed_tokens + self._lengths[req_id]
        if end < len(request.prompt_token_ids) + len(request.output_token_ids):
            return []
        request.output_token_ids.append(7)
        return [7]

    def _lay_out(self, group, rows_of, padding):
        lines = []
        for req_id in group:
            request = self.requests[req_id]
            start = request.num_computed_tokens
            tokens = request.prompt_token_ids + request.output_token_ids
            lines.append(rows_of(tokens[: start + self._lengths[req_id]])[start:])
        if self.use_merged_prefill:
            lines = [torch.cat(lines)]
        width = -(-max(map(len, lines)) // 32) * 32
        padded = lines[0].new_full((len(lines), width, *lines[0].shape[1:]), padding)
        for line, rows in zip(padded, lines, strict=True):
            line[: len(rows)] = rows
        return padded
