"""Hosts that are not ours. Each function patches an engine's process before the engine starts."""

import inspect
import textwrap

import torch


def _runner_module():
    from vllm_gaudi.v1.worker import hpu_model_runner

    return hpu_model_runner


def _edit(owner, name, old, new):
    """Like a source patch of one method."""
    source = textwrap.dedent(inspect.getsource(method := getattr(owner, name)))
    assert old in source
    found = {}
    exec(source.replace(old, new), inspect.unwrap(method).__globals__, found)
    setattr(owner, name, found[name])


def with_a_port_that_skips_rows():
    """Its model computes a chunk's last rows only, unless the runner says that all are needed."""
    runner_class = _runner_module().HPUModelRunner
    form, execute = runner_class._form_prefill_batch, runner_class._execute_model_generic
    skipping = {}  # a forward's token ids, and the rows that it leaves out

    def form_and_ask(runner, contents):
        needs_all = runner.input_batch.num_prompt_logprobs.keys() & contents.req_ids
        batch = form(runner, contents)
        if contents.req_ids and not needs_all:
            skipping[id(batch.token_ids[0])] = len(contents.token_ids[0]) - 1
        return batch

    def execute_some_rows(runner, token_ids, *args, **kwargs):
        output, *rest = execute(runner, token_ids, *args, **kwargs)
        output = output.clone()
        output[0, : skipping.pop(id(token_ids), 0)] = 0
        return output, *rest

    runner_class._form_prefill_batch = form_and_ask
    runner_class._execute_model_generic = execute_some_rows


def with_no_row_for_a_chunk_in_mid_prompt():
    """Structured output no longer makes the runner sample such a chunk."""
    runner_class = _runner_module().HPUModelRunner
    _edit(runner_class, "_extract_prefill_batch_contents", " or self.use_structured_output", "")


def with_pipeline_stages():
    """A stage before the last sends each forward's output on, and samples nothing."""
    from vllm.distributed.parallel_state import get_pp_group
    from vllm.sequence import IntermediateTensors

    module = _runner_module()
    adapter, runner_class = module.HpuModelAdapter, module.HPUModelRunner
    forward, sample = adapter.forward, runner_class.sample_tokens
    execute = runner_class._execute_model_generic

    class Sent(Exception):
        pass

    def forward_one_stage(model, **inputs):
        stages = get_pp_group()
        if not stages.is_first_rank:
            inputs["intermediate_tensors"] = IntermediateTensors(stages.recv_object(0))
        output = forward(model, **inputs)
        if stages.is_last_rank:
            return output
        stages.send_object({name: it.clone() for name, it in output.tensors.items()}, 1)
        raise Sent

    def execute_one_stage(runner, *args, **kwargs):
        try:
            return execute(runner, *args, **kwargs)
        except Sent:
            return None

    @torch.inference_mode()
    def sample_on_the_last_stage(runner, grammar_output):
        if get_pp_group().is_last_rank:
            return sample(runner, grammar_output)
        step, runner.scheduler_output = runner.scheduler_output, None
        if step is None:
            return None
        runner._ensure_decodes_first(step)
        module.ensure_multi_token_decodes_last(runner.input_batch, step.num_scheduled_tokens)
        kinds = runner._get_prompts_and_decodes(step)
        counts = len(kinds.prompt_req_ids), len(kinds.decode_req_ids)
        (prefills, _), (decodes, _) = runner._prepare_inputs(step, *counts, False)
        names = ("token_ids", "position_ids", "attn_metadata", "logits_indices")
        forwards = [*zip(*(getattr(prefills, name) for name in names), strict=True)] * (
            counts[0] > 0
        )
        forwards += [[getattr(decodes, name) for name in names]] if counts[1] else []
        for inputs in forwards:
            runner._execute_model_generic(*inputs, runner.kv_caches, None, None)
        return None

    adapter.forward = forward_one_stage
    runner_class._execute_model_generic = execute_one_stage
    runner_class.sample_tokens = sample_on_the_last_stage
