"""Runs one DP rank's copies to and from host memory, on threads beside the steps, and pins that memory."""

import asyncio
import logging
import time
from collections.abc import Callable
from functools import partial
from typing import TypeVar

from kvbaton.rpc.lifecycle import Signal, spawn

from ..batching.scheduler import Scheduler
from ..kv_transfer.transport import RankPool
from .accounts import Account
from .host_connector import HostConnector, Load
from .host_saver import Save

log = logging.getLogger(__name__)
T = TypeVar("T")


class HostTier:
    """The `Loader` of a host connector, which makes its saves too."""

    def __init__(
        self, connector: HostConnector, scheduler: Scheduler, shards: list[RankPool], account: Account
    ) -> None:
        self.connector, self.scheduler, self.shards = connector, scheduler, shards
        self.saved = Signal()
        connector.loader, connector.saver.start = self, lambda save: spawn(self._save(save))
        self._account, self._page_bytes = account, sum(each.pool.page_bytes for each in shards)
        self._saving, self._loading = asyncio.Lock(), asyncio.Lock()
        self._step_loads: dict[Load, float] = {}

    async def pin(self, pages: int) -> None:
        """Grow to this size. The cache works with what it has meanwhile."""
        host, began = self.connector.host, time.monotonic()
        while host.total < pages:
            pinned = min(pages, *await self._on_ranks([each.host.pin for each in self.shards]))
            if pinned == host.total:
                log.warning(
                    "the host cache stays at %d of %d pages, for lack of memory to pin", pinned, pages
                )
                return
            host.grow(pinned)
        size, seconds = pages * self._page_bytes / (1 << 30), time.monotonic() - began
        log.info("the host cache holds %d pages in %.1f GiB, after %.1f s", pages, size, seconds)

    async def saves_ended(self) -> None:
        """Return once no save that has begun reads the pool any more."""
        await asyncio.sleep(0)  # one that has just been spawned takes its place in the queue
        async with self._saving:
            pass

    def load(self, load: Load) -> None:
        if load.in_step:
            self._step_loads[load] = time.monotonic()
        else:
            self.scheduler.begin_copy(load.sequence)
            spawn(self._load(load))

    def step_loaded(self, load: Load) -> None:
        self._note(load, self._step_loads.pop(load), typical=False)  # its time includes the step's

    async def _save(self, save: Save) -> None:
        async with self._saving:
            began = time.monotonic()
            await self._copy(save.pairs, save=True)
            self._account.wrote(len(save.pairs) * self._page_bytes, began)
            self.connector.saver.finish(save)
        self.saved.set()
        self.scheduler.on_change()

    async def _load(self, load: Load) -> None:
        async with self._loading:
            began = time.monotonic()
            await self._copy(load.pairs, save=False)
        self._note(load, began, typical=True)
        self.connector.end_load(load)
        (self.scheduler.end_copy if load.partial else self.scheduler.finish_load)(
            load.sequence, load.num_tokens
        )

    def _note(self, load: Load, began: float, *, typical: bool) -> None:
        tokens = load.num_tokens - load.sequence.kv.num_pool_tokens
        self._account.read(load.sequence, tokens, len(load.pairs) * self._page_bytes, began, typical=typical)

    async def _copy(self, pairs: list[tuple[int, int]], *, save: bool) -> None:
        await self._on_ranks([partial(each.host.copy, pairs, save=save) for each in self.shards])

    @staticmethod
    async def _on_ranks(calls: list[Callable[[], T]]) -> list[T]:
        return await asyncio.gather(*map(asyncio.to_thread, calls))
