"""Faults in how the runner samples, which scored and unscored requests cause for each other."""

import inspect
from typing import Any
from weakref import WeakSet

from ..patching.fault import PULLS, Fault
from ..patching.hooks import Call, shadowed
from ..patching.seams import (
    BATCH,
    BATCH_MODULE,
    RUNNER,
    RUNNER_MODULE,
    SAMPLING_PARAMS,
    Runner,
)

# The sampler gives a row the options of another request, in five ways. Which request suffers
# depends on the order and size of the batch, and scoring changes both.
WRONG_ROW = Fault(
    "options_on_the_wrong_row",
    "a request may sample with another's options, and `bad_words` may stop the engine",
    {
        RUNNER: "use_structured_output",
        BATCH: """allowed_token_ids_mask_cpu_tensor bad_words_token_ids req_id_to_index
            refresh_sampling_metadata()""",
        f"{BATCH_MODULE}:CachedRequestState": "req_id sampling_params",
        SAMPLING_PARAMS: "allowed_token_ids",
        f"{BATCH_MODULE}:SamplingMetadata": "bad_words_token_ids generators",
    },
    upstream=f"{PULLS}1917",
)


_swapped: WeakSet[Any] = WeakSet()  # batches whose options have not been uploaded since


# 1. A swap assigns two views of one tensor to each other, so both rows end up the same.
@WRONG_ROW.around(BATCH, "swap_states")
def swap_whole(call: Call, batch: Any, i1: int, i2: int) -> None:
    """Swaps two requests' allowed ids whole."""
    mask = batch.allowed_token_ids_mask_cpu_tensor
    rows = None if mask is None else mask.numpy()[[i2, i1]]  # a copy, on the host
    call()
    if rows is not None:
        mask.numpy()[[i1, i2]] = rows
    _swapped.add(batch)


# 2. A swap also leaves the device's copies of all options in the old order.
@WRONG_ROW.around(RUNNER, "_prepare_inputs")
def upload_options_again(call: Call, runner: Runner) -> Any:
    """Uploads the sampling options again after a swap."""
    if runner.input_batch in _swapped:
        _swapped.discard(runner.input_batch)
        runner.input_batch.refresh_sampling_metadata()
    return call()


# 3. Beside a grammar the logits come in slot order, but the prompts' options come first.
@WRONG_ROW.around(RUNNER, "_prepare_sampling")
def order_options_as_logits(
    call: Call, runner: Runner, batch_changed: bool, request_ids: Any = None
) -> Any:
    """Beside a grammar, lists the sampling options in the order of the logits."""
    if not (runner.use_structured_output and request_ids):
        return call()
    return call(request_ids=sorted(request_ids, key=runner.input_batch.req_id_to_index.get))


# 4. Bad words are keyed by slot, not by row. Padding rows repeat the first request, and would
# use up its seeded draws. They get no bad words either: beside drafts, they have no logits.
@WRONG_ROW.around(BATCH, "make_selective_sampling_metadata")
def key_by_row(call: Call, batch: Any, req_id_output_token_ids: Any) -> Any:
    """Gives each row its own bad words and seed, and a padding row none."""
    metadata, words = call(), batch.bad_words_token_ids
    if words or metadata.generators:
        slots = [batch.req_id_to_index[req_id] for req_id, _ in req_id_output_token_ids]
        real = {i: slot for i, slot in enumerate(slots) if not i or slot != slots[0]}
        metadata.bad_words_token_ids = {i: words[s] for i, s in real.items() if s in words}
        metadata.generators = {i: each for i, each in metadata.generators.items() if i in real}
    return metadata


# 5. A request that moves down leaves its allowed ids behind, for the next one in that slot.
@WRONG_ROW.around(BATCH, "add_request")
def clear_allowed_ids(call: Call, batch: Any, request: Any) -> Any:
    """Clears the allowed ids that a slot's last owner left."""
    result, mask = call(), batch.allowed_token_ids_mask_cpu_tensor
    if mask is not None and not request.sampling_params.allowed_token_ids:
        mask.numpy()[batch.req_id_to_index[request.req_id]] = False
    return result


