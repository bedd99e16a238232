"""Requests that stop an engine with speculative decoding."""

import ast
from typing import Any
from weakref import WeakSet

from ..patching.drift import source_of
from ..patching.fault import Fault
from ..patching.hooks import Call
from ..patching.seams import (
    INPUTS,
    REQUEST,
    RUNNER_MODULE,
    SAMPLING_PARAMS,
    SCHEDULER,
    Request,
    Scheduler,
    Step,
)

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


# The runner verifies drafts only if every request in the step samples greedily, with no options.
# Otherwise it raises, even for a request that is only prefilled. So the steps carry no drafts while
# a scored request with such options is in the engine.
DRAFTS = Fault(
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
    at_risk=lambda model: bool(model.runner.speculative_config),
    reaches=lambda request, found: _is_unfit(request),
    for_scheduler=lambda scheduler: _Unfit(scheduler) if scheduler.num_spec_tokens else None,
)


@DRAFTS.around(SCHEDULER, "add_request")
def note_an_unfit_request(call: Call, state: _Unfit, request: Request) -> Any:
    """With speculative decoding, notes a scored request that cannot go beside drafts."""
    if state.scheduler.score_keeper.scoring_params_of(request) and _is_unfit(request):
        state.requests.add(request)
    return call()


@DRAFTS.around(SCHEDULER, "schedule")
def hold_drafts(call: Call, state: _Unfit) -> Step:
    """Schedules no drafts while such a request is in the engine."""
    scheduler, drafts = state.scheduler, state.scheduler.num_spec_tokens
    if all(request.is_finished() for request in state.requests):
        return call()
    for request in scheduler.running:
        request.spec_token_ids = []
    scheduler.num_spec_tokens = 0  # or vLLM pads a prompt that has one token left with drafts
    try:
        return call()
    finally:
        scheduler.num_spec_tokens = drafts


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


def _drafter_lacks_metadata() -> bool:
    """True only if the runner's code proves it, since a refusal would harm a runner that serves.

    The proof is that `sample_tokens` sets `sampling_metadata` only where there is no grammar.
    """
    tree = ast.parse(source_of(RUNNER_MODULE).read_bytes())
    members = (node for it in tree.body if isinstance(it, ast.ClassDef) for node in it.body)
    methods = [x for x in members if isinstance(x, ast.FunctionDef) and x.name == "sample_tokens"]
    without_a_grammar = [
        statement
        for method in methods
        for node in ast.walk(method)
        if isinstance(node, ast.If) and ast.unparse(node.test) == "self.use_structured_output"
        for statement in node.orelse
    ]
    return _bindings(methods) == _bindings(without_a_grammar) != set()


def _bindings(roots: list[Any]) -> set[ast.Name]:
    names = (node for root in roots for node in ast.walk(root) if isinstance(node, ast.Name))
    return {x for x in names if x.id == "sampling_metadata" and isinstance(x.ctx, ast.Store)}


# With speculative decoding, any step that applies a grammar raises, which stops the engine. That
# step's path binds its sampling metadata to another name than the drafter reads. So a scored
# request with a grammar is refused.
GRAMMAR = Fault(
    "grammar_stops_speculation",
    "with speculative decoding, a scored request with a grammar stops the engine",
    {INPUTS: "vllm_config", SAMPLING_PARAMS: "structured_outputs"},
    is_needed=_drafter_lacks_metadata,
    at_risk=lambda model: bool(model.runner.speculative_config),
    reaches=lambda request, found: bool(request.sampling_params.structured_outputs),
)


@GRAMMAR.around(INPUTS, "process_inputs")
def refuse_a_grammar(call: Call, processor: Any) -> Any:
    """With speculative decoding, refuses a scored request that has a grammar."""
    from ..core.refusal import Refusal
    from ..wire.extra_args import scoring_params_of

    request = call()
    params, vocab_size = request.sampling_params, processor.model_config.get_vocab_size()
    is_scored = scoring_params_of(params, vocab_size)
    if is_scored and params.structured_outputs and processor.vllm_config.speculative_config:
        raise Refusal(
            "vllm-gaudi cannot apply structured_outputs (or response_format, or a forced "
            "tool_choice) on a server with speculative decoding.",
            request=request,
        )
    return request
