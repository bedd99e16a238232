"""Lets a scored prompt hit vLLM's prefix cache, as far as the score cache has its rows.

Rows move when a step's output arrives, in the order in which they were scheduled. So a request can
take rows that another computes in the same step, even if that one is aborted meanwhile.
"""

from collections.abc import Callable, Container
from functools import partial
from typing import Any

from ... import settings
from ...log import logger
from ...scoring.accumulator import Piece
from ...scoring.ask import Ask
from ...scoring.failure import Failure
from ...scoring.rows import Rows
from ..hooks import Original, after_init, around, shadowed
from ..seams import Request, Scheduler
from .adapters import adapters_of
from .cache import Entry, Key, ScoreCache
from .jobs import Job, job_of

Transfer = Callable[[], None]

_LARGEST_SHARE = 8  # one prompt fills at most an eighth of the cache, so a huge k flushes little


def patch(module: Any) -> None:
    @after_init(module.Scheduler)
    def start(scheduler: Any) -> None:
        manager = scheduler.kv_cache_manager
        # With a connector, a hybrid model's hits take a way that `Reuse` does not cap.
        is_hybrid = len(manager.coordinator.single_type_managers) > 1
        if manager.enable_caching and not (is_hybrid and scheduler.connector):
            scheduler._score_reuse = Reuse(scheduler)


def reuse_of(scheduler: Scheduler) -> "Reuse | None":
    return getattr(scheduler, "_score_reuse", None)


class Reuse:
    def __init__(self, scheduler: Scheduler) -> None:
        self._scheduler, self._manager = scheduler, scheduler.kv_cache_manager
        self._block = self._manager.block_pool.hash_block_size
        megabytes = settings.load().cache_mb if _attends_to_everything(scheduler) else 0
        self.cache = ScoreCache(megabytes * 2**20)
        self._adapters = adapters_of(scheduler)
        self._is_stale = False  # whether the prefix cache may hold blocks of older weights
        self._found: list[Entry] = []  # by the last lookup, which an allocation follows
        self._transfers: list[Transfer] = []  # of the step that is being scheduled
        self._promises: list[tuple[str, Key, Entry]] = []
        around(self._manager, "get_computed_blocks")(self._look_up)
        around(self._manager, "allocate_slots")(self._allocate)
        around(scheduler, "reset_prefix_cache")(self._reset)

    def may_serve(self, ask: Ask) -> bool:
        return bool(ask.start or (self.cache.max_bytes and not ask.m))

    def end_step(self, scheduled: Container[str]) -> list[Transfer]:
        """What to call once the step's rows are in their accumulators."""
        for req_id, key, entry in self._promises:
            if req_id not in scheduled:  # preempted after it had got its slots
                self.cache.remove(key, entry)
        transfers, self._transfers, self._promises = self._transfers, [], []
        return transfers

    def _look_up(self, look_up: Original, request: Request, *args: Any, **kwargs: Any) -> Any:
        self._found = []
        is_trusted = self._may_trust_blocks(request)
        if (job := job_of(self._scheduler, request)) is None:
            return look_up(request, *args, **kwargs)
        limit, first = job.ask.start if is_trusted else 0, job.ask.start // self._block
        blocks = (len(job.prompt) - 1) // self._block if is_trusted and self.cache.nbytes else 0
        for index in range(first, blocks):
            if (entry := self.cache.get(self._key(request, job, index), job.ask)) is None:
                break
            self._found.append(entry)
            limit = (index + 1) * self._block

        find = self._manager.coordinator.find_longest_cache_hit

        def find_capped(hashes: Any, most: int, *args: Any, **kwargs: Any) -> Any:
            return find(hashes, min(most, limit), *args, **kwargs)

        with shadowed(self._manager.coordinator, "find_longest_cache_hit", find_capped):
            return look_up(request, *args, **kwargs)

    def _allocate(
        self,
        allocate: Original,
        request: Request,
        num_new_tokens: int,
        num_new_computed_tokens: int = 0,
        *args: Any,
        **kwargs: Any,
    ) -> Any:
        blocks = allocate(request, num_new_tokens, num_new_computed_tokens, *args, **kwargs)
        found, self._found = self._found, []
        job = job_of(self._scheduler, request)
        if blocks is None or job is None or job.accumulator.is_refused:
            return blocks
        first, hit = job.ask.start // self._block, num_new_computed_tokens // self._block
        for index, entry in zip(range(first, hit), found, strict=False):
            self._transfers.append(partial(_take, job, self._positions(index), entry))

        start = request.num_computed_tokens + num_new_computed_tokens
        completed = min(start + num_new_tokens, len(job.prompt) - 1) // self._block
        if self.cache.max_bytes and self._may_trust_blocks(request):
            self._promise(request, job, range(start // self._block, completed))
        return blocks

    def _promise(self, request: Request, job: Job, blocks: range) -> None:
        """Enter the blocks that this step completes, so that the next request can count on them."""
        first = -(-job.ask.start // self._block)  # the first with all of its rows
        room = self.cache.max_bytes // _LARGEST_SHARE // Entry.promise(job.ask, self._block).nbytes
        keys = [self._key(request, job, index) for index in range(blocks.stop)]
        self.cache.touch(keys)
        for index in range(max(first, blocks.start), min(first + room, blocks.stop)):
            entry = Entry.promise(job.ask, self._block)
            if not self.cache.get(keys[index], entry.ask):
                self.cache.put(keys[index], entry)
                self._promises.append((request.request_id, keys[index], entry))
                self._transfers.append(partial(self._keep, job, index, keys[index], entry))
        self.cache.touch(keys)

    def _keep(self, job: Job, index: int, key: Key, entry: Entry) -> None:
        rows = job.accumulator.read(self._positions(index))
        try:
            if isinstance(rows, Rows):
                copy = Rows.allocate(self._block, Ask(rows.k, entropy=entry.ask.entropy))
                copy.fill(rows)
                entry.piece = Piece(copy)
                return
        except MemoryError:
            rows = Failure.HOST_MEMORY
        entry.piece = Piece(failure=rows)  # those who already count on it fail for the same reason
        self.cache.remove(key, entry)

    def _reset(self, reset: Original, *args: Any, **kwargs: Any) -> Any:
        """vLLM resets its prefix cache after new weights or a sleep, and the scores go with it."""
        self.cache.clear()
        self._is_stale = True
        if succeeded := reset(*args, **kwargs):
            self._is_stale = False
            self._adapters.clear()
        else:
            logger.warning(
                "vllm-gaudi-logprobs: the prefix cache was not reset, so its blocks may be of "
                "older weights. Scored prompts are computed in full until a reset succeeds."
            )
        return succeeded

    def _may_trust_blocks(self, request: Request) -> bool:
        return self._adapters.is_unchanged(request.lora_request) and not self._is_stale

    def _key(self, request: Request, job: Job, index: int) -> Key:
        return request.block_hashes[index], job.prompt[(index + 1) * self._block]

    def _positions(self, index: int) -> range:
        return range(index * self._block, (index + 1) * self._block)


def _take(job: Job, positions: range, entry: Entry) -> None:
    job.accumulator.write(positions, entry.piece)


def _attends_to_everything(scheduler: Scheduler) -> bool:
    """Reuse is untested with sliding windows, attention in chunks and recurrent state."""
    config = scheduler.vllm_config.model_config
    managers = scheduler.kv_cache_manager.coordinator.single_type_managers
    is_local = config.get_sliding_window() or getattr(config, "attention_chunk_size", None)
    return [type(each).__name__ for each in managers] == ["FullAttentionManager"] and not is_local
