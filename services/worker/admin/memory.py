"""Sleep and wake: releases a worker's GPU memory once nothing uses it, and takes it back."""

import asyncio
import logging
from collections.abc import Callable, Iterable

import grpc

from kvbaton.errors import RequestError

from ..engine.loaded_model import LoadedModel
from ..kv_tiers.tiers import Tiers
from ..kv_transfer.peers import Peers
from ..server.connections import Connections

log = logging.getLogger(__name__)
SETTLE_SECONDS = 1.0  # a request that has just ended may leave a step in flight


class MemoryControl:
    """Orders a release or a resume against requests, the prefix cache and the peers that read the KV pool."""

    def __init__(
        self,
        model: LoadedModel,
        peers: Peers,
        tiers: Tiers,
        connections: Connections,
        tensors: asyncio.Lock,
    ) -> None:
        self.released: frozenset[str] = frozenset()  # tags; during a change, those of before and after
        self.on_change: Callable[[], None] = lambda: None
        self._model, self._peers, self._tensors = model, peers, tensors
        self._tiers, self._connections = tiers, connections

    async def change(self, tags: Iterable[str], *, release: bool) -> None:
        async with self._tensors:
            before = self.released
            after = before.union(tags) if release else before.difference(tags)
            if release and not before:
                await self._require(lambda: self._connections.idle, "requests are running")
            if drops_kv := "kv_cache" in after - before:
                problem = "pages are in quarantine, because a read from a peer has not ended"
                await self._require(self._no_quarantine, problem)
            if after == before:
                return
            self._set(before | after)
            if drops_kv:
                await self._tiers.leave_pool()
                await self._peers.withdraw()
            await asyncio.wrap_future(self._model.thread.submit(self._model.controls.set_released, after))
            if "kv_cache" in before - after:
                await self._peers.offer_again()
            self._set(after)
        log.info("released: %s", ", ".join(sorted(after)) or "nothing")

    async def _require(self, condition: Callable[[], bool], problem: str) -> None:
        if not await self._connections.changed.until(condition, SETTLE_SECONDS):
            raise RequestError(grpc.StatusCode.FAILED_PRECONDITION, problem)

    def _no_quarantine(self) -> bool:
        return not any(each.kv.reservations.quarantined for each in self._connections.schedulers)

    def _set(self, released: frozenset[str]) -> None:
        self.released = released
        self.on_change()
