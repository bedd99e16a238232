"""Each result goes out with its request's first token, or an error does."""

from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray
from vllm.v1.engine import EngineCoreOutputs, FinishReason
from vllm.v1.outputs import LogprobsTensors
from vllm.v1.request import RequestStatus

from ...log import report
from ...scoring.accumulator import Accumulator
from ...scoring.failure import Failure
from ...scoring.rows import Rows
from ..patching import compat
from ..patching.seams import Request, Scheduler
from ..wire import extra_args, results


def deliver(scheduler: Scheduler, request: Request, accumulator: Accumulator, output: Any) -> None:
    result = accumulator.read()
    try:
        if isinstance(result, Rows):
            _attach(result, request.sampling_params, output)
            return
    except MemoryError:  # arrays that are not contiguous are copied on their way out
        result = Failure.HOST_MEMORY
    fail(scheduler, request, accumulator, output, result)


def fail(
    scheduler: Scheduler,
    request: Request,
    accumulator: Accumulator,
    output: Any,
    cause: Failure | str,  # a text names the known faults that reach the request
) -> None:
    """Ends the request, and makes `output` say why."""
    if isinstance(cause, str):
        label = extra_args.KNOWN_FAULT
        message = f"The request is refused ({label}), as its scores would be wrong. {cause}"
    else:
        position = accumulator.first_bad_position() if cause is Failure.NAN else None
        where = f" The first bad position is {position}." if position else ""
        if cause is Failure.NAN and (status := scheduler.score_keeper.workers.status):
            where = " ".join([where, *status["nan_remedies"]])
        label, message = cause.label, f"{cause.message}{where}"
        report(
            label, f"request {request.request_id!r} gets no prompt logprobs: {cause.value}{where}"
        )
    scheduler.finish_requests(request.request_id, RequestStatus.FINISHED_ERROR)
    output.new_token_ids = []
    compat.drop_sampled_logprobs(output)
    output.finish_reason, output.stop_reason = FinishReason.ERROR, message
    output.kv_transfer_params = (output.kv_transfer_params or {}) | {extra_args.FAILURE_KEY: label}
    if request.sampling_params.prompt_logprobs is not None:
        targets = accumulator.prompt[accumulator.scoring.start + 1 :]
        output.new_prompt_logprobs_tensors = _tensors(Rows.filler(targets))


def send(batches: dict[int, Any], client: int, output: Any) -> None:
    compat.append_output(batches.setdefault(client, EngineCoreOutputs()), output)


def _attach(rows: Rows, params: Any, output: Any) -> None:
    if params.prompt_logprobs is not None:
        output.new_prompt_logprobs_tensors = _tensors(rows)
    if extra_args.wants_arrays(params):
        output.kv_transfer_params = {extra_args.KEY: results.pack(rows)}
    elif (ids := compat.native_chosen_ids(params)) is not None:
        chosen = rows.chosen[len(rows.chosen) - len(ids) :]
        compat.attach_chosen_scores(output, _tensor(chosen))


def _tensors(rows: Rows) -> Any:
    return LogprobsTensors(_tensor(rows.token_ids), _tensor(rows.scores), _tensor(rows.ranks[:, 0]))


def _tensor(array: NDArray[Any]) -> torch.Tensor:
    tensor = torch.from_numpy(np.ascontiguousarray(array))
    # An empty array, as for a prompt of one token, has strides that vLLM's encoder refuses.
    return tensor if array.size else tensor.new_empty(array.shape)
