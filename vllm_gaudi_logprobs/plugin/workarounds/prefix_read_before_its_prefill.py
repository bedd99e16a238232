"""A request reads a shared prefix before another request of the same step has written it.

vLLM lets a request hit blocks that are only scheduled. The runner runs prefills one after another,
in an order that it shuffles. A block's writer starts at an earlier position than its reader, so
sorting by that position puts every writer first.
"""

from typing import Protocol, cast

from ..hooks import Original, around
from ..seams import OrderingRunner, SlottedRunner, Step, SwappableSlots, WorkerModule


class _Runner(OrderingRunner, SlottedRunner, Protocol): ...


def patch(module: WorkerModule) -> None:
    around(module.HPUModelRunner, "_ensure_decodes_first")(_writers_first)


def _writers_first(decodes_first: Original, runner: _Runner, step: Step) -> None:
    decodes_first(runner, step)
    batch, slot_of = runner.input_batch, runner.input_batch.req_id_to_index
    admitted = [new.req_id for new in step.scheduled_new_reqs]
    admitted += getattr(step.scheduled_cached_reqs, "resumed_req_ids", ())
    if not any(batch.num_computed_tokens_cpu[slot_of[req_id]] for req_id in admitted):
        return  # nobody hit the prefix cache in this step
    prefills = [req_id for req_id, slot in slot_of.items() if runner._is_prompt(slot, step)]
    prefills.sort(key=lambda r: (batch.num_computed_tokens_cpu[slot_of[r]], slot_of[r]))
    for slot, req_id in enumerate(prefills, len(slot_of) - len(prefills)):
        if slot_of[req_id] != slot:
            cast(SwappableSlots, batch).swap_states(slot_of[req_id], slot)
