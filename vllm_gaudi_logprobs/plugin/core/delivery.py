"""Each result goes out with its request's first token, or an error does."""

from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray
from vllm.v1.engine import EngineCoreOutput, EngineCoreOutputs, FinishReason
from vllm.v1.outputs import LogprobsTensors
from vllm.v1.request import RequestStatus

from ...log import report
from ...scoring.failure import Failure
from ...scoring.rows import Rows
from ..patching import compat
from ..patching.seams import Request, Scheduler
from ..reuse.pending import PendingScores
from ..wire import extra_args, results


def deliver(scheduler: Scheduler, request: Request, pending: PendingScores, output: Any) -> None:
    params, result = request.sampling_params, pending.accumulator.read()
    try:
        if isinstance(result, Rows):
            _attach(result, params, output)
            return
    except MemoryError:  # arrays that are not contiguous are copied on their way out
        result = Failure.HOST_MEMORY
    where = ""
    if result is Failure.NAN:
        where = f" The first bad position is {pending.accumulator.first_bad_position()}."
    why = f"{result.value}{where}"
    report(result.label, f"request {request.request_id!r} gets no prompt logprobs: {why}")
    _fail(scheduler, request, pending, output, result.label, f"{result.message}{where}")


def refuse(scheduler: Scheduler, request: Request, pending: PendingScores, why: str) -> Any:
    """Ends a request that a known fault reaches, and returns the output that says so."""
    output = EngineCoreOutput(request.request_id, [])
    message = (
        f"The request is refused ({extra_args.KNOWN_FAULT}), as its scores would be wrong. {why}"
    )
    _fail(scheduler, request, pending, output, extra_args.KNOWN_FAULT, message)
    return output


def send(batches: dict[int, Any], client: int, output: Any) -> None:
    compat.append_output(batches.setdefault(client, EngineCoreOutputs()), output)


def _fail(
    scheduler: Scheduler,
    request: Request,
    pending: PendingScores,
    output: Any,
    label: str,
    message: str,
) -> None:
    scheduler.finish_requests(request.request_id, RequestStatus.FINISHED_ERROR)
    output.new_token_ids = []
    compat.drop_sampled_logprobs(output)
    output.finish_reason, output.stop_reason = FinishReason.ERROR, message
    output.kv_transfer_params = (output.kv_transfer_params or {}) | {extra_args.FAILURE_KEY: label}
    if request.sampling_params.prompt_logprobs is not None:
        targets = pending.prompt[pending.scoring.start + 1 :]
        output.new_prompt_logprobs_tensors = _tensors(Rows.filler(targets))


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
