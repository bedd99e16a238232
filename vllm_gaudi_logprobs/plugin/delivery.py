"""The scheduler's side: each result goes out with its request's first token, or an error does.

The runner has no error channel, and cannot know when the scheduler will discard a token.
"""

import functools
from typing import Any

from vllm.v1.engine import FinishReason
from vllm.v1.outputs import LogprobsTensors
from vllm.v1.request import RequestStatus

from ..accumulator import Failure, Result
from .steps import skipped_positions, wants_prompt_logprobs


def patch(scheduler_class: Any) -> None:
    add_request, update = scheduler_class.add_request, scheduler_class.update_from_output

    @functools.wraps(add_request)
    def add_uncached(self: Any, request: Any, *args: Any, **kwargs: Any) -> Any:
        # A prefix-cache hit would leave rows uncomputed. Without this attribute, vLLM sees to it.
        if wants_prompt_logprobs(request.sampling_params) and (
            "skip_reading_prefix_cache" in vars(request)
        ):
            request.skip_reading_prefix_cache = True
        return add_request(self, request, *args, **kwargs)

    @functools.wraps(update)
    def update_and_deliver(
        self: Any, scheduler_output: Any, model_runner_output: Any, *args: Any, **kwargs: Any
    ) -> Any:
        owed = {
            req_id: request
            for req_id in scheduler_output.num_scheduled_tokens
            if (request := self.requests.get(req_id)) is not None
            and wants_prompt_logprobs(request.sampling_params)
            and request.num_output_tokens == 0
        }
        # Held back, since the scheduler asserts, and so stops the engine, if it has a result but
        # no token to send. A result dropped here is computed again along with the token.
        if results := model_runner_output.prompt_logprobs_dict:
            model_runner_output.prompt_logprobs_dict = {}
        batches = update(self, scheduler_output, model_runner_output, *args, **kwargs)
        for batch in batches.values() if owed else ():
            for output in batch.outputs:
                if output.new_token_ids and (request := owed.get(output.request_id)) is not None:
                    _deliver(self, request, results.get(output.request_id), output)
        return batches

    scheduler_class.add_request = add_uncached
    scheduler_class.update_from_output = update_and_deliver


def _deliver(scheduler: Any, request: Any, tensors: Any, output: Any) -> None:
    failed = tensors is None or Result(*tensors[:3]).has_nan
    if tensors is None:  # left out, the client would get HTTP 200 and no numbers
        Failure.NO_RESULT.log(request.request_id)
        targets = (request.prompt_token_ids or [])[skipped_positions(request.sampling_params) + 1 :]
        tensors = LogprobsTensors(*Result.failed(targets))
    output.new_prompt_logprobs_tensors = tensors
    if failed:
        scheduler.finish_requests(request.request_id, RequestStatus.FINISHED_ERROR)
        output.new_token_ids, output.new_logprobs = [], None
        output.finish_reason, output.stop_reason = FinishReason.ERROR, None
