"""The gRPC stream between the hub and a follower, which carries the bytes of several sockets each way."""

import asyncio
import socket
from collections.abc import Sequence
from contextlib import suppress
from typing import Any

import grpc
import msgspec

# Its messages are msgpack: an empty greeting from the hub, the follower's rank and description, an empty welcome once
# all nodes are there, and from then on lists of pieces.
SERVICE, METHOD = "kvbaton.v1.Nodes", "Join"
_PIECE_BYTES = 1 << 18  # so that one rank's pages or weights do not hold up the other sockets
_MOST_PIECES = 16
Piece = tuple[int, bytes]  # the socket's number, and its next bytes; none when it has closed


async def relay(stream: Any, sockets: Sequence[socket.socket]) -> None:
    """Returns when the stream has ended. All that is waiting leaves in one message, as a step's calls do."""
    ends = [await asyncio.open_connection(sock=each, limit=_PIECE_BYTES) for each in sockets]
    waiting = asyncio.Queue[Piece](_MOST_PIECES)

    async def collect(number: int) -> None:
        with suppress(OSError):
            while data := await ends[number][0].read(_PIECE_BYTES):
                await waiting.put((number, data))
        await waiting.put((number, b""))

    async def send() -> None:
        with suppress(grpc.RpcError, grpc.aio.BaseError, asyncio.InvalidStateError):  # the read sees it too
            while True:
                pieces = [await waiting.get(), *(waiting.get_nowait() for _ in range(waiting.qsize()))]
                await stream.write(msgspec.msgpack.encode(pieces))

    tasks = list(map(asyncio.create_task, [send(), *map(collect, range(len(ends)))]))
    try:
        with suppress(grpc.RpcError):
            while (message := await stream.read()) is not grpc.aio.EOF:
                for number, data in msgspec.msgpack.decode(message, type=list[Piece]):
                    if not (writer := ends[number][1]).is_closing():
                        writer.write(data) if data else writer.close()
    finally:
        for task in tasks:
            task.cancel()
        for _, writer in ends:
            writer.close()
