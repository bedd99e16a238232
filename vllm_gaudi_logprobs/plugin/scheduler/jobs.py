"""The requests that are still owed their scores."""

from collections.abc import Sequence
from weakref import WeakKeyDictionary

from ... import settings
from ...scoring.accumulator import Accumulator
from ...scoring.ask import Ask
from ..asks import ask_of
from ..seams import Request, Scheduler


class Job:
    def __init__(self, prompt: Sequence[int], ask: Ask) -> None:
        self.prompt, self.ask = prompt, ask
        self.accumulator = Accumulator(prompt, ask, settings.load().max_host_mb)
        self.is_delivered = False


# A job ends with its request, however that ends. Steps in flight keep it for as long as they need.
jobs: WeakKeyDictionary[Request, Job] = WeakKeyDictionary()


def asked(scheduler: Scheduler, request: Request) -> Ask | None:
    return ask_of(request.sampling_params, scheduler.vllm_config.model_config.get_vocab_size())


def job_of(scheduler: Scheduler, request: Request) -> Job | None:
    """Made when it is first needed, so that a long queue holds no buffers."""
    if request.num_output_tokens:
        return None
    if request not in jobs and (ask := asked(scheduler, request)):
        jobs[request] = Job(request.prompt_token_ids or [], ask)
    return jobs.get(request)
