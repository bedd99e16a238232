"""The runner hands `logprobs=-1` to the sampler as it is, and cannot read what comes back.

vLLM's own runners ask for as many as the vocabulary has.
"""

from typing import Any

from ...patching.hooks import Call
from ...patching.seams import BATCH, BATCH_MODULE
from .. import Fault

FAULT = Fault(
    "all_logprobs_stop_the_engine",
    "with --max-logprobs -1, a request for every logprob of a sampled token stops the engine",
    {
        BATCH: "num_logprobs vocab_size",
        f"{BATCH_MODULE}:CachedRequestState": "req_id",
    },
)


@FAULT.around(BATCH, "add_request")
def count_them(call: Call, batch: Any, request: Any) -> Any:
    """Turns -1 into the vocabulary's size."""
    slot = call()
    if batch.num_logprobs.get(request.req_id) == -1:
        batch.num_logprobs[request.req_id] = batch.vocab_size
    return slot
