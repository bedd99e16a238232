"""Keeps the turn of each request that a step passes over while its prefix is being computed."""

from ..patching.seams import Request, Scheduler


class Turns:
    """Such a request holds the seat and the KV blocks that it would have taken on stock.

    So a step passes over at most `--max-num-seqs` requests, however long the queue is.
    """

    def __init__(self, scheduler: Scheduler) -> None:
        self._scheduler, self._pool = scheduler, scheduler.kv_cache_manager.block_pool
        self._seats = self._blocks = 0

    def start_step(self) -> None:
        self._seats = self._blocks = 0

    def hold(self, request: Request, shared_blocks: int) -> bool:
        """False if no seat is left. Then `admits` ends this step's admissions."""
        if not self._has_seat():
            return False
        self._seats += 1
        self._blocks += self._blocks_of(request) - shared_blocks
        return True

    def admits(self, request: Request, end: int) -> bool:
        """Whether a later request, computed up to `end` in this step, delays none that waits.

        A prompt that went on in the next step would come first there, and use up its tokens.
        """
        if not self._seats:
            return True
        free: int = self._pool.get_num_free_blocks()
        has_blocks = self._blocks + self._blocks_of(request) <= free
        return has_blocks and self._has_seat() and end >= request.num_tokens

    def _has_seat(self) -> bool:
        seats: int = self._scheduler.max_num_running_reqs
        return len(self._scheduler.running) + self._seats < seats

    def _blocks_of(self, request: Request) -> int:
        return int(-(-request.num_tokens // self._pool.hash_block_size))
