"""Moves pages between host memory and a storage: in before a request is queued, and out after it has ended."""

import asyncio
import logging
import time
from collections import deque
from collections.abc import Callable, Iterator
from concurrent.futures import Future, ThreadPoolExecutor
from contextlib import suppress
from functools import partial
from itertools import takewhile
from typing import Any, NamedTuple, NoReturn, TypeVar

from kvbaton.cluster.prefix_hash import UNCACHED_COST
from kvbaton.rpc.lifecycle import Signal, may_fail_unseen

from ..kvcache.keys import snapshot_key
from ..kvcache.reshard import bundle_size, by_kind
from ..protocol.sequence import Sequence
from .accounts import Account
from .host_tier import HostTier
from .storage import Scope, Storage, StorageError
from .stored_pages import StoredPages

log = logging.getLogger(__name__)
T = TypeVar("T")
FIND_SECONDS = 0.25  # all that a request loses to a storage that does not answer
OPEN_SECONDS = 2.0  # for so long after a worker's start, requests wait for the storage to open
RETRY_SECONDS = CLOSE_SECONDS = 2.0
_BATCH_BYTES = 32 << 20
_READERS = 4
_BACKLOG = 500_000  # pages of the prefixes that wait to be written; beyond it, the oldest are not
_WARNING_SECONDS = 30.0


class Rank(NamedTuple):
    """A DP rank's host memory."""

    tier: HostTier
    pages: StoredPages


