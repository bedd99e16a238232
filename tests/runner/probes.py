"""Looks into an engine, or breaks it on purpose. All of this runs in the engine's process."""

import contextlib
import inspect
import os
import runpy
import sys

import torch

from tests.runner.environment import ROOT, examples
from tests.runner.events import play
from tests.support.recorder import Recorder
from tests.support.sabotage import Sabotage
from vllm_gaudi_logprobs.plugin.core.feature import CORE
from vllm_gaudi_logprobs.plugin.install import FAULTS
from vllm_gaudi_logprobs.plugin.patching import drift, seams
from vllm_gaudi_logprobs.plugin.patching.hooks import wrap

_start_up = None


def runner_of(llm):
    return llm.llm_engine.model_executor.driver_worker.worker.model_runner


def record_start_up():
    from vllm_gaudi.v1.worker.hpu_model_runner import HPUModelRunner

    def mark_and_warm_up(runner):
        _mark_host_tensors(runner)
        warm_up(runner)

    global _start_up
    warm_up, HPUModelRunner.warmup_model = HPUModelRunner.warmup_model, mark_and_warm_up
    _start_up = Recorder().__enter__()


def start_up_record(llm):
    _start_up.__exit__(None, None, None)
    return set(_start_up.ops), _start_up.breaches


def play_recorded(llm, events):
    _mark_host_tensors(runner_of(llm))
    with Recorder() as recorder:
        done = play(llm, events)
    return done, set(recorder.ops), recorder.transfers, recorder.breaches


def play_recorded_in_the_workers(llm, events):
    """The first rank's ops and transfers, and its breaches."""
    start_recording(llm)
    play(llm, events)
    return read_record(llm)


def start_recording(llm):
    llm.collective_rpc(_start_recording)


def read_record(llm):
    return llm.collective_rpc(_read_record)[0]


def _start_recording(worker):
    _mark_host_tensors(worker.model_runner)
    worker.recorder = Recorder().__enter__()


def _read_record(worker):
    return worker.recorder.ops + worker.recorder.transfers, worker.recorder.breaches


def _mark_host_tensors(runner):
    """The recorder cannot tell that the runner keeps these on the host."""

    def on_host(tensor):
        if tensor is not None:
            tensor._on_host = True
        return tensor

    on_host(runner.input_ids_cpu)
    on_host(runner.input_batch.allowed_token_ids_mask_cpu_tensor)
    for name in ("_make_attn_bias", "prepare_mamba_state_idxs"):
        wrap(type(runner), name, lambda call: on_host(call()))


def play_counting_head_rows(llm, events):
    """Rows of each `lm_head` pass that is for prompt logprobs, on the stock runner too."""
    runner, rows, sampling = runner_of(llm), [], []
    processor = runner.get_model().logits_processor

    def note(module, args):
        rows.append(len(args[1]))

    forward = runner._execute_model_generic

    def noting_sampled(*args, **kwargs):
        sampling.append(len(rows))  # a forward's first pass is for the sampled token
        return forward(*args, **kwargs)

    with (
        processor.register_forward_pre_hook(note),
        _set(runner, _execute_model_generic=noting_sampled),
    ):
        done = play(llm, events)
    return done, [count for index, count in enumerate(rows) if index not in sampling]


def play_with_bad_output(llm, fault, marker, events):
    """Forwards that hold the token `marker` return NaN in its row, or an unknown shape."""

    def spoil(module, args, kwargs, output):
        marked = (kwargs["input_ids"] == marker).reshape(*output.shape[:-1], 1)
        if fault == "nan":
            return output.masked_fill(marked, float("nan"))
        return output[None] if marked.any() else output

    with runner_of(llm).get_model().register_forward_hook(spoil, with_kwargs=True):
        return play(llm, events)


def play_with_nan_embedding(llm, marker, events):
    """The token's NaN spreads through attention into the KV blocks of its whole chunk."""

    def spoil(module, args, output):
        return output.masked_fill((args[0] == marker)[..., None], float("nan"))

    with runner_of(llm).get_model().model.embed_tokens.register_forward_hook(spoil):
        done = play(llm, events)
    return done


def play_with_spoiling_decodes(llm, events):
    """Each decode overwrites its request's first KV block, as an unknown fault might."""
    runner = runner_of(llm)
    execute = runner._execute_model_generic

    def spoiling(token_ids, positions, metadata, *args, **kwargs):
        for req_id in () if metadata.is_prompt else runner.input_batch.req_id_to_index:
            first = runner.requests[req_id].block_ids[0][0] * 128
            for layer in runner.kv_caches:
                layer[1][first : first + 128] = 3
        return execute(token_ids, positions, metadata, *args, **kwargs)

    with _set(runner, _execute_model_generic=spoiling):
        return play(llm, events)


