"""The sampler gives a row the options of another request, in five ways.

Which request suffers depends on the order and size of the batch, and scoring changes both.
"""

from typing import Any
from weakref import WeakSet

from ...patching.hooks import Call
from ...patching.seams import BATCH, BATCH_MODULE, RUNNER, SAMPLING_PARAMS, Runner
from .. import PULLS, Fault

FAULT = Fault(
    "options_on_the_wrong_row",
    "a request may sample with another's options, and `bad_words` may stop the engine",
    {
        RUNNER: "use_structured_output",
        BATCH: """allowed_token_ids_mask_cpu_tensor bad_words_token_ids req_id_to_index
            refresh_sampling_metadata()""",
        f"{BATCH_MODULE}:CachedRequestState": "req_id sampling_params",
        SAMPLING_PARAMS: "allowed_token_ids",
        f"{BATCH_MODULE}:SamplingMetadata": "bad_words_token_ids generators",
    },
    upstream=f"{PULLS}1917",
)


_swapped: WeakSet[Any] = WeakSet()  # batches whose options have not been uploaded since


# 1. A swap assigns two views of one tensor to each other, so both rows end up the same.
@FAULT.around(BATCH, "swap_states")
def swap_whole(call: Call, batch: Any, i1: int, i2: int) -> None:
    """Swaps two requests' allowed ids whole."""
    mask = batch.allowed_token_ids_mask_cpu_tensor
    rows = None if mask is None else mask.numpy()[[i2, i1]]  # a copy, on the host
    call()
    if rows is not None:
        mask.numpy()[[i1, i2]] = rows
    _swapped.add(batch)


# 2. A swap also leaves the device's copies of all options in the old order.
@FAULT.around(RUNNER, "_prepare_inputs")
def refresh(call: Call, runner: Runner) -> Any:
    """Uploads the sampling options again after a swap."""
    if runner.input_batch in _swapped:
        _swapped.discard(runner.input_batch)
        runner.input_batch.refresh_sampling_metadata()
    return call()


# 3. Beside a grammar the logits come in slot order, but the prompts' options come first.
@FAULT.around(RUNNER, "_prepare_sampling")
def order(call: Call, runner: Runner, batch_changed: bool, request_ids: Any = None) -> Any:
    """Beside a grammar, lists the sampling options in the order of the logits."""
    if not (runner.use_structured_output and request_ids):
        return call()
    return call(request_ids=sorted(request_ids, key=runner.input_batch.req_id_to_index.get))


# 4. Bad words are keyed by slot, not by row. Padding rows repeat the first request, and would
# use up its seeded draws. They get no bad words either: beside drafts, they have no logits.
@FAULT.around(BATCH, "make_selective_sampling_metadata")
def key_by_row(call: Call, batch: Any, req_id_output_token_ids: Any) -> Any:
    """Gives each row its own bad words and seed, and a padding row none."""
    metadata, words = call(), batch.bad_words_token_ids
    if words or metadata.generators:
        slots = [batch.req_id_to_index[req_id] for req_id, _ in req_id_output_token_ids]
        real = {i: slot for i, slot in enumerate(slots) if not i or slot != slots[0]}
        metadata.bad_words_token_ids = {i: words[s] for i, s in real.items() if s in words}
        metadata.generators = {i: each for i, each in metadata.generators.items() if i in real}
    return metadata


# 5. A request that moves down leaves its allowed ids behind, for the next one in that slot.
@FAULT.around(BATCH, "add_request")
def start_clean(call: Call, batch: Any, request: Any) -> Any:
    """Clears the allowed ids that a slot's last owner left."""
    result, mask = call(), batch.allowed_token_ids_mask_cpu_tensor
    if mask is not None and not request.sampling_params.allowed_token_ids:
        mask.numpy()[batch.req_id_to_index[request.req_id]] = False
    return result
