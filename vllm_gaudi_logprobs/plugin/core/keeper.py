"""The one owner of the scheduler's side: pending scores, steps in flight, and reuse.

The runner cannot do this: it has no error channel, does not see reused rows, and cannot know when
the scheduler will discard a token.
"""

from typing import Any, NamedTuple
from weakref import WeakKeyDictionary

from vllm.v1.request import RequestStatus

from ...scoring.accumulator import ChunkResult
from ...scoring.failure import Failure
from ...scoring.layout import Chunk
from ...scoring.params import ScoringParams
from ..patching import compat
from ..patching.seams import Request, Scheduler, Step
from ..reuse import eligibility
from ..reuse.pending import PendingScores
from ..reuse.salts import new_space, rehash
from ..reuse.sharing import Reuse
from ..wire.extra_args import is_prefilled_elsewhere, scoring_params_of
from ..wire.reuse_state import ReuseState
from . import delivery
from .workers import Workers


class _Scheduled(NamedTuple):
    request: Request
    chunk: Chunk
    preemptions: int  # so far; after another, the request no longer has this step's KV blocks


class ScoreKeeper:
    def __init__(self, scheduler: Scheduler) -> None:
        self._scheduler = scheduler
        # An entry ends at delivery, or with its request, however that ends.
        self.pending: WeakKeyDictionary[Request, PendingScores] = WeakKeyDictionary()
        self._in_flight: dict[int, dict[str, _Scheduled]] = {}  # by the step's id
        self._refused: list[tuple[int, Any]] = []  # a client's index, and the output for it
        self.workers = Workers()
        self.reuse_state = eligibility.decide(scheduler)
        self.reuse = Reuse(scheduler) if self.reuse_state is ReuseState.ON else None

    def scoring_params_of(self, request: Request) -> ScoringParams | None:
        vocab_size = self._scheduler.vllm_config.model_config.get_vocab_size()
        return scoring_params_of(request.sampling_params, vocab_size)

    def on_add(self, request: Request) -> None:
        if scoring := self.scoring_params_of(request):
            self.pending[request] = PendingScores(request.prompt_token_ids or [], scoring)
            compat.allow_cache_hit(request, False)  # a hit would leave rows uncomputed
            may_be_hybrid = self.reuse_state in (ReuseState.MODEL, ReuseState.DRIFT)
            if may_be_hybrid and self._scheduler.connector is not None:
                # Behind a connector, vLLM gives a hybrid model its hit whatever the request allows.
                rehash(request, new_space())
        if self.reuse:
            self.reuse.on_add(request, self.pending.get(request))

    def refuse_if_reached(self, request: Request) -> None:
        """Ends the request before it runs. The next step, which may be empty, tells its client."""
        if request in self.pending and (why := self.workers.refusal_of(request)):
            output = delivery.refuse(self._scheduler, request, self.pending.pop(request), why)
            self._refused.append((request.client_index, output))

    def must_compute(self, request: Request) -> bool:
        return request in self.pending and not is_prefilled_elsewhere(request)

    def on_step(self, step: Step) -> None:
        scored = self._in_flight[id(step)] = {}
        for req_id, length in step.num_scheduled_tokens.items():
            if pending := self.pending.get(request := self._scheduler.requests[req_id]):
                start = request.num_computed_tokens - length  # the step is already counted
                chunk = Chunk(req_id, pending.prompt, pending.scoring, start, length)
                scored[req_id] = _Scheduled(request, chunk, request.num_preemptions)

    def gather(self, step: Step, runner_output: Any) -> dict[str, Request]:
        """Takes the rows out of a step's output. Returns the step's scored requests."""
        scored = self._in_flight.pop(id(step), {})
        if pieces := runner_output.prompt_logprobs_dict:
            runner_output.prompt_logprobs_dict = {}
        for req_id, scheduled in scored.items():
            self._gather_piece(scheduled, pieces.get(req_id))
        return {req_id: scheduled.request for req_id, scheduled in scored.items()}

    def deliver(self, scored: dict[str, Request], batches: dict[int, Any]) -> None:
        """`batches` has the step's outputs for each client."""
        for batch in batches.values() if scored else ():
            for sent in batch.outputs:
                request = scored.get(sent.request_id) if sent.new_token_ids else None
                if request and (pending := self.pending.pop(request, None)):
                    delivery.deliver(self._scheduler, request, pending, sent)
        while self._refused:
            delivery.send(batches, *self._refused.pop(0))

    def _gather_piece(self, scheduled: _Scheduled, piece: object) -> None:
        """At the prompt's end, its rows decide what becomes of its KV blocks."""
        request, chunk, preemptions = scheduled
        if (pending := self.pending.get(request)) is None:  # delivered since it was scheduled
            return
        piece = piece if isinstance(piece, ChunkResult) else ChunkResult(failure=Failure.NO_RESULT)
        pending.accumulator.write(chunk.positions, piece)
        has_blocks = request.status == RequestStatus.RUNNING
        is_last = chunk.start + chunk.length >= len(pending.prompt)
        if not (is_last and has_blocks and request.num_preemptions == preemptions):
            return
        result, manager = pending.accumulator.read(), self._scheduler.kv_cache_manager
        if isinstance(result, Failure):  # one of its blocks may be the cause
            for block_ids in manager.get_block_ids(request.request_id):
                manager.evict_blocks(set(block_ids))
        if self.reuse:
            self.reuse.on_result(request, result)
