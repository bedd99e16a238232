"""Bounds the sum of the results that are admitted and not yet sent, on all routes together."""

import asyncio
import functools
from collections import OrderedDict
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass, field

from ... import settings
from .metrics import metrics


@dataclass(eq=False)
class Share:
    nbytes: int
    is_lasting: bool  # its request goes on to generate, which may take minutes
    admitted: asyncio.Event = field(default_factory=asyncio.Event)


class Budget:
    """Requests get their share in the order of asking, so small ones cannot starve a large one."""

    def __init__(self) -> None:
        self._pending_bytes = 0
        self._lasting_bytes = 0  # a part of those
        self._waiting: OrderedDict[Share, None] = OrderedDict()

    @contextmanager
    def share(self, nbytes: int, is_lasting: bool = False) -> Iterator[Share]:
        """Joins the queue. The share is admitted once it fits, or nothing else is pending."""
        share = Share(nbytes, is_lasting)
        self._waiting[share] = None
        try:
            self._admit()
            yield share
        finally:
            self._waiting.pop(share, None)
            self.resize(share, 0)

    def resize(self, share: Share, nbytes: int) -> None:
        if share.admitted.is_set():
            self._count(share, nbytes - share.nbytes)
        share.nbytes = nbytes
        self._admit()

    def _admit(self) -> None:
        max_bytes = settings.load().max_pending_mb * 2**20
        while share := self._next(max_bytes):
            # A request that only scores never waits for another's generation to end.
            others = self._pending_bytes - (0 if share.is_lasting else self._lasting_bytes)
            if others and self._pending_bytes + share.nbytes > max_bytes:
                break
            del self._waiting[share]
            self._count(share, share.nbytes)
            share.admitted.set()
        metrics().pending_bytes.set(self._pending_bytes)

    def _next(self, max_bytes: int) -> Share | None:
        """The first that waits. If it must wait for a generation, those that only score pass it."""
        first = next(iter(self._waiting), None)
        lasting = self._lasting_bytes
        if first and first.is_lasting and lasting and lasting + first.nbytes > max_bytes:
            return next((share for share in self._waiting if not share.is_lasting), None)
        return first

    def _count(self, share: Share, nbytes: int) -> None:
        self._pending_bytes += nbytes
        self._lasting_bytes += nbytes if share.is_lasting else 0


budget = functools.cache(Budget)  # one for each API server
