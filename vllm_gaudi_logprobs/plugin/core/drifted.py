"""Refuses scored requests where the core has drifted, since stock's path would serve them.

Both features hook vLLM alone, and each serves without the other.
"""

from typing import Any

from ..patching import plan
from ..patching.feature import Feature
from ..patching.hooks import Call
from ..patching.seams import ENGINE, INPUTS, Seams
from .feature import CORE

_SEAMS: Seams = {"vllm.v1.engine:EngineCoreRequest": "sampling_params"}

FRONT_END_REFUSAL = Feature(
    "the front end's refusal",
    "a refused request may get a bare HTTP 500",
    _SEAMS | {"vllm.exceptions": "VLLMValidationError"},
)
ENGINE_REFUSAL = Feature(
    "the engine's refusal", "stock's path serves the scored requests of other front ends", _SEAMS
)


@FRONT_END_REFUSAL.around(INPUTS, "process_inputs")
def refuse_in_the_front_end(call: Call, processor: Any) -> Any:
    """Refuses a scored request, and names the remedies."""
    from .refusal import Refusal

    if why := _why_refused(request := call()):
        raise Refusal(why, "drift", request)
    return request


@ENGINE_REFUSAL.around("vllm.v1.engine.output_processor:OutputProcessor", "add_request")
def refuse_before_the_engine(call: Call, outputs: Any, request: Any) -> Any:
    """Refuses before the front end notes the request, which it would then await for ever."""
    if why := _why_refused(request):
        raise ValueError(why)
    return call()


@ENGINE_REFUSAL.around(ENGINE, "preprocess_add_request")
def refuse_in_the_engine(call: Call, core: Any, request: Any) -> Any:
    """Ends a scored request from another front end. vLLM logs the error, and fails that request."""
    result = call()  # this notes the request's images, which the front end will not send again
    if why := _why_refused(request):
        raise ValueError(why)
    return result


def _why_refused(request: Any) -> str | None:
    from ..wire.extra_args import scoring_params_of

    if not scoring_params_of(request.sampling_params, vocab_size=0):
        return None
    return (
        "The request is refused (drift), as vllm-gaudi or vLLM has changed code that scoring "
        f"relies on: {plan.applied[CORE].reasons[0]}. {plan.REMEDY}"
    )
