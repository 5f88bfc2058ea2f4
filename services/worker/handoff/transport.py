"""What a transport is, and the two that need no UCX: a gRPC stream, and the copy that warm-up uses."""

import asyncio
from collections.abc import AsyncIterator
from typing import Protocol

import grpc

from kvbaton.rpc import Mesh
from kvbaton.v1.worker_pb2 import ReadPagesRequest, ReadPagesResponse
from kvbaton.v1.worker_pb2_grpc import WorkerStub

MESSAGE_BYTES = 1 << 20  # larger messages are no faster, and hold the interpreter for longer


class Pool(Protocol):
    """The part of the page pool that handoffs use. The calls block, so they run in threads."""

    page_bytes: int

    def checksums(self, pages: list[int]) -> list[int]: ...
    def read(self, pages: list[int]) -> bytes: ...
    def write(self, pages: list[int], data: bytes) -> None: ...


class TransportError(Exception):
    """A read did not work. No byte of it can land any more."""


class Link(Protocol):
    """A way to read one peer's pool into ours."""

    path: str  # what really carries the bytes

    async def read(self, room: int, theirs: list[int], ours: list[int]) -> None:
        """Copy pages. Returns or raises only when no byte can land any more; never cancel it."""

    def close(self) -> None: ...


class GrpcLink:
    path = "grpc"

    def __init__(self, pool: Pool, peer: WorkerStub, mesh: Mesh) -> None:
        self._pool = pool
        self._peer = peer
        self._mesh = mesh

    async def read(self, room: int, theirs: list[int], ours: list[int]) -> None:
        done = 0
        try:
            request = ReadPagesRequest(room=room, pages=theirs)
            async for message in self._peer.ReadPages(request, metadata=self._mesh.metadata):
                data = message.data
                count, rest = divmod(len(data), self._pool.page_bytes)
                if rest or done + count > len(ours):
                    raise TransportError("the peer's pages have another size")
                await asyncio.to_thread(self._pool.write, ours[done : done + count], data)
                done += count
        except grpc.aio.AioRpcError as error:
            raise TransportError(error.details()) from None
        except (grpc.aio.UsageError, asyncio.CancelledError):  # how gRPC reports a closed channel
            raise TransportError("the connection to the peer is closed") from None
        if done < len(ours):
            raise TransportError(f"the peer sent {done} of {len(ours)} pages")

    def close(self) -> None:
        """The channel belongs to the caller."""


async def stream_pages(pool: Pool, pages: list[int]) -> AsyncIterator[ReadPagesResponse]:
    """The owner's half of a GrpcLink."""
    count = max(1, MESSAGE_BYTES // pool.page_bytes)
    for start in range(0, len(pages), count):
        yield ReadPagesResponse(data=await asyncio.to_thread(pool.read, pages[start : start + count]))


class SelfLink:
    """Reads our own pool."""

    path = "self"

    def __init__(self, pool: Pool) -> None:
        self._pool = pool

    async def read(self, room: int, theirs: list[int], ours: list[int]) -> None:
        await asyncio.to_thread(lambda: self._pool.write(ours, self._pool.read(theirs)))

    def close(self) -> None:
        """There is nothing to close."""
