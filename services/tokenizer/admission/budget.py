"""The API server's memory and time, and each call's account of them."""

import asyncio
import contextvars
import time
from collections import Counter
from collections.abc import AsyncIterator, Callable, Iterable, Iterator
from concurrent.futures import ThreadPoolExecutor
from typing import Any, TypeVar

import grpc

from kvbaton.errors import RequestError

from ..protocol.tenant import EVERYONE, Tenant
from .semaphore import WeightedSemaphore

T = TypeVar("T")
SLICE_SECONDS = 0.005
BULK_SECONDS = 60.0  # that a call may wait for bulk memory
INLINE_BYTES = 2**16  # work on a smaller input takes a few milliseconds at most, and stays on the event loop
_LARGE_BYTES = 2**21
_SMALL_BULK_BYTES = 2**18
_BLOCK_BYTES = 2**16
_SPARED_SHARE = 64  # a call that holds less than one part in this many is never evicted
_GROWTH_SHARE = 8  # new calls leave one part in this many for running outputs to grow into


def mebibytes(size: int) -> str:
    return f"{-(-size // 2**20)} MiB"


def blocks(parts: Iterable[bytes]) -> Iterator[bytes]:
    """Joins small parts, so that each step of rendering is worth a write and still takes little time."""
    block = bytearray()
    for part in parts:
        block += part
        if len(block) >= _BLOCK_BYTES:
            yield bytes(block)
            block.clear()
    if block:
        yield bytes(block)


class Budget:
    """The API server's memory limit. `capacity` covers open requests and their outputs so far.

    Pixels and prompt logprobs are bulk data, with a pool of half that size. Their size is known before they
    are made, so a call can wait for them at no cost.
    """

    def __init__(self, capacity: int) -> None:
        self.capacity = capacity
        self.used = 0
        self.used_by = Counter[str]()  # each tenant
        self.bulk_limit = capacity // 4  # of one call
        self.bulk = WeightedSemaphore(capacity // 2)
        self.slice_lock = asyncio.Lock()  # only one long call gets a time slice in each event loop iteration
        # Only two, because each takes the GIL from the event loop. Large inputs do not hold up others.
        self.threads = ThreadPoolExecutor(1, "parse"), ThreadPoolExecutor(1, "parse-large")
        self.accounts: set[Account] = set()

    @property
    def is_busy(self) -> bool:
        return self.used > self.capacity // 8

    def account(self, tenant: Tenant = EVERYONE) -> "Account":
        return Account(self, tenant)


class Account:
    """Serve one call inside `async with` this. If the call is evicted, the block is cancelled and raises."""

    def __init__(self, budget: Budget, tenant: Tenant) -> None:
        self.budget = budget
        self.tenant = tenant
        self.used = 0
        self.response_limit = budget.capacity // 2
        self.input_bytes = 0  # of the request as it came
        self.eviction: RequestError | None = None
        self._deadline = asyncio.timeout(None)
        self._bulk = 0
        self._busy_seconds = 0.0  # on the event loop, since it last yielded

    async def __aenter__(self) -> "Account":
        await self._deadline.__aenter__()
        self.budget.accounts.add(self)
        return self

    async def __aexit__(self, kind: Any, error: BaseException | None, _: Any) -> None:
        self._close()
        if isinstance(error, RequestError | ConnectionError | asyncio.CancelledError):
            # Nobody reads its frames, and a cycle through them would keep the request in memory.
            error.__traceback__ = error.__context__ = None
        try:
            await self._deadline.__aexit__(kind, error, None)
        except TimeoutError as timeout:
            raise self.eviction or timeout from None

    def admit_input(self, size: int) -> None:
        """Count a body, a message or a session's history: as it came, and as strings."""
        self.input_bytes += size
        self.take(2 * size)

    def take(self, size: int) -> None:
        """For a call that has not started. It may hold twice what it leaves free, so a smaller call always fits.

        The same holds for all calls of a tenant together, so that another tenant's always fit.
        """
        budget, wanted = self.budget, self.used + size
        space = budget.capacity - budget.capacity // _GROWTH_SHARE
        if wanted > 2 * (space - wanted):
            message = (
                f"the request takes {mebibytes(wanted)} of memory; the limit is {mebibytes(2 * space // 3)}, "
                "which follows --request-memory-mib"
            )
            raise RequestError(grpc.StatusCode.INVALID_ARGUMENT, message)
        held = budget.used_by[self.tenant.name] + size if self.tenant.name else wanted
        if held > 2 * (space - budget.used - size):
            raise _full("other requests fill this server's --request-memory-mib; try again")
        self.grow(size)

    def grow(self, size: int) -> None:
        """For a call that runs; a negative size gives memory back. If memory runs out, the largest call fails."""
        budget = self.budget
        if self in budget.accounts:
            self.used += size
            budget.used += size
            budget.used_by[self.tenant.name] += size
            if budget.used > budget.capacity and self.used > budget.capacity // _SPARED_SHARE:
                max(budget.accounts, key=lambda account: account.used)._evict()

    async def wait_for_bulk(self, size: int) -> None:
        """Once for each call, so that no two calls wait for each other."""
        if size <= _SMALL_BULK_BYTES:
            self.take(size)
        else:
            try:
                async with asyncio.timeout(BULK_SECONDS):
                    await self.budget.bulk.acquire(size)
                    self._bulk = size
            except TimeoutError:
                raise _full(
                    "other requests' images and logprobs fill this server's memory; try again"
                ) from None

    def return_bulk(self, size: int, kept: int) -> None:
        """The workers are done with a request. `kept` bytes await the client, and move to the main pool."""
        if size := min(size, self._bulk):
            self._bulk -= size
            self.budget.bulk.release(size)
            self.grow(kept)

    async def offload(self, work: Callable[..., T], *arguments: Any) -> T:
        """Run work whose time grows with the request's size: on a thread, unless the request is small."""
        if self.input_bytes < INLINE_BYTES:
            return await self.step(work, *arguments)
        thread = self.budget.threads[self.input_bytes >= _LARGE_BYTES]
        context = contextvars.copy_context()  # so that the work sees the same variables as on the event loop
        return await asyncio.get_running_loop().run_in_executor(thread, context.run, work, *arguments)

    async def step(self, work: Callable[..., T], *arguments: Any) -> T:
        """Run one short step on the event loop. A call yields whenever its steps have used up a time slice."""
        if self._busy_seconds > SLICE_SECONDS:
            async with self.budget.slice_lock:
                await asyncio.sleep(0)
            self._busy_seconds = 0.0
        start = time.perf_counter()
        result = work(*arguments)
        self._busy_seconds += time.perf_counter() - start
        return result

    async def sliced(self, parts: Iterator[T]) -> AsyncIterator[T]:
        """Make each part in a step of its own."""
        while (part := await self.step(next, parts, None)) is not None:
            yield part

    def _evict(self) -> None:
        self.eviction = _full(
            f"this server's --request-memory-mib ran out, and this call held the most, {mebibytes(self.used)}; "
            "ask for less at once, or read the answer as a stream"
        )
        self._deadline.reschedule(0)
        self._close()

    def _close(self) -> None:
        if self in self.budget.accounts:
            self.budget.accounts.remove(self)
            self.budget.used -= self.used
            self.budget.used_by[self.tenant.name] -= self.used
        self.budget.bulk.release(self._bulk)
        self._bulk = 0


def _full(message: str) -> RequestError:
    return RequestError(grpc.StatusCode.RESOURCE_EXHAUSTED, message, retry_after=1)
