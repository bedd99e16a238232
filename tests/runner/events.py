"""Things that happen to an engine, run in its process. Each maker returns a picklable event."""

import functools
import time
from unittest import mock

from tests.support.arrays import sampling_options
from tests.support.schedules import resize_cache


class Done(dict):
    """Final outputs by request id."""

    def __init__(self):
        self.schedule = []  # for each step, {request id: (first position, tokens)}
        self.preempted = []  # for want of KV blocks
        self.pauses = []  # for each, how many steps came before it
        self.forced = []  # preempted by a cache reset


def scheduler_of(llm):
    return llm.llm_engine.engine_core.engine_core.scheduler


def play(llm, events):
    scheduler, done = scheduler_of(llm), Done()
    schedule = scheduler.schedule

    def noting(*args):
        running, budget = list(scheduler.running), scheduler.max_num_scheduled_tokens
        chunk = scheduler.scheduler_config.long_prefill_token_threshold
        if chunk and sum(scheduler.get_request_counts()) == 1:
            # vLLM 0.33 ignores the chunk limit for a lone request, but not the step's.
            scheduler.max_num_scheduled_tokens = min(budget, chunk)
        step = schedule(*args)
        scheduler.max_num_scheduled_tokens = budget
        done.preempted += [r.request_id for r in running if r not in scheduler.running]
        done.schedule.append(
            {
                req_id: (scheduler.requests[req_id].num_computed_tokens - tokens, tokens)
                for req_id, tokens in step.num_scheduled_tokens.items()
            }
        )
        return step

    scheduler.schedule = noting
    try:
        for event in events:
            event(llm, done)
        deadline = time.monotonic() + 120
        while llm.llm_engine.has_unfinished_requests():
            assert time.monotonic() < deadline, "a request never ends"
            _step(llm, done)
        for _ in range(3):  # the workers hear of a request's end in a later step
            _step(llm, done)
    finally:
        scheduler.schedule = schedule
        scheduler.scheduler_config.long_prefill_token_threshold = 0
    keeper = getattr(scheduler, "score_keeper", None)  # stock has none
    assert not (keeper and keeper.pending), "a buffer outlived its request"
    return done


def _step(llm, done):
    done.update({output.request_id: output for output in llm.llm_engine.step() if output.finished})


def _happen(name, args, kwargs, llm, done):
    globals()[name].__wrapped__(llm, done, *args, **kwargs)


def _event(function):
    @functools.wraps(function)
    def make(*args, **kwargs):
        return functools.partial(_happen, function.__name__, args, kwargs)

    return make


@_event
def add(llm, done, req_id, prompt, k, lora=None, priority=0, **params):
    """`k` may be a `ScoringParams`, which is then sent as the array route sends it."""
    from vllm import SamplingParams
    from vllm.sampling_params import RequestOutputKind

    defaults = {"max_tokens": 2, "temperature": 0, "ignore_eos": True}
    params = SamplingParams(
        output_kind=RequestOutputKind.FINAL_ONLY, **defaults | params | sampling_options(k)
    )
    inputs = {"prompt_token_ids": prompt}
    llm.llm_engine.add_request(req_id, inputs, params, lora_request=lora, priority=priority)


@_event
def steps(llm, done, count):
    for _ in range(count):
        _step(llm, done)


@_event
def abort(llm, done, req_id):
    llm.llm_engine.abort_request([req_id])


@_event
def limit_chunks(llm, done, tokens):
    """The most that one request gets in a step; 0 for no limit."""
    scheduler_of(llm).scheduler_config.long_prefill_token_threshold = tokens


@_event
def cut_at(llm, done, req_id, ends):
    """Runs a lone request's prompt in chunks that end at these positions."""
    scheduler = scheduler_of(llm)
    request = scheduler.requests[req_id]
    for end in ends:
        while (left := end - request.num_computed_tokens) > 0:
            scheduler.scheduler_config.long_prefill_token_threshold = left
            _step(llm, done)
    scheduler.scheduler_config.long_prefill_token_threshold = 0


@_event
def limit_steps(llm, done, tokens):
    scheduler_of(llm).max_num_scheduled_tokens = tokens


@_event
def limit_score_cache(llm, done, size):
    resize_cache(scheduler_of(llm), size)


@_event
def preempt(llm, done):
    """The KV cache is full for one step, so the scheduler preempts what is running."""
    manager = scheduler_of(llm).kv_cache_manager
    with mock.patch.object(manager, "allocate_slots", lambda *args, **kwargs: None):
        _step(llm, done)


@_event
def dummy_step(llm, done):
    """What an idle data-parallel rank runs."""
    llm.collective_rpc("execute_dummy_batch")


@_event
def reset(llm, done):
    """Preempts what is running, and resumes it in the very next step."""
    done.forced += [request.request_id for request in scheduler_of(llm).running]
    assert llm.reset_prefix_cache(reset_running_requests=True)


@_event
def sleep(llm, done):
    done.forced += [request.request_id for request in scheduler_of(llm).running]
    llm.sleep(mode="keep")
    llm.wake_up()


@_event
def scale_the_head(llm, done, factor):
    """New weights, as in RL training."""
    llm.apply_model(lambda model: model.lm_head.weight.data.mul_(factor).shape)


def flip_weights(model):
    """New weights that change the second layer's KV cache. Doing it again undoes it."""
    for name, weight in model.named_parameters():
        if "layers.0.mlp.down_proj" in name:
            weight.data.neg_()


@_event
def pause_for_new_weights(llm, done):
    """As RL trainers do it: requests and caches are kept, and the weights come by another way."""
    core = llm.llm_engine.engine_core.engine_core
    core.pause_scheduler("keep", clear_cache=False)
    core.model_executor.collective_rpc("apply_model", args=(flip_weights,))
    core.resume_scheduler()
    done.pauses.append(len(done.schedule))


@_event
def send_new_weights(llm, done):
    llm.apply_model(flip_weights)


@_event
def soil_kv_cache(llm, done):
    """So that even one slot shows if it is read before it is written."""

    def fill(worker):
        for layer in worker.model_runner.kv_caches:
            for part in layer[:2]:
                part.data.fill_(30)

    llm.collective_rpc(fill)


@_event
def until_decoding(llm, done, req_id):
    """A grammar compiles in the background, so its request starts after any number of steps."""
    while not scheduler_of(llm).requests[req_id].num_output_tokens:
        _step(llm, done)
