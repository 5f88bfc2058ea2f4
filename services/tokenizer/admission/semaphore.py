"""A semaphore whose users each take an amount of their own."""

import asyncio
import math
import time
from bisect import bisect_right, insort
from typing import NamedTuple


class _Waiter(NamedTuple):
    amount: int
    since: float
    granted: asyncio.Future[None]


def _amount(waiter: _Waiter) -> int:
    return waiter.amount


class WeightedSemaphore:
    """A semaphore that serves the smallest amount first, and of equal ones the oldest.

    Once that has waited for `lifo_after` seconds, the newest is served in its place. So a standing queue
    delays the waiters that caused it, and not new arrivals.
    """

    def __init__(self, capacity: int, lifo_after: float = math.inf) -> None:
        self.free = capacity
        self._lifo_after = lifo_after
        self._waiters: list[_Waiter] = []

    @property
    def contended(self) -> bool:
        return bool(self._waiters)

    async def acquire(self, amount: int) -> None:
        if amount <= self.free:  # it is less than any waiter wants
            self.free -= amount
            return
        waiter = _Waiter(amount, time.monotonic(), asyncio.get_running_loop().create_future())
        insort(self._waiters, waiter, key=_amount)
        try:
            await waiter.granted
        except asyncio.CancelledError:
            if not waiter.granted.cancelled():
                self.release(amount)
            elif waiter in self._waiters:
                self._waiters.remove(waiter)
            raise

    def release(self, amount: int) -> None:
        self.free += amount
        while self._waiters and (first := self._waiters[0]).amount <= self.free:
            standing = time.monotonic() - first.since > self._lifo_after
            waiter = self._waiters.pop(
                bisect_right(self._waiters, first.amount, key=_amount) - 1 if standing else 0
            )
            if not waiter.granted.cancelled():
                self.free -= waiter.amount
                waiter.granted.set_result(None)
