"""What a transport is, and the two that need no UCX: a gRPC stream, and the copy that warm-up uses."""

import asyncio
from collections.abc import AsyncIterator
from typing import NamedTuple, Protocol

import grpc
import numpy as np

from kvbaton.rpc.server import Mesh
from kvbaton.v1.worker_pb2 import ReadPagesRequest, ReadPagesResponse, Span, UcxPool
from kvbaton.v1.worker_pb2_grpc import WorkerStub

from ..kvcache.allocator import Spans
from ..kvcache.reshard import Cuts, ShardSlice, our_spans, their_spans

SLOW_PATHS = ("grpc", "tcp", "emulated")  # the slowest first
MESSAGE_BYTES = 1 << 20  # larger messages are no faster, and hold the interpreter for longer


class Pool(Protocol):
    """The part of the page pool that handoffs use. The calls block, so they run in threads."""

    page_bytes: int

    def checksums(self, pages: list[int], spans: Spans = None) -> list[int]: ...
    def read(self, pages: list[int], spans: Spans = None) -> bytes: ...
    def write(self, pages: list[int], data: bytes, spans: Spans = None) -> None: ...


class HostPages(Protocol):
    """A rank's pages in host memory, as in kvcache/host_pool.py. The calls block."""

    def pin(self) -> int: ...
    def copy(self, pairs: list[tuple[int, int]], *, save: bool) -> None: ...
    def memory(self) -> np.ndarray: ...


class TransportError(Exception):
    """A read did not work. No byte of it can land any more."""


class ReadRefused(TransportError):
    """The peer would not serve these pages, which says nothing about the link."""


class Link(Protocol):
    """A way to read the pool of one of a peer's ranks into that of one of ours."""

    path: str  # what really carries the bytes

    async def read(self, room: int, theirs: list[int], ours: list[int], cuts: Cuts = None) -> None:
        """Copy pages. Returns or raises only when no byte can land any more; never cancel it."""

    def close(self) -> None: ...


class Agent(Protocol):
    """A rank's NIXL agent."""

    offer: UcxPool

    async def connect(self, peer: UcxPool) -> Link: ...
    async def register(self) -> UcxPool: ...
    async def deregister(self) -> None: ...


class RankPool(NamedTuple):
    """One rank's KV pool, what its pages hold, its agent if it has UCX, and its host memory."""

    pool: Pool
    slices: list[ShardSlice]
    ucx: Agent | None
    host: HostPages


class GrpcLink:
    """Reads pages through the peer's ReadPages call."""

    path = "grpc"

    def __init__(self, pool: Pool, peer: WorkerStub, rank: int, mesh: Mesh) -> None:
        self._rank = rank
        self._pool = pool
        self._peer = peer
        self._mesh = mesh

    async def read(self, room: int, theirs: list[int], ours: list[int], cuts: Cuts = None) -> None:
        done, width = 0, _width(self._pool, our_spans(cuts))
        spans = [Span(offset=offset, length=length) for offset, length in their_spans(cuts) or ()]
        try:
            request = ReadPagesRequest(room=room, pages=theirs, rank=self._rank, spans=spans)
            async for message in self._peer.ReadPages(request, metadata=self._mesh.metadata):
                data = message.data
                count, rest = divmod(len(data), width)
                if rest or done + count > len(ours):
                    raise TransportError("the peer's pages have another size")
                await asyncio.to_thread(self._pool.write, ours[done : done + count], data, our_spans(cuts))
                done += count
        except grpc.aio.AioRpcError as error:
            refused = error.code() is grpc.StatusCode.FAILED_PRECONDITION
            raise (ReadRefused if refused else TransportError)(error.details()) from None
        except (grpc.aio.UsageError, asyncio.CancelledError):  # how gRPC reports a closed channel
            raise TransportError("the connection to the peer is closed") from None
        if done < len(ours):
            raise TransportError(f"the peer sent {done} of {len(ours)} pages")

    def close(self) -> None:
        """The channel belongs to the caller."""


async def stream_pages(pool: Pool, pages: list[int], spans: Spans) -> AsyncIterator[ReadPagesResponse]:
    """The sender's half of a GrpcLink."""
    count = max(1, MESSAGE_BYTES // _width(pool, spans))
    for start in range(0, len(pages), count):
        yield ReadPagesResponse(data=await asyncio.to_thread(pool.read, pages[start : start + count], spans))


def _width(pool: Pool, spans: Spans) -> int:
    return max(1, sum(length for _, length in spans)) if spans else pool.page_bytes


class SelfLink:
    """Reads whole pages of a rank's own pool."""

    path = "self"

    def __init__(self, pool: Pool) -> None:
        self._pool = pool

    async def read(self, room: int, theirs: list[int], ours: list[int], cuts: Cuts = None) -> None:
        await asyncio.to_thread(lambda: self._pool.write(ours, self._pool.read(theirs)))

    def close(self) -> None:
        """There is nothing to close."""