def _raises_without_a_row(runner: Runner) -> bool:
    return bool(runner.speculative_config or runner.lora_config)


# Under sync scheduling, two faults hit a prompt of several chunks. Beside structured output, a
# chunk in mid-prompt returns a token, which ends or corrupts the request. With speculative decoding
# or LoRA, a chunk that samples nothing raises, which stops the engine. The async path samples every
# chunk and throws the early tokens away; this does the same.
EARLY_TOKEN = Fault(
    "token_in_mid_prompt",
    "with drafts, LoRA or structured output, a long prompt may stop the engine",
    {
        RUNNER: "scheduler_output use_async_scheduling _form_prefill_batch(contents)",
        f"{RUNNER_MODULE}:BatchContents": "logits_positions token_ids",
        BATCH: """num_computed_tokens_cpu num_prompt_tokens num_tokens num_tokens_no_spec
            req_id_to_index make_selective_sampling_metadata(req_id_output_token_ids)""",
        f"{BATCH_MODULE}:SamplingMetadata": "generators",
        "vllm.v1.outputs:ModelRunnerOutput": "sampled_token_ids",
    },
    at_risk=lambda model: (
        _raises_without_a_row(model.runner) and not model.runner.use_async_scheduling
    ),
)


@EARLY_TOKEN.around(RUNNER, "sample_tokens")
def sample_every_chunk(call: Call, runner: Runner, grammar_output: Any) -> Any:
    """Under sync scheduling, throws away the token of a chunk in mid-prompt."""
    if runner.use_async_scheduling or runner.scheduler_output is None:
        return call()
    batch, scheduled = runner.input_batch, runner.scheduler_output.num_scheduled_tokens
    unfinished = {
        req_id
        for req_id, slot in batch.req_id_to_index.items()
        if batch.num_computed_tokens_cpu[slot] + scheduled[req_id] < batch.num_prompt_tokens[slot]
    }
    if not unfinished:
        return call()
    needs_a_row = grammar_output is not None or _raises_without_a_row(runner)
    form, select = runner._form_prefill_batch, batch.make_selective_sampling_metadata

    def form_with_a_row_each(contents: Any, *args: Any, **kwargs: Any) -> Any:
        for tokens, rows in zip(contents.token_ids, contents.logits_positions, strict=False):
            if needs_a_row and not rows:
                rows.append(len(tokens) - 1)
        return form(contents, *args, **kwargs)

    def keep_seeds(req_id_output_token_ids: Any, *args: Any, **kwargs: Any) -> Any:
        """A token that is thrown away must not use up a seeded draw."""
        metadata = select(req_id_output_token_ids, *args, **kwargs)
        for row, (req_id, _) in enumerate(req_id_output_token_ids):
            if req_id in unfinished:
                metadata.generators.pop(row, None)
        return metadata

    with (
        shadowed(runner, "_form_prefill_batch", form_with_a_row_each),
        shadowed(batch, "make_selective_sampling_metadata", keep_seeds),
    ):
        output = call()
    # A pipeline stage before the last samples nothing, and may return anything.
    for req_id in unfinished if output and output.sampled_token_ids else ():
        slot = batch.req_id_to_index[req_id]
        if early := len(output.sampled_token_ids[slot]):
            output.sampled_token_ids[slot] = []
            del runner.requests[req_id].output_token_ids[-early:]
            batch.num_tokens_no_spec[slot] -= early
            batch.num_tokens[slot] -= early
    return output


