"""Follows the membership that the KV store replicas report, and knows which replicas are up."""

import asyncio
import logging
import time
from collections.abc import AsyncGenerator, Callable, Container

import grpc

from kvbaton.rpc.server import SETTLE_SECONDS, Mesh
from kvbaton.v1.kvstore_pb2 import WatchRequest, WatchResponse
from kvbaton.v1.kvstore_pb2_grpc import KvStoreStub
from kvbaton.v1.mesh_pb2 import Peer
from kvbaton.v1.worker_pb2 import DescribeRequest
from kvbaton.v1.worker_pb2_grpc import WorkerStub

from .routing.fleet import Fleet

log = logging.getLogger(__name__)


class Stores:
    """A worker is in the fleet while any replica lists it. While none is up, known workers are asked directly."""

    def __init__(self, fleet: Fleet, mesh: Mesh, on_change: Callable[[], None]) -> None:
        self.heard = False  # whether any has ever answered
        self._fleet = fleet
        self._mesh = mesh
        self._on_change = on_change
        self._listed: dict[str, set[str]] = {}  # incarnations, by the replicas that are up
        self._filled_at: dict[str, float] = {}  # when each came up, or last listed a known worker again

    @property
    def up(self) -> list[str]:
        return list(self._listed)

    def listed_by(self, address: str) -> Container[str]:
        return self._listed.get(address, ())

    async def watch(self, address: str) -> None:
        async def watch(channel: grpc.aio.Channel) -> AsyncGenerator[None, None]:
            try:
                async for change in KvStoreStub(channel).Watch(WatchRequest(), metadata=self._mesh.metadata):
                    self._apply(address, change)
                    yield
            finally:
                self._listed.pop(address, None)
                self._filled_at.pop(address, None)

        def warn(error: grpc.aio.AioRpcError) -> None:
            if self.heard or error.code() != grpc.StatusCode.UNAVAILABLE:  # it may still be starting
                log.warning("cannot watch the KV store at %s: %s", address, error.details())

        await self._mesh.stay_connected(address, watch, warn)

    async def tend(self) -> None:
        """Notice workers that left while no KV store replica was up to report it."""
        while True:
            await asyncio.sleep(1)
            if not self._listed:
                await asyncio.gather(
                    *(self._poll(each.member.peer) for each in list(self._fleet.workers.values()))
                )
                self._on_change()
            elif any(time.monotonic() - since > SETTLE_SECONDS for since in self._filled_at.values()):
                self._drop_unlisted(list(self._fleet.workers))

    async def _poll(self, peer: Peer) -> None:
        async with self._mesh.channel(peer.address) as channel:
            try:
                member = (
                    await WorkerStub(channel).Describe(DescribeRequest(), metadata=self._mesh.metadata)
                ).member
            except grpc.aio.AioRpcError:
                member = None
        if member is None or member.peer != peer:
            self._drop_unlisted([peer.incarnation])
        elif peer.incarnation in self._fleet.workers:
            self._fleet.update(member)

    def _apply(self, address: str, change: WatchResponse) -> None:
        listed = self._listed.setdefault(address, set())
        self._filled_at.setdefault(address, time.monotonic())
        self.heard = True
        for member in change.members:
            incarnation = member.peer.incarnation
            if incarnation not in listed and incarnation in self._fleet.workers:
                self._filled_at[address] = time.monotonic()  # a large fleet takes a while to register again
            listed.add(incarnation)
            self._fleet.update(member)
        listed.difference_update(change.gone)
        self._drop_unlisted(list(change.gone))
        self._on_change()

    def _drop_unlisted(self, incarnations: list[str]) -> None:
        for name in incarnations:
            if name in self._fleet.workers and not any(name in listed for listed in self._listed.values()):
                log.info("%s has left", self._fleet.workers[name].member.peer.id)
                self._fleet.remove(name)
                self._on_change()
