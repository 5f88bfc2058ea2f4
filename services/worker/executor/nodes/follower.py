"""The main process of a node other than 0: runs its ranks for one leader, and ends when that one does."""

import asyncio
import logging
import signal
import socket
from collections.abc import Awaitable, Callable
from contextlib import suppress
from typing import Any

import grpc
import msgspec

from kvbaton.checkpoint.checkpoint import Checkpoint
from kvbaton.config.addresses import join_address
from kvbaton.config.settings import WorkerSettings
from kvbaton.errors import StartupError
from kvbaton.rpc.lifecycle import spawn
from kvbaton.rpc.server import Mesh
from kvbaton.rpc.tokens import MeshTokens

from ..processes import start_ranks
from .agreement import describe_node
from .greeting import greet
from .messages import Beat, Notice, line
from .relay import METHOD, SERVICE, relay

log = logging.getLogger(__name__)
_RETRY_SECONDS = 0.5
_REFUSALS = grpc.StatusCode.UNAUTHENTICATED, grpc.StatusCode.FAILED_PRECONDITION


async def follow(
    settings: WorkerSettings,
    checkpoint: Checkpoint,
    digests: Callable[[], dict[str, str]],
    on_ready: Callable[[], Awaitable[None]],
) -> None:
    """Returns once the worker has drained. Any other end is an error, after which all nodes must start again."""
    facts = await asyncio.to_thread(describe_node, settings, checkpoint)
    first, sockets = start_ranks(settings, checkpoint)
    ours, relayed = socket.socketpair()
    try:
        channel, call = await join(settings, facts)
        async with channel:
            spawn(relay(call, [relayed, *sockets]))
            await _obey(settings, ours, digests, on_ready)
    finally:
        first.kill()  # the others go with it


async def join(
    settings: WorkerSettings, facts: dict[str, str]
) -> tuple[grpc.aio.Channel, grpc.aio.StreamStreamCall]:
    """Returns once the leader has all its nodes."""
    mesh, tokens, last = Mesh(settings), MeshTokens(settings), ""
    address = join_address(str(settings.master_addr), settings.master_port)
    while True:
        channel = mesh.channel(address)  # a new one looks the name up again
        try:
            await greet(channel, tokens, settings.peer_timeout)
            call: Any = channel.stream_stream(f"/{SERVICE}/{METHOD}")(metadata=mesh.metadata)
            if await call.read() is not grpc.aio.EOF:
                with suppress(asyncio.InvalidStateError):  # the call has ended, and the read says why
                    await call.write(msgspec.msgpack.encode((settings.node_rank, facts)))
                if await call.read() is not grpc.aio.EOF:
                    log.info("joined the leader at %s as node %d", address, settings.node_rank)
                    return channel, call
        except grpc.aio.AioRpcError as error:
            if error.code() in _REFUSALS:
                raise StartupError(f"the leader at {address} refuses this node: {error.details()}") from None
            if last != (last := error.details() or ""):
                log.info("waiting for the leader at %s: %r", address, last)
        await channel.close()
        await asyncio.sleep(_RETRY_SECONDS)


async def _obey(
    settings: WorkerSettings,
    leader: socket.socket,
    digests: Callable[[], dict[str, str]],
    on_ready: Callable[[], Awaitable[None]],
) -> None:
    reader, writer = await asyncio.open_connection(sock=leader)
    asyncio.get_running_loop().add_signal_handler(signal.SIGTERM, writer.write, line(Notice(leaving=True)))
    hashed: asyncio.Task[None] | None = None

    async def send_digests() -> None:
        writer.write(line(Notice(await asyncio.to_thread(digests))))

    while (beat := await _next_beat(reader, settings.peer_timeout)).state != "drained":
        if beat.state == "failed":
            raise StartupError(f"the leader has failed: {beat.reason}")
        if beat.state == "loaded":
            hashed = hashed or spawn(send_digests())
        if beat.state == "ready":
            await on_ready()
    log.info("the worker has drained")


async def _next_beat(reader: asyncio.StreamReader, timeout: float) -> Beat:
    try:
        return msgspec.json.decode(await asyncio.wait_for(reader.readuntil(), timeout), type=Beat)
    except TimeoutError:
        raise StartupError(f"the leader has been silent for {timeout:g} s (--peer-timeout)") from None
    except (EOFError, OSError):
        raise StartupError("the leader has ended or cannot be reached; its log may have the cause") from None
