"""Bounds the bytes of requests that are still arriving, across all connections."""

import asyncio
import time
from collections.abc import AsyncIterator
from contextlib import asynccontextmanager

import grpc

from kvbaton.errors import RequestError

from .semaphore import WeightedSemaphore

_CHECK_SECONDS = 0.25
_PROGRESS_SHARE = 256  # an upload makes progress with each such part of its reservation that it fills


class UploadStalled(RequestError):
    """A request arrived too slowly while others waited for its memory."""


class UploadPool:
    """Memory for uploads. One that finds no space waits, and flow control holds its bytes back at the client.

    If others wait and none has arrived for `stall_seconds`, those that made no progress meanwhile are refused.
    """

    def __init__(self, capacity: int, stall_seconds: float) -> None:
        self.space = WeightedSemaphore(capacity, lifo_after=stall_seconds / 2)
        self.stall_seconds = stall_seconds
        self.last_arrival = 0.0


@asynccontextmanager
async def uploading() -> AsyncIterator["Upload"]:
    """Receive one body or message inside this block."""
    try:
        async with asyncio.timeout(None) as deadline:
            upload = Upload(deadline)
            try:
                yield upload
                if upload.pool:
                    upload.pool.last_arrival = time.monotonic()
            finally:
                upload.leave()
    except TimeoutError:
        message = "the request was arriving too slowly; try again"
        raise UploadStalled(grpc.StatusCode.UNAVAILABLE, message, retry_after=1) from None


class Upload:
    """One body or message that is arriving, and its reservation in a pool."""

    def __init__(self, deadline: asyncio.Timeout) -> None:
        self.pool: UploadPool | None = None
        self.reserved = 0
        self._deadline = deadline
        self._timer: asyncio.TimerHandle | None = None
        self._fresh_bytes = 0
        self._progressed = 0.0

    async def reserve(self, pool: UploadPool, size: int) -> None:
        """Wait for space for the most that may come. It takes the place of any smaller reservation."""
        self.stop_watching()
        await pool.space.acquire(size)
        self.leave()
        self.pool, self.reserved, self._progressed = pool, size, time.monotonic()
        self._watch(pool)

    def received(self, size: int) -> None:
        self._fresh_bytes += size
        if self._fresh_bytes >= self.reserved // _PROGRESS_SHARE:
            self._fresh_bytes, self._progressed = 0, time.monotonic()

    def stop_watching(self) -> None:
        """It keeps its space, and cannot count as stalled."""
        if self._timer:
            self._timer.cancel()

    def leave(self) -> None:
        self.stop_watching()
        if self.pool:
            self.pool.space.release(self.reserved)

    def _watch(self, pool: UploadPool) -> None:
        quiet = time.monotonic() - max(self._progressed, pool.last_arrival)
        if pool.space.contended and quiet > pool.stall_seconds:
            self._deadline.reschedule(0)
        else:
            self._timer = asyncio.get_running_loop().call_later(_CHECK_SECONDS, self._watch, pool)
