"""Bounds the bytes of requests that are still arriving, across all connections."""

import asyncio
import time
from collections.abc import AsyncIterator
from contextlib import asynccontextmanager

import grpc

from kvbaton.errors import RequestError

from .semaphore import WeightedSemaphore

PROGRESS_BYTES = 2**16  # an upload has stalled if fewer than this have come for one of these times
STALL_SECONDS = 1.0  # while other uploads wait for its room
IDLE_SECONDS = 60.0  # otherwise
_CHECK_SECONDS = 0.25


class UploadStalled(RequestError):
    pass


class Uploads:
    """An upload that finds no room waits, and flow control holds its bytes back at the client."""

    def __init__(self, capacity: int) -> None:
        self._room = WeightedSemaphore(capacity, lifo_after=STALL_SECONDS / 2)

    @asynccontextmanager
    async def open(self) -> AsyncIterator["Upload"]:
        """Receive one body or message inside this block."""
        try:
            async with asyncio.timeout(None) as deadline:
                upload = Upload(self._room, deadline)
                try:
                    yield upload
                finally:
                    upload.close()
        except TimeoutError:
            message = "the request was arriving too slowly; try again"
            raise UploadStalled(grpc.StatusCode.UNAVAILABLE, message, retry_after=1) from None


class Upload:
    def __init__(self, room: WeightedSemaphore, deadline: asyncio.Timeout) -> None:
        self.reserved = 0
        self._room = room
        self._deadline = deadline
        self._fresh_bytes = 0
        self._progressed = time.monotonic()
        self._check_later()

    async def reserve(self, size: int) -> None:
        """Wait for room for the most that may come."""
        self._timer.cancel()
        await self._room.acquire(size)
        self.reserved, self._progressed = size, time.monotonic()
        self._check_later()

    def received(self, size: int) -> None:
        self._fresh_bytes += size
        if self._fresh_bytes >= PROGRESS_BYTES:
            self._fresh_bytes, self._progressed = 0, time.monotonic()

    def arrived(self) -> None:
        """It keeps its room, and can no longer stall."""
        self._timer.cancel()

    def close(self) -> None:
        self._timer.cancel()
        self._room.release(self.reserved)

    def _check_later(self) -> None:
        self._timer = asyncio.get_running_loop().call_later(_CHECK_SECONDS, self._check)

    def _check(self) -> None:
        allowed = STALL_SECONDS if self.reserved and self._room.contended else IDLE_SECONDS
        if time.monotonic() - self._progressed > allowed:
            self._deadline.reschedule(0)
        else:
            self._check_later()
