"""Bounds the sum of the results that are admitted and not yet sent, on all routes together."""

import asyncio
import functools
import itertools
from collections.abc import Iterable
from dataclasses import dataclass, field

from ... import settings
from .metrics import metrics

_arrivals = itertools.count()


@dataclass(eq=False)
class Reservation:
    nbytes: int
    generates: bool  # its request goes on to generate
    arrival: int = field(default_factory=lambda: next(_arrivals))
    wait_is_over: asyncio.Event = field(default_factory=asyncio.Event)


class _Load:
    """The sum of some admitted reservations."""

    def __init__(self, reservations: Iterable[Reservation]) -> None:
        self.nbytes = self._scoring_bytes = 0
        for reservation in reservations:
            self.add(reservation)

    def add(self, reservation: Reservation) -> None:
        self.nbytes += reservation.nbytes
        self._scoring_bytes += 0 if reservation.generates else reservation.nbytes

    def leaves_room_for(self, reservation: Reservation, max_bytes: int) -> bool:
        """A request that exceeds the whole budget runs alone.

        A request that only scores never waits for one that generates, which may take minutes.
        """
        waited_for = self.nbytes if reservation.generates else self._scoring_bytes
        return not waited_for or self.nbytes + reservation.nbytes <= max_bytes


class Budget:
    def __init__(self) -> None:
        self._admitted: set[Reservation] = set()
        self._waiting: dict[Reservation, None] = {}  # in order of arrival

    @property
    def has_waiters(self) -> bool:
        return bool(self._waiting)

    def reserve(self, nbytes: int, generates: bool, may_wait: bool = True) -> Reservation:
        """Joins the queue. A reservation that may not wait is admitted even over the budget."""
        reservation = Reservation(nbytes, generates)
        self._waiting[reservation] = None
        if not may_wait:
            self._admit(reservation)
        self._admit_those_that_fit()
        return reservation

    def resize(self, reservation: Reservation, nbytes: int) -> None:
        if nbytes != reservation.nbytes:
            reservation.nbytes = nbytes
            self._admit_those_that_fit()

    def release(self, reservation: Reservation) -> None:
        self._admitted.discard(reservation)
        self._waiting.pop(reservation, None)
        reservation.wait_is_over.set()
        self._admit_those_that_fit()

    def _admit_those_that_fit(self) -> None:
        """Requests that only score may pass the queue's head while older requests block the head.

        Once only younger requests block the head, no more may pass, so the head cannot starve.
        """
        max_bytes = settings.load().max_pending_mb * 2**20
        load, is_passing = _Load(self._admitted), False
        for reservation in list(self._waiting):
            if is_passing and reservation.generates:
                continue
            if load.leaves_room_for(reservation, max_bytes):
                self._admit(reservation)
                load.add(reservation)
            elif not is_passing:
                earlier = _Load(it for it in self._admitted if it.arrival < reservation.arrival)
                if earlier.leaves_room_for(reservation, max_bytes):
                    break
                is_passing = True
        metrics().pending_bytes.set(load.nbytes)

    def _admit(self, reservation: Reservation) -> None:
        del self._waiting[reservation]
        self._admitted.add(reservation)
        reservation.wait_is_over.set()


budget = functools.cache(Budget)  # one for each API server
