"""Keeps the turn of each request that a step passes over while its prefix is being computed."""

from ..patching.seams import Request, Scheduler
from .salts import adapter_of


class HeldSeats:
    """Such a request holds the seat, KV blocks and adapter slot that it would take on stock."""

    def __init__(self, scheduler: Scheduler) -> None:
        self._scheduler, self._pool = scheduler, scheduler.kv_cache_manager.block_pool
        # From 0.33 on, vLLM can admit fewer requests than the runner has seats for.
        self._most_seats: int = getattr(
            scheduler, "max_num_active_reqs", scheduler.max_num_running_reqs
        )
        self.start_step()

    def start_step(self) -> None:
        self._looks = self._seats = self._blocks = 0
        self._adapters = {0}  # the base model needs no slot

    def may_look(self) -> bool:
        """Bounds the requests whose prefix a step looks for, however long the queue is."""
        self._looks += 1
        return self._looks <= self._most_seats

    def hold(self, request: Request, shared_blocks: int) -> bool:
        """False if no seat is left. Then `admits` ends this step's admissions."""
        if not self._has_seat():
            return False
        self._seats += 1
        self._blocks += self._blocks_of(request) - shared_blocks
        self._adapters.add(adapter_of(request))
        return True

    def admits(self, request: Request, end: int) -> bool:
        """Whether a later request, computed up to `end` in this step, delays none that waits.

        A prompt that went on in the next step would come first there, and use up its tokens.
        """
        if not self._seats:
            return True
        free: int = self._pool.get_num_free_blocks()
        has_blocks = self._blocks + self._blocks_of(request) <= free
        has_slot = self._adapters == {0} or adapter_of(request) in self._adapters
        return has_blocks and has_slot and self._has_seat() and end >= request.num_tokens

    def _has_seat(self) -> bool:
        return len(self._scheduler.running) + self._seats < self._most_seats

    def _blocks_of(self, request: Request) -> int:
        return int(-(-request.num_tokens // self._pool.hash_block_size))