# Under sync scheduling, a chunk in mid-prompt has no row of logits. With tensor parallelism the
# ranks then all-gather an empty tensor, which the device refuses. This projects one row, as for any
# last chunk, and drops it.
EMPTY_GATHER = Fault(
    "empty_all_gather",
    "with tensor parallelism and sync scheduling, a long prompt stops the engine",
    {RUNNER: "use_async_scheduling", "vllm.config.parallel:ParallelConfig": "tensor_parallel_size"},
    at_risk=lambda model: (
        model.runner.parallel_config.tensor_parallel_size > 1
        and not model.runner.use_async_scheduling
    ),
    releases="v0.26.0 and v0.30.0, as operators report from cards",
    is_reproduced=False,
)


@EMPTY_GATHER.around(RUNNER, "_execute_model_generic")
def project_one_row(
    call: Call,
    runner: Runner,
    token_ids: Any,
    position_ids: Any,
    attn_metadata: Any,
    logits_indices: Any,
) -> Any:
    """Projects one row where the ranks would gather none."""
    if runner.parallel_config.tensor_parallel_size == 1 or logits_indices.numel():
        return call()
    match result := call(logits_indices=logits_indices.new_zeros(1)):
        case (output, auxiliary, rows, logits, *more) if logits is not None:
            return output, auxiliary, rows[:0], logits[:0], *more
    return result  # a pipeline stage before the last projects nothing


# The runner hands `logprobs=-1` to the sampler as it is, and cannot read what comes back. vLLM's
# own runners ask for as many as the vocabulary has. A larger k, which a larger --max-logprobs
# allows, makes the sampler raise.
ALL_LOGPROBS = Fault(
    "all_logprobs_stop_the_engine",
    "a request for every logprob of a sampled token, or for more, stops the engine",
    {
        BATCH: "num_logprobs vocab_size",
        f"{BATCH_MODULE}:CachedRequestState": "req_id",
    },
)


@ALL_LOGPROBS.around(BATCH, "add_request")
def ask_for_the_vocabulary(call: Call, batch: Any, request: Any) -> Any:
    """Turns -1, or a k above the vocabulary's size, into that size."""
    slot = call()
    k = batch.num_logprobs.get(request.req_id) or 0
    if k == -1 or k > batch.vocab_size:
        batch.num_logprobs[request.req_id] = batch.vocab_size
    return slot


# In lazy mode, int64 ids that are concatenated and then cast read back corrupt. The sampler does
# that for each token's logprobs, which every `echo` request asks for. This casts first, which gives
# the same result where upstream has mended the fault.
CORRUPT_IDS = Fault(
    "corrupt_ids_in_sampled_logprobs",
    "in lazy mode, a sampled token's logprobs may have corrupt ids, which can stop the API server",
    {
        RUNNER: "sampler",
        f"{RUNNER_MODULE}:Sampler": "gather_logprobs",
    },
    releases="v0.26.0 and v0.30.0, as operators report from cards",
    is_reproduced=False,
    upstream=f"{PULLS}1823",
)


@CORRUPT_IDS.around(RUNNER, "__init__")
def cast_first(call: Call, runner: Runner) -> None:
    """In lazy mode, gives the sampler a `gather_logprobs` that casts before it concatenates."""
    from ...hpu import is_lazy

    call()
    # A release that passes more arguments means something else by the function.
    if len(inspect.signature(runner.sampler.gather_logprobs).parameters) == 3 and is_lazy():
        runner.sampler.gather_logprobs = _gather


def _gather(logprobs: Any, num_logprobs: int, token_ids: Any) -> Any:
    """`logprobs` is [rows, vocabulary]. Column 0 of the result is each row's sampled token."""
    import torch
    from vllm.v1.outputs import LogprobsTensors

    ids = token_ids[:, None]
    scores = logprobs.gather(-1, ids)
    ranks, ids = (logprobs >= scores).sum(-1), ids.int()
    if num_logprobs:
        # On Gaudi `topk` sorts the whole row, which the best token alone does not need.
        top = logprobs.topk(num_logprobs) if num_logprobs > 1 else logprobs.max(-1, keepdim=True)
        ids, scores = torch.cat((ids, top[1].int()), 1), torch.cat((scores, top[0]), 1)
    return LogprobsTensors(ids, scores, ranks)
