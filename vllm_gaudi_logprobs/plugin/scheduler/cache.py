"""The score cache: the rows of whole KV blocks, in bounded memory."""

from collections import OrderedDict
from collections.abc import Sequence
from dataclasses import dataclass, field

from ...scoring.accumulator import Piece
from ...scoring.ask import Ask
from ...scoring.failure import Failure

# vLLM's hash of the prompt up to a block's end, and the next token, which the last row scores.
# The hash covers the adapter's name, `cache_salt` and any images.
Key = tuple[bytes, int]

# What Python and the allocator take for an entry beside its numbers; tracemalloc sees about 1,150.
_OVERHEAD_BYTES = 2048


@dataclass(eq=False, slots=True)
class Entry:
    """It is promised when its block is scheduled, and gets its rows when that step ends."""

    ask: Ask  # only `k` and `entropy` are set
    nbytes: int
    piece: Piece = field(default_factory=lambda: Piece(failure=Failure.MISSING))

    @classmethod
    def promise(cls, ask: Ask, rows: int) -> "Entry":
        kept = Ask(ask.k, entropy=ask.entropy)
        return cls(kept, rows * kept.row_bytes + _OVERHEAD_BYTES)

    def serves(self, ask: Ask) -> bool:
        return ask.k <= self.ask.k and ask.entropy <= self.ask.entropy and not ask.m


class ScoreCache:
    def __init__(self, max_bytes: int) -> None:
        self.max_bytes, self.nbytes = max_bytes, 0
        self._entries: OrderedDict[Key, Entry] = OrderedDict()  # the least recently used first

    def get(self, key: Key, ask: Ask) -> Entry | None:
        entry = self._entries.get(key)
        return entry if entry and entry.serves(ask) else None

    def put(self, key: Key, entry: Entry) -> None:
        self.remove(key, self._entries.get(key))
        self._entries[key] = entry
        self.nbytes += entry.nbytes
        while self.nbytes > self.max_bytes:
            self.nbytes -= self._entries.popitem(last=False)[1].nbytes

    def touch(self, keys: Sequence[Key]) -> None:
        """Mark one prompt's blocks as used. The first goes last, for the rest need it."""
        for key in reversed(keys):
            if key in self._entries:
                self._entries.move_to_end(key)

    def remove(self, key: Key, entry: Entry | None) -> None:
        """Unless another entry has taken its place."""
        if entry and self._entries.get(key) is entry:
            self.nbytes -= self._entries.pop(key).nbytes

    def clear(self) -> None:
        self._entries.clear()
        self.nbytes = 0
