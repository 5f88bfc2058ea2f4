"""Links to other workers' pools: made on first use, proved by a probe page, dropped with the peer."""

import asyncio
import logging
import random
from collections.abc import Awaitable, Callable

import grpc

from kvbaton.lifecycle import Signal, spawn, wait_for
from kvbaton.rpc import Mesh
from kvbaton.v1.mesh_pb2 import Peer
from kvbaton.v1.worker_pb2 import ConnectRequest, ConnectResponse
from kvbaton.v1.worker_pb2_grpc import WorkerStub

from .. import metrics
from ..cache.pages import LANDING_PAGE, PROBE_PAGE
from .transport import GrpcLink, Link, Pool, SelfLink, TransportError
from .ucx import Ucx

log = logging.getLogger(__name__)
PROBE_SECONDS = 10.0
DETACH_SECONDS = 5.0


class Unreachable(TransportError):
    """The peer did not answer at all, which says nothing about the transport."""


class Peers:
    def __init__(self, me: Peer, pool: Pool, mesh: Mesh, ucx: Ucx | None, wanted: str) -> None:
        self.offer = ConnectResponse(ucx=ucx.offer if ucx else None, grpc=wanted != "ucx")
        self.path = "none"  # of the latest link
        self.withdrawn = False  # the pool is released, or about to be
        self._guests = 0  # peers that hold a link to our pool
        self._me = me
        self._pool = pool
        self._mesh = mesh
        self._ucx = ucx
        self._links: dict[str, asyncio.Future[Link]] = {}
        self._dropped = Signal()
        self._probing = asyncio.Lock()  # there is one landing page
        self._pattern = random.Random(0).randbytes(pool.page_bytes)
        pool.write([PROBE_PAGE], self._pattern)

    def link(self, peer: Peer) -> "asyncio.Future[Link]":
        """The link to a peer, or a TransportError. Do not cancel it: others may wait for it too."""
        if peer.incarnation not in self._links:
            link = self._links[peer.incarnation] = asyncio.get_running_loop().create_future()
            if peer.incarnation == self._me.incarnation:
                link.set_result(SelfLink(self._pool))
            else:
                link.add_done_callback(lambda done: done.exception())  # logged in _keep
                spawn(self._keep(peer, link))
        return self._links[peer.incarnation]

    def drop(self, peer: Peer, link: "asyncio.Future[Link]") -> None:
        """Give up a link that failed; the next use makes a new one."""
        if self._links.get(peer.incarnation) is link:
            del self._links[peer.incarnation]
            self._dropped.set()

    async def probed(self, timeout: float) -> None:
        """Give the links that are being made a moment to finish."""
        if pending := [link for link in self._links.values() if not link.done()]:
            await asyncio.wait(pending, timeout=timeout)

    async def host(self, write: Callable[[ConnectResponse], Awaitable[None]]) -> None:
        """Serve a peer's Connect call, until the peer ends it."""
        self._guests += 1
        try:
            await write(self.offer)
            await self._dropped.until(lambda: self.withdrawn)
            await write(ConnectResponse(withdrawn=True))
            await asyncio.Event().wait()
        finally:
            self._guests -= 1

    async def withdraw(self) -> None:
        """Before the pool is freed: peers detach, and then it is deregistered."""
        async with self._probing:
            self.withdrawn = True
        self._links.clear()
        self._dropped.set()
        if not await wait_for(lambda: not self._guests, DETACH_SECONDS):
            log.warning("%d peers have not let go of the pool", self._guests)
        if self._ucx:
            await self._ucx.deregister()

    async def offer_again(self) -> None:
        await asyncio.to_thread(self._pool.write, [PROBE_PAGE], self._pattern)
        if self._ucx:
            self.offer.ucx.CopyFrom(await self._ucx.register())
        self.withdrawn = False

    async def _keep(self, peer: Peer, slot: "asyncio.Future[Link]") -> None:
        async with self._mesh.channel(peer.address) as channel:
            stub = WorkerStub(channel)
            call = stub.Connect(ConnectRequest(incarnation=peer.incarnation), metadata=self._mesh.metadata)
            try:
                link = await self._open(peer, stub, await _first(call))
            except TransportError as error:
                log.warning("cannot read the pages of %s: %s", peer.id, error)
                self.drop(peer, slot)
                slot.set_exception(error)
                return
            self.path = link.path
            slow = link.path in ("tcp", "grpc") and self._ucx is not None
            log.log(logging.WARNING if slow else logging.INFO, "pages from %s move by %s", peer.id, link.path)
            slot.set_result(link)
            farewell = asyncio.ensure_future(call.read())  # it is silent until the peer or its pool goes
            farewell.add_done_callback(lambda done: done.cancelled() or done.exception())
            farewell.add_done_callback(lambda _: self.drop(peer, slot))
            with metrics.LINKS.labels(link.path).track_inprogress():
                await self._dropped.until(lambda: self._links.get(peer.incarnation) is not slot)
            link.close()

    async def _open(self, peer: Peer, stub: WorkerStub, offer: ConnectResponse) -> Link:
        grpc_allowed = self.offer.grpc and offer.grpc
        if self._ucx and offer.HasField("ucx"):
            try:
                return await self._probe(await self._ucx.connect(offer.ucx))
            except TransportError as error:
                if not grpc_allowed:
                    raise
                log.warning("UCX does not reach %s, so gRPC is tried: %s", peer.id, error)
        elif not grpc_allowed:
            raise TransportError("one of the two has --transport ucx, and the other has no UCX")
        return await self._probe(GrpcLink(self._pool, stub, self._mesh))

    async def _probe(self, link: Link) -> Link:
        """Read the peer's probe page. All hold the same bytes, so one that lands late does no harm."""
        async with self._probing:
            try:
                if self.withdrawn:
                    raise Unreachable("this worker has released its pool")
                await asyncio.to_thread(self._pool.write, [LANDING_PAGE], bytes(self._pool.page_bytes))
                await _within(PROBE_SECONDS, link.read(0, [PROBE_PAGE], [LANDING_PAGE]))
                if await asyncio.to_thread(self._pool.read, [LANDING_PAGE]) != self._pattern:
                    raise TransportError("the probe page arrived damaged")
            except TransportError:
                link.close()
                raise
        return link


async def _first(call: grpc.aio.UnaryStreamCall) -> ConnectResponse:
    try:
        offer = await call.read()
    except grpc.aio.AioRpcError as error:
        raise Unreachable(error.details()) from None
    if not isinstance(offer, ConnectResponse):
        raise Unreachable("it is shutting down")
    return offer


async def _within(seconds: float, read: Awaitable[None]) -> None:
    try:
        await asyncio.wait_for(asyncio.shield(read), seconds)
    except TimeoutError:
        raise TransportError(f"the probe page did not arrive in {seconds:g} s") from None
