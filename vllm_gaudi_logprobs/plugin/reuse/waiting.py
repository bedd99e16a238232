"""Keeps the place in the queue of each request that waits for another to compute its prefix."""

from ..patching.seams import Request, Scheduler
from .salts import adapter_of


class HeldSeats:
    """A step passes over such a request, but holds the seat, the KV blocks and the adapter's slot
    that the request would take on stock. Later requests get only what is left."""

    def __init__(self, scheduler: Scheduler) -> None:
        self._scheduler, self._pool = scheduler, scheduler.kv_cache_manager.block_pool
        # From 0.33 on, vLLM can admit fewer requests than the runner has seats for.
        self._most_seats: int = getattr(
            scheduler, "max_num_active_reqs", scheduler.max_num_running_reqs
        )
        self.start_step()

    def start_step(self) -> None:
        self._looks = self._seats = self._blocks = self._tokens = 0
        self._adapters = {0}  # the base model needs no slot

    def may_look(self) -> bool:
        """Bounds the requests whose prefix a step looks for, however long the queue is."""
        self._looks += 1
        return self._looks <= self._most_seats

    def hold(self, request: Request, shared_blocks: int) -> bool:
        """False if there is no room left to hold. Then `admits` ends this step's admissions."""
        if not self._has_room():
            return False
        self._seats += 1
        self._blocks += self._blocks_of(request) - shared_blocks
        self._tokens += request.num_tokens - shared_blocks * self._pool.hash_block_size
        self._adapters.add(adapter_of(request))
        return True

    def admits(self, request: Request, end: int) -> bool:
        """Whether to compute a later request up to position `end`, ahead of those that wait.

        Its whole prompt must fit in this step. vLLM schedules running requests first, so a second
        chunk would take the next step's tokens from the waiting requests.
        """
        if not self._seats:
            return True
        free: int = self._pool.get_num_free_blocks()
        has_blocks = self._blocks + self._blocks_of(request) <= free
        has_slot = self._adapters == {0} or adapter_of(request) in self._adapters
        return has_blocks and has_slot and self._has_room() and end >= request.num_tokens

    def _has_room(self) -> bool:
        """Once the waiting requests fill a whole step, stock would admit no later request."""
        has_seat = len(self._scheduler.running) + self._seats < self._most_seats
        return has_seat and bool(self._tokens < self._scheduler.max_num_scheduled_tokens)

    def _blocks_of(self, request: Request) -> int:
        return int(-(-request.num_tokens // self._pool.hash_block_size))
