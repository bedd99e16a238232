"""Lets a trusted request hit KV blocks of other trusted requests, as far as their rows are kept.

A request is trusted if it is scored and never decodes, so that only a prefill touches its blocks.
Trusted requests hash their blocks with a salt of their own. A block enters the prefix cache only
once its request has got sound scores. A "writer" is a trusted request whose last chunk is
scheduled. A request that shares a writer's prefix waits for it.
"""

import weakref
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

from vllm.v1.request import RequestStatus

from ... import settings
from ...scoring.accumulator import Accumulator, ChunkResult
from ...scoring.failure import Failure
from ...scoring.layout import Chunk
from ...scoring.rows import Rows
from ..patching import compat
from ..patching.hooks import Call
from ..patching.seams import Request, Scheduler, Step
from ..wire.extra_args import is_prefilled_elsewhere
from .cache import Key, ScoreCache, serves
from .salts import Salts, adapter_of, new_salt, salted
from .waiting import HeldSeats


def _is_trusted(request: Request) -> bool:
    """A seeded draw depends on how many chunks its prompt had, so a hit would change it."""
    is_seeded = request.sampling_params.seed is not None and request.sampling_params.temperature
    reloads = request.lora_request and request.lora_request.load_inplace
    return request.max_tokens == 1 and not (is_seeded or reloads or is_prefilled_elsewhere(request))


@dataclass
class _Trusted:
    accumulator: Accumulator
    unsalted_hashes: list[bytes]  # vLLM's own, of its blocks
    salt: bytes = b""  # of its hashes; it shares only while this is the current salt
    shared_tokens: int = 0  # the prefix whose rows the score cache has, or that needs no rows
    is_ending: bool = False  # its last chunk is scheduled, so it ends within two steps
    awaited: Callable[[], Request | None] = lambda: None  # a weak reference to a writer
    blocks_awaited: int = 0  # that it shares with that writer
    waits_left: int = 2  # an exam's prompt waits for the examples, and then for the question