def play_with_padding_prefills(llm, events):
    """As on a data-parallel rank whose peer has one more prefill forward in each step."""
    runner = runner_of(llm)
    extract = runner._extract_prefill_batch_contents
    with _set(runner, _extract_prefill_batch_contents=lambda *args: (extract(*args)[0], 1)):
        return play(llm, events)


def play_noting_gathers(llm, events):
    """The widths of what the plugin all-gathers on the first rank."""
    llm.collective_rpc(_note_gathers)
    return play(llm, events), llm.collective_rpc(lambda worker: worker.gathered)[0]


def _note_gathers(worker):
    from vllm.distributed import get_tp_group

    group, worker.gathered = get_tp_group(), set()

    def all_gather(tensor, dim=-1):
        if len(tensor) >= 128:  # fewer rows are for sampled tokens
            worker.gathered.add(tensor.shape[-1])
        return type(group).all_gather(group, tensor, dim)

    group.all_gather = all_gather


def play_sabotaged(llm, rank, call, events):
    """That rank's device call of this number fails late. Also returns how many it made."""
    llm.collective_rpc(_sabotage, args=(rank, call))
    try:
        done = play(llm, events)
    finally:
        calls = llm.collective_rpc(_end_sabotage)[rank]
    return done, calls


def _sabotage(worker, rank, call):
    faults = sys.modules["habana_frameworks.torch.faults"]
    worker.sabotage = Sabotage(faults, call if worker.rank == rank else None).__enter__()


def _end_sabotage(worker):
    worker.sabotage.__exit__(None, None, None)
    return worker.sabotage.calls


def break_the_last_ranks_head_once(llm):
    llm.collective_rpc(_break_head_once)


def _break_head_once(worker):
    from vllm.distributed import get_tp_group

    head = worker.model_runner.get_model().lm_head
    method = getattr(head, "base_layer", head).quant_method

    def apply(layer, hidden, **options):
        if len(hidden) >= 128:  # fewer rows are for sampled tokens
            del method.apply
            raise RuntimeError("out of device memory")
        return type(method).apply(method, layer, hidden, **options)

    if get_tp_group().is_last_rank:
        method.apply = apply


@contextlib.contextmanager
def _set(target, **attributes):
    vars(target).update(attributes)
    try:
        yield
    finally:
        for name in attributes:
            delattr(target, name)


def follow_the_offline_recipe(llm, token_ids):
    names = {"llm": llm, "token_ids": token_ids}
    exec(examples("arrays.md")[-1], names)
    return names["ids"], names["scores"]


def signatures(llm):
    """The parameter names of the seams in the stock runner, and in the engine tier's double."""
    stock = type(runner_of(llm)).__base__
    path = ROOT / "tests/engine/double/vllm_gaudi/v1/worker/hpu_model_runner.py"
    return [
        {
            name: list(inspect.signature(getattr(owner, name)).parameters)
            for name, parameters in drift.members(CORE.seams[seams.RUNNER]).items()
            if parameters is not None
        }
        for owner in (stock, runpy.run_path(str(path))["HPUModelRunner"])
    ]


def compiled_graphs(llm):
    """How many graphs Dynamo has made of the fused reduction."""
    return sum(code.co_name == "fused" for code in _dynamo_outputs())


def _dynamo_outputs():
    from torch._dynamo.convert_frame import output_codes

    return [ref() for ref in output_codes.seen if ref()]


def blank_new_buffers():
    """Stock's uninitialised rows could otherwise be right by luck, in memory that is used again."""
    from vllm.v1.outputs import LogprobsTensors

    empty = LogprobsTensors.empty_cpu
    LogprobsTensors.empty_cpu = lambda *shape: LogprobsTensors(
        *(t.zero_() for t in empty(*shape)[:3])
    )


def accept(llm, fault):
    """What ACCEPT_FAULTS does in the engine core. It saves starting another engine."""
    llm.llm_engine.engine_core.engine_core.scheduler.score_keeper.workers._refusing_faults.pop(
        FAULTS[fault]
    )


def compile_the_layers(llm):
    """As the runner does by default. Its sampler and our scorer would take most of the time."""
    from vllm_gaudi.utils import HPUCompileConfig

    os.environ.pop("TORCHDYNAMO_DISABLE", None)
    torch._dynamo.config.disable = False
    runner = runner_of(llm)
    runner.compile_config, runner.regional_compilation_layers_list = HPUCompileConfig(), []
    runner._regional_compilation(runner.model)


def count_graphs(llm):
    return torch._dynamo.utils.counters["stats"]["unique_graphs"]