class StorageTier:
    """A storage that is full, slow or damaged costs a miss. While a call to it is overdue, nobody else waits for it."""

    def __init__(self, storage: Storage, ranks: list[Rank], account: Account) -> None:
        self.storage, self.account, self._ranks = storage, account, ranks
        self._spec, self._page_bytes = ranks[0].tier.scheduler.kv.spec, ranks[0].pages.page_bytes
        self._wanted: Scope | None = None
        self._opened: Scope | None = None
        self._first_open_until = 0.0
        self._backlog: deque[tuple[Rank, list[bytes]]] = deque()
        self._backlog_pages = 0
        self._writing = False
        self._overdue: set[Future[Any]] = set()
        self._changed, self._warned = Signal(), -_WARNING_SECONDS
        self._readers = ThreadPoolExecutor(_READERS, f"{account.tier}-reader")
        self._finders = ThreadPoolExecutor(_READERS, f"{account.tier}-finder")
        self._writer = ThreadPoolExecutor(1, f"{account.tier}-writer")
        for rank in ranks:
            rank.tier.connector.write_through.append(partial(self._queue_write, rank))

    def follow(self, scope: Scope | None) -> None:
        """With None, it is not used for now."""
        if scope != self._wanted:
            self._wanted = scope
            self._drop_backlog()

    def expect_requests(self) -> None:
        self._first_open_until = self._first_open_until or time.monotonic() + OPEN_SECONDS

    async def opened(self, timeout: float) -> bool:
        return await self._changed.until(lambda: self._usable or not self._wanted, timeout)

    async def written(self, timeout: float) -> bool:
        return await self._changed.until(lambda: not (self._backlog or self._writing), timeout)

    async def close(self) -> None:
        """A storage that hangs must not keep the worker from exiting."""
        await self._within(CLOSE_SECONDS, [self._finders.submit(self.storage.close)])

    @property
    def _usable(self) -> bool:
        return self._wanted is not None and self._opened == self._wanted

    # Reading

    async def fetch(self, sequence: Sequence, beyond: int) -> None:
        """Bring the sequence's prefix to host memory, if it is longer than `beyond` and computing would be slower."""
        if not self._usable and (left := self._first_open_until - time.monotonic()) > 0:
            await self._changed.until(lambda: self._usable, left)
        if not self._usable or self._overdue:
            return
        rank, size = self._ranks[sequence.dp_rank], self._spec.page_size
        connector, scheduler = rank.tier.connector, rank.tier.scheduler
        keys, pool = sequence.keys.pages, scheduler.kv.pool_hit(sequence)
        known, first = connector.longest_prefix(sequence, pool) or pool.num_tokens // size, 0
        if known >= pool.most_blocks:
            return
        if self._spec.full:
            first = connector.run_length(keys, pool.num_pages, pool.most_blocks)
        held = connector.host.acquire(keys[pool.num_pages : first])
        try:
            blocks = await self._longest_prefix(rank, keys[: pool.most_blocks], first, known)
            if blocks > max(known, beyond // size):
                full = keys[first:blocks] if self._spec.full else []
                snapshot = [] if connector.has_snapshot(keys, blocks) else connector.hybrid_keys(keys, blocks)
                await self._fetch(
                    rank, sequence, by_kind(self._spec, full, snapshot), known * size, blocks * size
                )
        except Exception as error:  # whatever a storage raises costs only a miss
            self._failed(error)
        finally:
            connector.host.release(held)

    async def _longest_prefix(self, rank: Rank, keys: list[bytes], first: int, known: int) -> int:
        """In blocks, given that the worker has the pages of full attention before `first`."""
        stop, connector = first if self._spec.full else len(keys), rank.tier.connector
        if stop < len(keys) and (await self._find(keys[first : first + 1]))[0]:  # most misses end here
            room = keys[first : first + connector.host.available]
            stop += len(list(takewhile(bool, await self._find(room))))
        if not self._spec.is_hybrid or stop <= known:
            return stop
        ends = range(stop, known, -1)
        found = await self._find([snapshot_key(keys[end - 1]) for end in ends])
        usable = (
            end
            for end, stored in zip(ends, found, strict=True)
            if stored or connector.has_snapshot(keys, end)
        )
        return next(usable, 0)

    async def _find(self, keys: list[bytes]) -> list[bool]:
        call = self._finders.submit(self.storage.find, keys)
        if not await self._within(FIND_SECONDS, [call]):
            raise StorageError(f"a lookup took over {FIND_SECONDS:g} s")
        return call.result()

    async def _fetch(
        self, rank: Rank, sequence: Sequence, parts: list[tuple[int, list[bytes]]], known: int, tokens: int
    ) -> None:
        host, count = rank.tier.connector.host, sum(len(keys) for _, keys in parts)
        # A busy worker also spares the other requests the time that it would compute.
        worth = 1 if rank.tier.scheduler.idle else UNCACHED_COST
        patience = self.account.patience(tokens - known, count * self._page_bytes, worth)
        if not (patience and 0 < count <= host.available):
            return
        began, scope, loop = time.monotonic(), self._opened, asyncio.get_running_loop()
        calls, good = [], list[bytes]()

        def take_in(keys: list[bytes], pages: list[int], call: Future[list[bool]]) -> None:
            """The pages are in use until the read has ended, however long after its request."""
            whole = (
                not call.cancelled() and not call.exception() and all(call.result()) and scope == self._wanted
            )
            host.put(zip(keys if whole else [None] * len(keys), pages, strict=True))
            good.extend(keys if whole else ())

        for kind, keys in self._batches(parts):
            pages = host.take(len(keys))
            calls.append(call := self._readers.submit(self._read, rank, kind, keys, pages))
            call.add_done_callback(partial(_on_loop, loop, partial(take_in, keys, pages)))
        in_time = await self._within(patience, calls)
        host.touch(reversed(good))
        gained = rank.tier.scheduler.kv.find_hit(sequence).reach - known
        self.account.read(sequence, max(0, gained), len(good) * self._page_bytes, began, typical=in_time)
        if not in_time:
            self.account.note_speed(count * self._page_bytes, patience)
        if len(good) < count and scope == self._wanted:
            errors = (each.exception() for each in calls if each.done() and not each.cancelled())
            problem = "pages were damaged or evicted" if in_time else f"a read took over {patience:.1f} s"
            raise StorageError(next(filter(None, errors), problem))

    def _read(self, rank: Rank, kind: int, keys: list[bytes], host_pages: list[int]) -> list[bool]:
        with rank.pages.filling(kind, host_pages) as pages:
            return self.storage.read(keys, pages)

    async def _within(self, seconds: float, calls: list[Future[Any]]) -> bool:
        """Calls that have not begun by then are dropped, as they are if the request is aborted."""
        waited = [may_fail_unseen(asyncio.wrap_future(call)) for call in calls]
        try:
            late = (await asyncio.wait(waited, timeout=seconds))[1]
        finally:
            running = [call for call in calls if not (call.cancel() or call.done())]
        for call in running:
            self._overdue.add(call)
            call.add_done_callback(self._overdue.discard)
        return not late

    # Writing

    async def run(self) -> NoReturn:
        while True:
            await self._changed.until(lambda: self._wanted and (self._backlog or not self._usable))
            try:
                if (scope := self._wanted) and not self._usable:
                    await self._on_writer(self.storage.open, scope)
                    self._opened = scope
                    found = f", with {self.storage.used} pages" if self.storage.capacity else ""
                    log.info("the %s cache is open%s", self.account.tier, found)
                else:
                    self._writing = True
                    await self._write(*self._next_write())
            except Exception as error:
                self._failed(error)
                self._writing = False
                self._drop_backlog()
                await asyncio.sleep(RETRY_SECONDS)
            self._writing = False
            self._changed.set()

    def _queue_write(self, rank: Rank, keys: list[bytes]) -> None:
        if self._wanted:
            self._backlog_pages += len(keys)
            self._backlog.append((rank, keys))
            while self._backlog_pages > _BACKLOG and len(self._backlog) > 1:
                self._next_write()
            self._changed.set()

    def _drop_backlog(self) -> None:
        self._backlog.clear()
        self._backlog_pages = 0
        self._changed.set()

    def _next_write(self) -> tuple[Rank, list[bytes]]:
        self._backlog_pages -= len(self._backlog[0][1])
        return self._backlog.popleft()

    async def _write(self, rank: Rank, prefix: list[bytes]) -> None:
        """A batch at a time, so that a slow storage holds little host memory, and no page of the pool."""
        connector, spec = rank.tier.connector, self._spec
        parts = by_kind(spec, prefix if spec.full else [], [])
        for blocks, key in enumerate(prefix if spec.is_hybrid else (), 1):
            if connector.has_anywhere(snapshot_key(key)):
                parts += by_kind(spec, [], connector.hybrid_keys(prefix, blocks))
        everything = [key for _, keys in parts for key in keys]
        stored = dict(zip(everything, await self._on_writer(self.storage.find, everything), strict=True))
        for kind, batch in self._batches(parts):
            if all(map(stored.get, batch)):
                continue
            keys = batch if bundle_size(spec, kind) > 1 else [key for key in batch if not stored[key]]
            if not await self._write_batch(rank, kind, keys):
                break
        if not all(stored.values()):
            await self._on_writer(self.storage.find, everything)  # so that its start is evicted last

    async def _write_batch(self, rank: Rank, kind: int, keys: list[bytes]) -> bool:
        """Returns False if the worker no longer has the pages."""
        connector = rank.tier.connector
        connector.saver.save(keys)
        await rank.tier.saved.until(lambda: connector.saver.saving.keys().isdisjoint(keys))
        if not (self._usable and all(key in connector.host.page_of for key in keys)):
            return False
        pages, began = connector.host.acquire(keys), time.monotonic()
        try:
            await self._on_writer(lambda: self.storage.write(keys, rank.pages.gather(kind, pages)))
        finally:
            connector.host.release(pages, expendable=connector.cache.is_warm(keys[-1]))
        self.account.wrote(len(keys) * self._page_bytes, began)
        return True

    def _on_writer(self, work: Callable[..., T], *args: Any) -> "asyncio.Future[T]":
        return asyncio.get_running_loop().run_in_executor(self._writer, work, *args)

    def _batches(self, parts: list[tuple[int, list[bytes]]]) -> Iterator[tuple[int, list[bytes]]]:
        most = min(_BATCH_BYTES // self._page_bytes, self._ranks[0].tier.connector.host.total // _READERS)
        for kind, keys in parts:
            bundle = bundle_size(self._spec, kind)
            size = bundle * max(1, most // bundle)
            yield from ((kind, keys[at : at + size]) for at in range(0, len(keys), size))

    def _failed(self, error: Exception) -> None:
        self.account.failed()
        if time.monotonic() > self._warned + _WARNING_SECONDS:
            self._warned = time.monotonic()
            log.warning(
                "a call to the %s cache has failed, which costs a miss: %s",
                self.account.tier,
                error,
            )


def _on_loop(
    loop: asyncio.AbstractEventLoop, callback: Callable[[Future[Any]], None], call: Future[Any]
) -> None:
    with suppress(RuntimeError):  # the loop has closed
        loop.call_soon_threadsafe(callback, call)
