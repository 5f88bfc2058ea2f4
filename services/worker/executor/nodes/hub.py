"""The process on node 0 that listens on --master-port. It admits one follower of each rank, once, and relays for them.

It has an interpreter of its own, so that the traffic of many ranks takes no time from the engine's loop.
"""

import asyncio
import logging
import os
import socket
from functools import partial
from multiprocessing.connection import Connection
from typing import Any, NoReturn

import grpc
import msgspec
import uvloop

from kvbaton.config.settings import WorkerSettings
from kvbaton.errors import StartupError
from kvbaton.observability.telemetry import start_logging
from kvbaton.rpc.lifecycle import Signal
from kvbaton.rpc.server import Mesh
from kvbaton.rpc.tokens import MeshTokens

from ..children import enter_child
from . import greeting
from .agreement import check_same
from .relay import METHOD, SERVICE, relay

log = logging.getLogger(__package__)
_REMIND_SECONDS = 30.0


class Hub:
    """Until all followers are there, any may come and go. After that, no node is ever admitted again."""

    def __init__(self, settings: WorkerSettings, facts: dict[str, str], sockets: list[socket.socket]) -> None:
        self._settings, self._facts, self._followers = settings, facts, range(1, settings.nnodes)
        each = len(sockets) // len(self._followers)
        self._sockets = {node: sockets[(node - 1) * each : node * each] for node in self._followers}
        self._addresses: dict[int, str] = {}
        self._mesh = Mesh(settings)
        self.server = self._mesh.server()
        self._changed, self._complete = Signal(), asyncio.Event()

    async def gather(self) -> list[str]:
        """Returns the address of each node, on the network over which they have met."""
        greet = partial(greeting.answer, MeshTokens(self._settings))
        services: dict[str, dict[str, Any]] = {
            greeting.SERVICE: {greeting.METHOD: grpc.unary_unary_rpc_method_handler(greet)},
            SERVICE: {METHOD: grpc.stream_stream_rpc_method_handler(self._join)},
        }
        self.server.grpc.add_generic_rpc_handlers(
            [grpc.method_handlers_generic_handler(*each) for each in services.items()]
        )
        await self._mesh.listen(self.server, self._settings.master_port)
        while missing := self._missing():
            log.info("waiting on port %d for node %s", self._settings.master_port, ", ".join(missing))
            await self._changed.until(lambda: self._missing() != missing, _REMIND_SECONDS)
        self._complete.set()
        return [_route_to(self._addresses[1]), *map(self._addresses.__getitem__, self._followers)]

    def _missing(self) -> list[str]:
        return [str(node) for node in self._followers if node not in self._addresses]

    async def _join(self, _: object, context: grpc.aio.ServicerContext) -> None:
        await context.write(b"")  # a caller that wrote first could miss the reason for a refusal
        address = greeting.caller(context)
        try:
            node, facts = msgspec.msgpack.decode(await context.read(), type=tuple[int, dict[str, str]])
            check_same(self._facts, node, facts)
        except (StartupError, msgspec.DecodeError, TypeError) as error:
            log.warning("refused %s: %r", address, str(error))
            await context.abort(grpc.StatusCode.FAILED_PRECONDITION, str(error))
        if self._complete.is_set() or str(node) not in self._missing():
            await context.abort(grpc.StatusCode.ALREADY_EXISTS, f"it still has another node {node}")
        self._addresses[node] = address
        self._changed.set()
        try:
            await self._complete.wait()
            await context.write(b"")
            await relay(context, self._sockets[node])
        finally:
            del self._addresses[node]
            self._changed.set()
            if self._complete.is_set():
                for each in self._sockets[node]:  # which is how the leader hears of it
                    each.close()


def _route_to(address: str) -> str:
    """The address that packets to this one would come from. Nothing is sent."""
    with socket.socket(socket.AF_INET6 if ":" in address else socket.AF_INET, socket.SOCK_DGRAM) as probe:
        probe.connect((address, 1))
        return probe.getsockname()[0]


async def _serve(
    settings: WorkerSettings, facts: dict[str, str], sockets: list[socket.socket], leader: Connection
) -> NoReturn:
    hub = Hub(settings, facts, sockets)
    asyncio.get_running_loop().add_reader(leader.fileno(), os._exit, 1)  # it writes nothing, so it is gone
    try:
        leader.send(await hub.gather())
    except StartupError as error:
        leader.send(error)
    while True:
        await asyncio.sleep(3600)


if __name__ == "__main__":
    (report, *descriptors), (given, description) = enter_child()
    start_logging(f"{given.id or given.role} hub", given.log_level)
    relayed = [socket.socket(fileno=each) for each in descriptors]
    uvloop.run(_serve(given, description, relayed, Connection(report)))
