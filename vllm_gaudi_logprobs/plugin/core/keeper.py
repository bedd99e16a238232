"""The one owner of the scheduler's side: pending scores, steps in flight, and reuse.

The runner cannot do this: it has no error channel, does not see reused rows, and cannot know when
the scheduler will discard a token. A method that takes `call` is a hook on upstream's method of the
same name.
"""

from typing import Any, NamedTuple
from weakref import WeakKeyDictionary

from vllm.v1.engine import EngineCoreOutput
from vllm.v1.request import RequestStatus

from ... import settings
from ...scoring.accumulator import Accumulator, ChunkResult
from ...scoring.failure import Failure
from ...scoring.layout import Chunk
from ...scoring.params import ScoringParams
from ..patching import compat
from ..patching.hooks import Call
from ..patching.seams import Request, Scheduler, Step
from ..reuse import eligibility
from ..reuse.salts import new_salt, salted
from ..reuse.sharing import Reuse
from ..wire.extra_args import is_prefilled_elsewhere, scoring_params_of
from ..wire.reuse_state import ReuseState
from ..wire.status import EngineStatus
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
        self.pending: WeakKeyDictionary[Request, Accumulator] = WeakKeyDictionary()
        self._in_flight: dict[int, dict[str, _Scheduled]] = {}  # by the step's id
        self._refused: list[tuple[int, Any]] = []  # a client's index, and the output for it
        self.workers = Workers()
        self.reuse_state = eligibility.decide(scheduler)
        self.reuse = Reuse(scheduler) if self.reuse_state is ReuseState.ON else None

    def scoring_params_of(self, request: Request) -> ScoringParams | None:
        vocab_size = self._scheduler.vllm_config.model_config.get_vocab_size()
        return scoring_params_of(request.sampling_params, vocab_size)

    def status(self, executor: Any) -> EngineStatus:
        self.workers.ask_once(executor)
        self._end_reuse_at_an_obstacle()
        model = self.workers.status
        return EngineStatus(
            scorer=model["scorer"] if model else None,
            cache_bytes=self.reuse.cache.nbytes if self.reuse else 0,
            reuse=self.reuse_state.label,
            known_faults=self.workers.accepted_faults,
            attention_checks=model["attention_checks"] if model else {},
            quantization=model["quantization"] if model else [],
        )

    def add_request(self, call: Call, request: Request) -> Any:
        """Starts a scored request's accumulator, or ends the request if it cannot be scored."""
        self._end_reuse_at_an_obstacle()
        if scoring := self.scoring_params_of(request):
            prompt, limit = request.prompt_token_ids or [], settings.load().max_host_mb
            self.pending[request] = Accumulator(prompt, scoring, limit)
            compat.allow_cache_hit(request, False)  # a hit would leave rows uncomputed
            may_be_hybrid = self.reuse_state in (ReuseState.MODEL, ReuseState.DRIFT)
            if may_be_hybrid and self._scheduler.connector is not None:
                # Behind a connector, vLLM gives a hybrid model its hit whatever the request allows.
                request.block_hashes[:] = salted(request.block_hashes, new_salt())
        if self.reuse:
            self.reuse.on_add(request, self.pending.get(request))
        result = call()
        if scoring and (cause := self._why_unscorable(request)):
            output = EngineCoreOutput(request.request_id, [])
            delivery.fail(self._scheduler, request, self.pending.pop(request), output, cause)
            self._refused.append((request.client_index, output))  # the next step sends it
        return result

    def get_num_new_matched_tokens(self, call: Call, request: Request) -> Any:
        """Has a scored prompt computed here, since a connector has no scores."""
        matched, is_async = call()  # even if we discard its hit, since it records each lookup
        must_compute = request in self.pending and not is_prefilled_elsewhere(request)
        return (0, False) if matched and must_compute else (matched, is_async)

    def schedule(self, call: Call) -> Step:
        """Notes which chunks of scored prompts a step has."""
        step = call()
        scored = self._in_flight[id(step)] = {}
        for req_id, length in step.num_scheduled_tokens.items() if self.pending else ():
            if accumulator := self.pending.get(request := self._scheduler.requests[req_id]):
                start = request.num_computed_tokens - length  # the step is already counted
                chunk = Chunk(req_id, accumulator.prompt, accumulator.scoring, start, length)
                scored[req_id] = _Scheduled(request, chunk, request.num_preemptions)
        return step

    def update_from_output(
        self, call: Call, scheduler_output: Step, model_runner_output: Any
    ) -> Any:
        """Gathers a step's rows, and sends each result with its request's first token."""
        scored = self._in_flight.pop(id(scheduler_output), {})
        if results := model_runner_output.prompt_logprobs_dict:
            model_runner_output.prompt_logprobs_dict = {}
        for req_id, scheduled in scored.items():
            self._gather(scheduled, (results or {}).get(req_id))
        batches = call()  # the outputs for each client; this frees the KV blocks of those that end
        for batch in batches.values() if scored else ():
            for output in batch.outputs:
                if output.new_token_ids and output.request_id in scored:
                    self._deliver(scored[output.request_id].request, output)
        while self._refused:
            delivery.send(batches, *self._refused.pop(0))
        return batches

    def _end_reuse_at_an_obstacle(self) -> None:
        """The workers report before the first scored request, so nothing has been shared yet."""
        if self.reuse and (label := self.workers.reuse_obstacle):
            self.reuse, self.reuse_state = None, ReuseState[label.upper()]
            eligibility.announce(self.reuse_state)

    def _why_unscorable(self, request: Request) -> Failure | str | None:
        """A worker that has sent no status would score with stock's path, or unsearched."""
        return self.workers.refusal_of(request) if self.workers.status else Failure.NO_RESULT

    def _gather(self, scheduled: _Scheduled, chunk_result: object) -> None:
        """At the prompt's end, its rows decide what becomes of its KV blocks."""
        request, chunk, preemptions = scheduled
        if (accumulator := self.pending.get(request)) is None:  # delivered since it was scheduled
            return
        if not isinstance(chunk_result, ChunkResult):
            chunk_result = ChunkResult(failure=Failure.NO_RESULT)
        accumulator.write(chunk.positions, chunk_result)
        has_blocks = request.status == RequestStatus.RUNNING
        if not (has_blocks and request.num_preemptions == preemptions):
            return
        if chunk.start + chunk.length < len(accumulator.prompt):
            if self.reuse:
                self.reuse.on_chunk(request, chunk, chunk_result)
            return
        result, manager = accumulator.read(), self._scheduler.kv_cache_manager
        if isinstance(result, Failure):  # one of its blocks may be the cause
            for block_ids in manager.get_block_ids(request.request_id):
                manager.evict_blocks(set(block_ids))
        if self.reuse:
            self.reuse.on_result(request, result)

    def _deliver(self, request: Request, output: Any) -> None:
        if (accumulator := self.pending.pop(request, None)) is None:
            return
        if cause := self._why_unscorable(request):  # some faults reach only a preempted request
            delivery.fail(self._scheduler, request, accumulator, output, cause)
        else:
            delivery.deliver(self._scheduler, request, accumulator, output)
