"""The score cache: the rows of whole KV blocks, in bounded memory."""

from collections import OrderedDict
from collections.abc import Sequence
from contextlib import suppress
from dataclasses import replace
from typing import NamedTuple

from ...scoring.params import ScoringParams
from ...scoring.rows import Rows

# The hash of the prompt up to a block's end; the next token, which the block's last row scores; and
# the temperature. The hash covers the adapter and `cache_salt`.
Key = tuple[bytes, int, float]

# What Python and the allocator take for an entry beside its numbers; tracemalloc sees about 1,100.
_OVERHEAD_BYTES = 2048
_PARTS = 8  # one prompt fills at most one part of the cache, so that a huge k evicts little


def serves(kept: ScoringParams, scoring: ScoringParams) -> bool:
    """Whether rows that were scored with `kept` hold every column that `scoring` asks for."""
    has_columns = scoring.k <= kept.k and scoring.entropy <= kept.entropy and not scoring.m
    return has_columns and scoring.temperature == kept.temperature


class _Entry(NamedTuple):
    scoring: ScoringParams
    rows: Rows
    nbytes: int


class ScoreCache:
    def __init__(self, max_bytes: int, max_blocks: int) -> None:
        self.max_bytes, self._max_blocks, self.nbytes = max_bytes, max_blocks, 0
        self._entries: OrderedDict[Key, _Entry] = OrderedDict()  # the least recently used first

    def get(self, key: Key, scoring: ScoringParams) -> Rows | None:
        entry = self._entries.get(key)
        return entry.rows if entry and serves(entry.scoring, scoring) else None

    def keep(self, keys: Sequence[Key], block: int, scoring: ScoringParams, result: Rows) -> None:
        """Copies the blocks of one prompt's result. `keys` are those of all its blocks."""
        kept = replace(scoring, start=0, chosen=None)
        nbytes = block * kept.row_bytes + _OVERHEAD_BYTES
        first = -(-scoring.start // block)  # the first block that has all of its rows
        room = self.max_bytes // _PARTS // nbytes
        self._touch(keys)
        with suppress(MemoryError):  # the request has its scores all the same
            for index, key in enumerate(keys[first : first + room], first):
                if self.get(key, kept) is None:
                    rows = Rows.allocate(block, replace(kept, k=result.k))
                    rows.fill(result.cut(index * block - scoring.start, block))
                    self._put(key, _Entry(kept, rows, nbytes))
        self._touch(keys)

    def remove(self, keys: Sequence[Key]) -> None:
        for key in keys:
            if entry := self._entries.pop(key, None):
                self.nbytes -= entry.nbytes

    def clear(self) -> None:
        self._entries.clear()
        self.nbytes = 0

    def _put(self, key: Key, entry: _Entry) -> None:
        self.remove([key])
        self._entries[key] = entry
        self.nbytes += entry.nbytes
        while self.nbytes > self.max_bytes or len(self._entries) > self._max_blocks:
            self.nbytes -= self._entries.popitem(last=False)[1].nbytes

    def _touch(self, keys: Sequence[Key]) -> None:
        """The first block is evicted last, since a hit cannot reach later blocks without it."""
        for key in reversed(keys):
            if key in self._entries:
                self._entries.move_to_end(key)
