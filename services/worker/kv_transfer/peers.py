"""Links to other workers' pools: made on first use, tested with a probe page, dropped with the peer."""

import asyncio
import logging
import random
from collections.abc import Awaitable, Callable
from contextlib import suppress
from functools import partial
from operator import attrgetter

import grpc

from kvbaton.cluster.roles import pair_of
from kvbaton.rpc.lifecycle import Signal, crash, may_fail_unseen, spawn
from kvbaton.rpc.server import Mesh
from kvbaton.v1.mesh_pb2 import Peer
from kvbaton.v1.worker_pb2 import ConnectRequest, ConnectResponse
from kvbaton.v1.worker_pb2_grpc import WorkerStub

from .. import metrics
from ..kvcache.allocator import LANDING_PAGE, PROBE_PAGE, Spans
from ..kvcache.reshard import Copy, Cut, Cuts, ReshardPlan, ShardSlice
from .link_speed import LinkSpeed
from .rank_links import RankLinks
from .transport import SLOW_PATHS, GrpcLink, Link, Pool, RankPool, SelfLink, TransportError

log = logging.getLogger(__name__)
PROBE_SECONDS = 10.0
DETACH_SECONDS = 5.0


class Unreachable(TransportError):
    """The peer did not answer at all, which says nothing about the transport."""


