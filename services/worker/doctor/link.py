"""Both ends of a measurement. They have a worker's pool, agent and links, and no model."""

import asyncio
import random
from collections.abc import AsyncIterator, Callable
from time import monotonic
from typing import Any, NamedTuple

import grpc
import torch

from kvbaton.config.addresses import join_address
from kvbaton.config.settings import WorkerSettings
from kvbaton.errors import StartupError
from kvbaton.rpc.server import Mesh
from kvbaton.v1.mesh_pb2 import Peer
from kvbaton.v1.worker_pb2 import ConnectRequest, ReadPagesRequest, ReadPagesResponse
from kvbaton.v1.worker_pb2_grpc import WorkerServicer, add_WorkerServicer_to_server

from ..kernels.device import open_device
from ..kv_transfer.peers import Peers
from ..kv_transfer.transport import RankPool, TransportError, stream_pages
from ..kvcache.allocator import FIRST_PAGE
from ..kvcache.pool import PageFormat, PagePool
from ..kvcache.reshard import Copy
from ..startup.transport import open_ucx

PAGE_BYTES = 2 << 20  # about a page of an 8B model
PAGES = list(range(FIRST_PAGE, FIRST_PAGE + 64))
MEASURE_SECONDS, READ_SECONDS, WAIT_SECONDS = 0.5, 60.0, 600.0
_LENDER = "doctor"  # its incarnation, by which a real worker refuses the reader


class Measurement(NamedTuple):
    path: str
    bytes_per_second: float


class End:
    """One end, which either lends its pages or reads the other's."""

    def __init__(self, settings: WorkerSettings) -> None:
        self._settings, self._mesh = settings, Mesh(settings)
        page = PageFormat(16, PAGE_BYTES, torch.uint8, "doctor")
        try:
            self.pool = PagePool(len(PAGES), page, open_device(settings))
        except RuntimeError as error:
            raise StartupError(f"{str(error).splitlines()[0]}; --device cpu needs no GPU memory") from None
        self._ucx = None if settings.transport == "grpc" else open_ucx(settings, self.pool)
        self._noise = random.Random(1).randbytes(PAGE_BYTES + PAGES[-1])

    def _contents(self, page: int) -> bytes:
        return self._noise[page : page + PAGE_BYTES]

    def _peers(self, incarnation: str, *, ucx: bool = True) -> Peers:
        settings = self._settings
        address = join_address(settings.advertise_host or settings.host, 0)
        no_host_pages: Any = None
        rank_pool = RankPool(self.pool, [], self._ucx if ucx else None, no_host_pages)
        me = Peer(incarnation=incarnation, address=address, tp=1, pp=1)
        return Peers(me, [rank_pool], self._mesh, settings.transport)

    async def lend(self, port: int, on_listening: Callable[[int], object]) -> None:
        """Returns when the first reader has finished."""
        for page in PAGES:
            self.pool.write([page], self._contents(page))
        server, lender = self._mesh.server(), _Lender(self._peers(_LENDER))
        server.add("Worker", add_WorkerServicer_to_server, lender)
        on_listening(await self._mesh.listen(server, port))
        try:
            await asyncio.wait_for(lender.done.wait(), WAIT_SECONDS)
        except TimeoutError:
            raise StartupError(f"nobody has measured in {WAIT_SECONDS:g} s") from None
        finally:
            await server.stop()

    async def measure(self, address: str) -> AsyncIterator[Measurement]:
        """First the path that workers would take, then gRPC if that is another and both ends allow it."""
        lender = Peer(id=address, incarnation=_LENDER, address=address, tp=1, pp=1)
        yield (first := await self._read(self._peers("reader"), lender))
        if first.path != "grpc" and self._settings.transport == "auto":
            peers = self._peers("reader", ucx=False)
            try:
                await peers.link(lender)
            except TransportError:  # the other end has --transport ucx
                return
            yield await self._read(peers, lender)

    async def _read(self, peers: Peers, lender: Peer) -> Measurement:
        link = await peers.link(lender)

        async def read() -> None:
            try:
                everything = link.read(0, [Copy(0, 0, PAGES, PAGES, None)])
                await asyncio.wait_for(asyncio.shield(everything), READ_SECONDS)
            except TimeoutError:
                raise TransportError(f"a read by {link.path} did not end in {READ_SECONDS:g} s") from None

        for page in PAGES:
            self.pool.write([page], bytes(PAGE_BYTES))
        await read()  # which also warms the path up
        if any(self.pool.read([page]) != self._contents(page) for page in PAGES):
            raise TransportError(f"pages arrived damaged by {link.path}")
        began, reads = monotonic(), 0
        while (seconds := monotonic() - began) < MEASURE_SECONDS:
            await read()
            reads += 1
        return Measurement(link.path, reads * len(PAGES) * PAGE_BYTES / seconds)


class _Lender(WorkerServicer):
    def __init__(self, peers: Peers) -> None:
        self.done = asyncio.Event()
        self._peers = peers
        self._links = 0

    async def Connect(self, request: ConnectRequest, context: grpc.aio.ServicerContext) -> None:
        self._links += 1
        try:
            await self._peers.serve_link(context.write)
        finally:
            self._links -= 1
            if not self._links:
                self.done.set()

    async def ReadPages(self, request: ReadPagesRequest, context: Any) -> AsyncIterator[ReadPagesResponse]:
        if not self._peers.offer.grpc or max(request.pages, default=0) > PAGES[-1]:
            await context.abort(grpc.StatusCode.FAILED_PRECONDITION, "it does not lend these pages by gRPC")
        async for message in stream_pages(self._peers.rank_pools[0].pool, list(request.pages), None):
            yield message