class Reuse:
    def __init__(self, scheduler: Scheduler) -> None:
        manager = scheduler.kv_cache_manager
        self.scheduler = scheduler
        # A block's rows are of use only while the KV cache has the block. Room for twice as many
        # blocks lets the two caches evict in different orders.
        most_blocks = 2 * manager.block_pool.num_gpu_blocks
        self.cache = ScoreCache(settings.load().cache_mb * 2**20, most_blocks)
        self.salts, self._held_seats = Salts(scheduler, self.cache.clear), HeldSeats(scheduler)
        self._longest_hit: int | None = None  # in tokens, during a trusted request's lookup
        self._block: int = manager.block_pool.hash_block_size
        # With drafts, vLLM takes a prompt with one token left for a decode, and pads it.
        self._least_computed = 2 if scheduler.vllm_config.speculative_config else 1
        self._trusted = weakref.WeakKeyDictionary[Request, _Trusted]()
        self._writers = weakref.WeakValueDictionary[bytes, Request]()  # by the block's hash
        self._ending = weakref.WeakSet[Request]()  # the writers that have not ended yet
        self._writing: set[int] = set()  # the adapters of those writers
        self._cache_blocks = manager.coordinator.cache_blocks  # as it is before our patch
        groups = manager.coordinator.single_type_managers
        self._recurrent_groups = [it for it in groups if type(it).__name__ == "MambaManager"]
        self.is_blocked: Call = lambda status: True  # vLLM's own test of a waiting request

    @property
    def has_writers(self) -> bool:
        return bool(self._writing)

    def on_add(self, request: Request, accumulator: Accumulator | None) -> None:
        self.salts.on_add(request)
        if accumulator and _is_trusted(request):
            trusted = self._trusted[request] = _Trusted(accumulator, list(request.block_hashes))
            self._takes_the_salt(request, trusted)  # so that no lookup ever has vLLM's own hashes
            compat.allow_cache_hit(request, True)

    def schedule(self, call: Call) -> Step:
        """Starts each step with no seat held, and notes which adapters the step uses."""
        self._held_seats.start_step()
        writers = filter(self._is_ending, set(self._ending))
        self._ending = weakref.WeakSet(filter(self._shares, writers))
        self._writing = set(map(adapter_of, self._ending))
        step = call()
        if self.salts.may_evict:
            requests = (self.scheduler.requests[req_id] for req_id in step.num_scheduled_tokens)
            self.salts.on_step(set(map(adapter_of, requests)) - {0})
        return step

    def cache_blocks(self, call: Call, request: Request) -> Any:
        """Keeps a scored prompt's blocks out of the prefix cache until its scores prove sound."""
        return None if request in self._trusted else call()

    def on_chunk(self, request: Request, chunk: Chunk, result: ChunkResult) -> None:
        """Caches a hybrid model's state at the end of a chunk that is not the prompt's last.

        vLLM frees that state two chunks later, so it cannot wait for the prompt's result. Sound
        rows show that no state so far has a NaN, and a hit also needs the attention layers' blocks.
        """
        is_sound = result.rows is not None and not result.failure
        if self._recurrent_groups and is_sound and self._shares(request):
            for group in self._recurrent_groups:
                group.cache_blocks(request, chunk.start + chunk.length)

    def cut_at_the_shared_prefix(
        self,
        call: Call,
        request: Request,
        num_new_tokens: int,
        num_new_local_computed_tokens: int = 0,
    ) -> Any:
        """Ends a hybrid model's chunk where earlier prompts part from this one.

        The model's state is saved only at the end of a chunk, and a hit must end at a saved state.
        """
        tokens, start = call(), request.num_computed_tokens + num_new_local_computed_tokens
        trusted = self._trusted.get(request)
        if trusted and start < trusted.shared_tokens:
            return min(tokens, trusted.shared_tokens - start)
        return tokens

    def on_result(self, request: Request, result: Rows | Failure) -> None:
        """The request's last chunk has been computed, and it still has its blocks."""
        if not self._shares(request):
            return
        keys = [self._key(request, index) for index in range(self._usable_blocks(request))]
        if isinstance(result, Failure):
            self.cache.remove(keys)
        else:
            self._cache_blocks(request, request.num_prompt_tokens)
            self.cache.keep(keys, self._block, self._trusted[request].accumulator.scoring, result)

    def get_computed_blocks(self, call: Call, request: Request) -> Any:
        """Finds how many of a scored prompt's blocks have their rows kept."""
        if trusted := self._trusted.get(request):
            scoring, count = trusted.accumulator.scoring, 0
            if self._takes_the_salt(request, trusted):
                usable = self._usable_blocks(request)
                count = min(scoring.start // self._block, usable)  # earlier blocks need no rows
                while (
                    count < usable
                    and self.cache.get(self._key(request, count), scoring) is not None
                ):
                    count += 1
            self._longest_hit = trusted.shared_tokens = count * self._block
        try:
            return call()
        finally:
            self._longest_hit = None

    def find_longest_cache_hit(
        self, call: Call, block_hashes: Any, max_cache_hit_length: int
    ) -> Any:
        """Ends a scored prompt's hit where its kept rows end."""
        if self._longest_hit is None:
            return call()
        return call(max_cache_hit_length=min(max_cache_hit_length, self._longest_hit))

    def allocate_slots(
        self, call: Call, request: Request, num_new_tokens: int, num_new_computed_tokens: int = 0
    ) -> Any:
        """Keeps room for requests that wait for a prefix, and copies the rows of a hit."""
        end = request.num_computed_tokens + num_new_computed_tokens + num_new_tokens
        blocks = call() if self._held_seats.admits(request, end) else None
        if blocks is not None:
            self._on_allocated(request, num_new_computed_tokens, end)
        return blocks

    def _on_allocated(self, request: Request, hit: int, end: int) -> None:
        """The request has hit `hit` tokens, and this step computes it up to position `end`."""
        if (trusted := self._trusted.get(request)) is None:
            return
        accumulator, size = trusted.accumulator, self._block
        for index in range(accumulator.scoring.start // size, hit // size):
            rows = self.cache.get(self._key(request, index), accumulator.scoring)
            accumulator.write(range(index * size, (index + 1) * size), ChunkResult(rows))
        trusted.is_ending = end >= request.num_prompt_tokens
        if trusted.is_ending and self._shares(request):
            self._ending.add(request)
            self._writing.add(adapter_of(request))
            for block_hash in request.block_hashes[hit // size :]:
                self._writers[block_hash] = request

    def passes_over(self, request: Request) -> bool:
        """Whether the request should wait for a writer that has the same prefix."""
        trusted = adapter_of(request) in self._writing and self._trusted.get(request)
        if not (trusted and self._held_seats.may_look() and self._takes_the_salt(request, trusted)):
            return False
        if not (self._is_ending(trusted.awaited()) or self._finds_writer(request, trusted)):
            return False
        return self._held_seats.hold(request, trusted.blocks_awaited)

    def _finds_writer(self, request: Request, trusted: _Trusted) -> bool:
        """A request waits again only for a longer prefix, so failing writers cannot hold it up."""
        if not trusted.waits_left:  # prompts that each extend the last would run one at a time
            return False
        scoring = trusted.accumulator.scoring
        for index in reversed(range(trusted.blocks_awaited, self._usable_blocks(request))):
            writer = self._writers.get(request.block_hashes[index])
            if self._is_ending(writer):
                theirs, position = self._trusted[writer].accumulator.scoring, index * self._block
                has_rows = theirs.start <= position and serves(theirs, scoring)
                if has_rows or position + self._block <= scoring.start:
                    trusted.awaited, trusted.blocks_awaited = weakref.ref(writer), index + 1
                    trusted.waits_left -= 1
                    return True
        return False

    def _is_ending(self, writer: Request | None) -> bool:
        is_running = writer is not None and writer.status == RequestStatus.RUNNING
        return is_running and self._trusted[writer].is_ending

    def _shares(self, request: Request) -> bool:
        trusted = self._trusted.get(request)
        return bool(trusted and trusted.salt == self.salts.of(request))

    def _takes_the_salt(self, request: Request, trusted: _Trusted) -> bool:
        """Hashes a waiting request's blocks with the current salt. False while there is none."""
        current = self.salts.of(request)
        if current != trusted.salt:
            trusted.salt, lora = current or new_salt(), request.lora_request
            # vLLM's hash has the adapter's name, and the salt stands for its id.
            path = lora.lora_path.encode(errors="surrogatepass") if lora else b""
            request.block_hashes[:] = salted(trusted.unsalted_hashes, trusted.salt + path)
        return current is not None

    def _usable_blocks(self, request: Request) -> int:
        """How many of the prompt's blocks a hit may cover."""
        # From 0.30, vLLM drops the data of an image that a hit covers, and the runner then stops.
        images = [each.mm_position.offset for each in request.mm_features]
        end: int = min([max(0, request.num_prompt_tokens - self._least_computed), *images])
        # With MTP a block gets its hash only some tokens after its end.
        return min(end // self._block, len(request.block_hashes))

    def _key(self, request: Request, index: int) -> Key:
        target = request.prompt_token_ids[(index + 1) * self._block]
        return (
            request.block_hashes[index],
            target,
            self._trusted[request].accumulator.scoring.temperature,
        )
