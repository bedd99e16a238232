"""The runner verifies drafts only if every request in the step samples greedily, with no options.

Otherwise it raises, even for a request that is only prefilled. So the steps carry no drafts while
a scored request with such options is in the engine.
"""

import ast
from typing import Any
from weakref import WeakSet

from ...patching.drift import source_of
from ...patching.hooks import Call
from ...patching.seams import (
    REQUEST,
    SAMPLING_PARAMS,
    SCHEDULER,
    Request,
    Scheduler,
    Step,
)
from .. import Fault

_VERIFIER_MODULE = "vllm_gaudi.v1.sample.hpu_rejection_sampler"


class _Unfit:
    def __init__(self, scheduler: Scheduler) -> None:
        self.scheduler, self.requests = scheduler, WeakSet[Request]()


def _is_greedy_only() -> bool:
    """A verifier cannot sample at random without reading a temperature."""
    tree = ast.parse(source_of(_VERIFIER_MODULE).read_bytes())
    checks = [node for node in ast.walk(tree) if isinstance(node, ast.Assert)]
    reads = {node.attr for node in ast.walk(tree) if isinstance(node, ast.Attribute)}
    return "temperature" not in reads or any("all_greedy" in ast.unparse(x.test) for x in checks)


FAULT = Fault(
    "drafts_stop_on_sampling_options",
    "with speculative decoding, a scored request that is not plainly greedy may stop the engine",
    {
        SCHEDULER: "num_spec_tokens running",
        REQUEST: "max_tokens num_prompt_tokens spec_token_ids is_finished()",
        SAMPLING_PARAMS: """bad_words frequency_penalty logprobs presence_penalty repetition_penalty
            temperature""",
        _VERIFIER_MODULE: "rejection_sample",
    },
    is_needed=_is_greedy_only,
    for_scheduler=lambda scheduler: _Unfit(scheduler) if scheduler.num_spec_tokens else None,
)


@FAULT.around(SCHEDULER, "add_request")
def note(call: Call, state: _Unfit, request: Request) -> Any:
    """With speculative decoding, notes a scored request that cannot go beside drafts."""
    if state.scheduler.score_keeper.scoring_params_of(request) and _is_unfit(request):
        state.requests.add(request)
    return call()


@FAULT.around(SCHEDULER, "schedule")
def hold_drafts(call: Call, state: _Unfit) -> Step:
    """Schedules no drafts while such a request is in the engine."""
    scheduler, drafts = state.scheduler, state.scheduler.num_spec_tokens
    if all(request.is_finished() for request in state.requests):
        return call()
    for request in scheduler.running:
        request.spec_token_ids = []
    scheduler.num_spec_tokens = 0  # or vLLM pads a prompt that has one token left with drafts
    step = call()
    scheduler.num_spec_tokens = drafts
    return step


def _is_unfit(request: Request) -> bool:
    params = request.sampling_params
    has_penalty = params.frequency_penalty or params.presence_penalty
    return bool(
        params.temperature
        or params.allowed_token_ids
        or has_penalty
        or params.repetition_penalty != 1
        or request.num_prompt_tokens == 1
        or params.logprobs is not None  # the verifier would index device logits with host ids
        or (request.max_tokens > 1 and params.bad_words)
    )