class Peers:
    """This worker's links to other pools, and its side of their links to its own."""

    def __init__(self, me: Peer, rank_pools: list[RankPool], mesh: Mesh, wanted: str) -> None:
        self.me, self.rank_pools, shards = me, rank_pools, rank_pools[: me.tp * me.pp]
        self._layout = [rank_pool.slices for rank_pool in shards]
        self.same_layout = ReshardPlan(self._layout, self._layout)  # for a peer of the same sizes
        self.page_bytes = sum(rank_pool.pool.page_bytes for rank_pool in shards)  # over all TP and PP ranks
        # To receive and to send, by the peer's layout.
        self._plans: dict[tuple[bytes, ...], tuple[ReshardPlan, ReshardPlan]] = {}
        self._agents = [rank_pool.ucx for rank_pool in rank_pools if rank_pool.ucx]
        self.offer = ConnectResponse(
            ucx=[agent.offer for agent in self._agents], grpc=wanted != "ucx", ranks=len(rank_pools)
        )
        for pool, slices, *_ in shards:
            self.offer.shards.add(page_bytes=pool.page_bytes, slices=[each._asdict() for each in slices])
        self.path = "none"  # of the latest link that is open, or else of the last that was
        self.speed, self.pair_speed = LinkSpeed(), LinkSpeed()  # from outside its pair, and within it
        self._paths: dict[RankLinks, str] = {}  # of the open links, oldest first
        self.withdrawn = False  # the pool is released, or about to be
        self._attached = 0  # peers that hold a link to our pool
        self._mesh = mesh
        self._ucx_stays_local = mesh.encrypted and wanted != "ucx"  # UCX cannot encrypt
        self._links: dict[str, asyncio.Future[RankLinks]] = {}
        self._changed = Signal()
        self._probing = asyncio.Lock()  # there is one landing page
        self._pattern = random.Random(0).randbytes(max(rank_pool.pool.page_bytes for rank_pool in rank_pools))
        self._write_probes()

    def link(self, peer: Peer) -> "asyncio.Future[RankLinks]":
        """The link to a peer, or a TransportError. Do not cancel it: others may wait for it too."""
        if peer.incarnation not in self._links:
            link = self._links[peer.incarnation] = asyncio.get_running_loop().create_future()
            if peer.incarnation == self.me.incarnation:
                link.set_result(own := RankLinks(self.same_layout, self.same_layout))
                own.links = {
                    (rank, rank): SelfLink(rank_pool.pool) for rank, rank_pool in enumerate(self.rank_pools)
                }
            else:
                may_fail_unseen(link)  # logged in _keep
                spawn(self._keep(peer, link))
        return self._links[peer.incarnation]

    async def send_plan(self, reader: Peer) -> ReshardPlan:
        """A reader checksums the slices that it reads, so their owner must know which those are."""
        if (reader.tp, reader.pp) == (self.me.tp, self.me.pp):
            return self.same_layout
        return (await asyncio.shield(self.link(reader))).send_plan

    def drop(self, peer: Peer, link: "asyncio.Future[RankLinks]") -> None:
        """Give up a link that failed: the next use makes a new one. Reads that are on it may still finish."""
        if self._links.get(peer.incarnation) is link:
            del self._links[peer.incarnation]
            self._changed.set()

    async def probed(self, timeout: float) -> None:
        """Give the links that are being made a moment to finish."""
        if pending := [link for link in self._links.values() if not link.done()]:
            await asyncio.wait(pending, timeout=timeout)

    async def probe_speeds(self) -> None:
        """Runs until cancelled. Where links of one kind differ, one with a slow path counts."""
        while True:
            for link in sorted(self._paths, key=lambda each: each.path not in SLOW_PATHS):
                if link.speed.probe_is_due:
                    with suppress(TransportError):  # `_keep` sees to a peer that is gone
                        await link.speed.probe(partial(self._read_probes, link))
            await asyncio.sleep(0.5)

    async def serve_link(self, write: Callable[[ConnectResponse], Awaitable[None]]) -> None:
        """Serve a peer's Connect call, until the peer ends it."""
        self._attached += 1
        try:
            await write(self.offer)
            await self._changed.until(lambda: self.withdrawn)
            await write(ConnectResponse(withdrawn=True))
            await asyncio.Event().wait()
        finally:
            self._attached -= 1
            self._changed.set()

    async def checksums(self, slices: list[tuple[int, list[int], Spans]]) -> list[int]:
        """Of our own pages: one for each page of each (rank, pages, spans), in order."""
        pools = [rank_pool.pool for rank_pool in self.rank_pools]
        work = [asyncio.to_thread(pools[rank].checksums, pages, spans) for rank, pages, spans in slices]
        try:
            if len(work) == 1:
                return await work[0]
            return [each for sums in await asyncio.gather(*work) for each in sums]
        except Exception as error:  # a pool that cannot be read will not recover
            crash(error)

    async def withdraw(self) -> None:
        """Before the pool is freed: peers detach, and then it is deregistered."""
        async with self._probing:
            self.withdrawn = True
        self._links.clear()
        self._changed.set()
        if not await self._changed.until(lambda: not self._attached, DETACH_SECONDS):
            log.warning("%d peers have not detached from the pool", self._attached)
        for agent in self._agents:
            await agent.deregister()

    async def offer_again(self) -> None:
        await asyncio.to_thread(self._write_probes)
        for offer, agent in zip(self.offer.ucx, self._agents, strict=True):
            offer.CopyFrom(await agent.register())
        self.withdrawn = False

    async def _keep(self, peer: Peer, future: "asyncio.Future[RankLinks]") -> None:
        async with self._mesh.channel(peer.address) as channel:
            stub = WorkerStub(channel)
            call = stub.Connect(ConnectRequest(incarnation=peer.incarnation), metadata=self._mesh.metadata)
            try:
                link = await self._open(peer, stub, await _first(call))
            except TransportError as error:
                log.warning("cannot read the pages of %s: %s", peer.id, error)
                self.drop(peer, future)
                future.set_exception(error)
                return
            link.stub = stub
            link.speed = (
                self.pair_speed if pair_of(peer) and pair_of(peer) == pair_of(self.me) else self.speed
            )
            self.path = self._paths[link] = link.path
            slow = link.path in SLOW_PATHS and bool(self._agents) and self._ucx_may_reach(peer)
            log.log(logging.WARNING if slow else logging.INFO, "pages from %s move by %s", peer.id, link.path)
            future.set_result(link)
            # It is silent until the peer or its pool goes.
            closing = may_fail_unseen(asyncio.ensure_future(call.read()))
            closing.add_done_callback(lambda _: self.drop(peer, future))
            with metrics.LINKS.labels(link.path).track_inprogress():
                await self._changed.until(lambda: self._links.get(peer.incarnation) is not future)
                closing.add_done_callback(lambda _: self._changed.set())
                for read in link.reads:
                    read.add_done_callback(lambda _: self._changed.set())
                await self._changed.until(lambda: not link.reads or closing.done() or self.withdrawn)
            del self._paths[link]
            self.path = next(reversed(self._paths.values()), self.path)
            link.close()

    async def _open(self, peer: Peer, stub: WorkerStub, offer: ConnectResponse) -> RankLinks:
        grpc_allowed = self.offer.grpc and offer.grpc

        async def by_ucx(theirs: int, ours: int) -> Link:
            return await self._agents[ours].connect(offer.ucx[theirs])

        async def by_grpc(theirs: int, ours: int) -> Link:
            return GrpcLink(self.rank_pools[ours].pool, stub, theirs, self._mesh)

        if self._agents and offer.ucx and self._ucx_may_reach(peer):
            try:
                return await self._build(offer, by_ucx)
            except TransportError as error:
                if not grpc_allowed:
                    raise
                log.warning("UCX does not reach %s, so gRPC is tried: %s", peer.id, error)
        elif not grpc_allowed:
            raise TransportError(
                "one of the two has --transport ucx, and the other has no UCX that it may use"
            )
        return await self._build(offer, by_grpc)

    def _ucx_may_reach(self, peer: Peer) -> bool:
        same_host = peer.address.rpartition(":")[0] == self.me.address.rpartition(":")[0]
        return same_host or not self._ucx_stays_local

    async def _build(
        self, offer: ConnectResponse, connect: Callable[[int, int], Awaitable[Link]]
    ) -> RankLinks:
        if (key := tuple(shard.SerializeToString() for shard in offer.shards)) not in self._plans:
            self._plans[key] = await asyncio.to_thread(self._plan, offer)
        links = RankLinks(*self._plans[key])
        try:
            for their, our in links.pairs(offer.ranks, len(self.rank_pools)):
                link = links.links[their, our] = await connect(their, our)
                pool, shard = self.rank_pools[our].pool, offer.shards[their % len(offer.shards)]
                cuts = await self._probe(link, pool, shard.page_bytes)
                if (their, our) in links.receive_plan.pairs():
                    links.probes.append(Copy(their, our, [PROBE_PAGE], [LANDING_PAGE], cuts))
        except TransportError:
            links.close()
            raise
        return links

    def _plan(self, offer: ConnectResponse) -> tuple[ReshardPlan, ReshardPlan]:
        fields = attrgetter(*ShardSlice._fields)
        theirs = [[ShardSlice(*fields(each)) for each in shard.slices] for shard in offer.shards]
        try:
            return ReshardPlan(theirs, self._layout), ReshardPlan(self._layout, theirs)
        except ValueError as error:
            raise TransportError(f"its pages hold something else: {error}") from None

    async def _probe(self, link: Link, pool: Pool, their_bytes: int) -> Cuts:
        """Read the peer's probe page. All start with the same bytes, so one that lands late does no harm."""
        size = min(their_bytes, pool.page_bytes)
        cuts = None if their_bytes == pool.page_bytes else (Cut(0, 0, size),)
        async with self._probing:
            if self.withdrawn:
                raise Unreachable("this worker has released its pool")
            await asyncio.to_thread(pool.write, [LANDING_PAGE], bytes(pool.page_bytes))
            await _within(PROBE_SECONDS, link.read(0, [PROBE_PAGE], [LANDING_PAGE], cuts))
            if (await asyncio.to_thread(pool.read, [LANDING_PAGE]))[:size] != self._pattern[:size]:
                raise TransportError("the probe page arrived damaged")
        return cuts

    async def _read_probes(self, link: RankLinks, count: int) -> int:
        """Read the probe page so many times, on every rank at once. Returns the bytes."""
        copies = [each._replace(theirs=each.theirs * count, ours=each.ours * count) for each in link.probes]
        async with self._probing:
            if self.withdrawn or link not in self._paths:
                raise Unreachable("the link is closed")
            await _within(PROBE_SECONDS, link.read(0, copies))
        pools = self.rank_pools
        return count * sum(
            each.cuts[0].length if each.cuts else pools[each.our_rank].pool.page_bytes for each in copies
        )

    def _write_probes(self) -> None:
        for pool, *_ in self.rank_pools:
            pool.write([PROBE_PAGE], self._pattern[: pool.page_bytes])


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
        await asyncio.wait_for(asyncio.shield(may_fail_unseen(asyncio.ensure_future(read))), seconds)
    except TimeoutError:
        raise TransportError(f"the probe page did not arrive in {seconds:g} s") from None
