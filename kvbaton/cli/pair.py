"""A prefill and a decode worker under one process.

Kubernetes gives a GPU to one container. Workers that share a GPU, or copy between two by `cuda_ipc`,
must therefore be in the same one.
"""

import asyncio
import logging
from collections.abc import Callable
from enum import Enum
from typing import Any

import grpc
from grpc_health.v1 import health_pb2, health_pb2_grpc

from kvbaton.config.addresses import WILDCARDS
from kvbaton.config.settings import PairSettings, WorkerSettings
from kvbaton.rpc.lifecycle import on_sigterm, spawn
from kvbaton.rpc.server import LIVENESS, Mesh, Server, bind, join_address

from ..errors import StartupError
from .layout import LOOPBACK, Member, free_gpu_memory, inherit, share_devices
from .supervisor import Supervisor

log = logging.getLogger(__name__)
ROLES = ["decode", "prefill"]  # the first has --port and --metrics-port, the second the ports after them
POLL_SECONDS = 0.5
ANSWER_SECONDS = 10.0


class Health(Enum):
    """What a health check says of one worker."""

    READY = "ready"
    UNREADY = "unready"
    ABSENT = "absent"  # it is loading, or about to be started again
    SILENT = "silent"


class HealthServer(Server):
    """A server that answers only health checks."""

    async def set_alive(self, alive: bool) -> None:
        statuses = health_pb2.HealthCheckResponse
        await self._health.set(LIVENESS, statuses.SERVING if alive else statuses.NOT_SERVING)


def lay_out(settings: PairSettings, gpus: list[int]) -> list[Member]:
    if not 0 < settings.port < 65534 or settings.metrics_port == 65535:
        raise StartupError("`pair` needs a --port, and takes two ports after it and one after --metrics-port")
    device = settings.device.strip().lower()
    if not gpus and device == "cuda":
        raise StartupError("`pair` finds its GPUs through NVML, which is missing or lists none")
    if not gpus and device == "auto":
        log.warning("NVML is missing or lists no GPU, so both workers share one device")
    members = []
    for offset, (role, share) in enumerate(zip(ROLES, share_devices(settings, ROLES, gpus), strict=True)):
        own: dict[str, Any] = {
            "role": role,
            "id": settings.id and f"{settings.id}/{role}",
            "port": settings.port + offset,
            "metrics_port": settings.metrics_port and settings.metrics_port + offset,
        }
        members.append(Member(role, "worker", inherit(WorkerSettings, settings, **share, **own)))
    return members


async def run(settings: PairSettings) -> None:
    supervisor, terminated = Supervisor(lay_out(settings, free_gpu_memory())), on_sigterm()
    bind(settings.host, settings.port + len(ROLES)).close()  # a busy port fails before the weights load

    running, stop = asyncio.create_task(supervisor.run()), asyncio.create_task(terminated.wait())
    reporting = spawn(report_health(settings, lambda: setattr(supervisor, "serving", True)))
    try:
        await asyncio.wait([running, stop], return_when=asyncio.FIRST_COMPLETED)
        if running.done():
            running.result()
        await asyncio.gather(*map(supervisor.drain, ROLES))
    finally:
        reporting.cancel()
        running.cancel()
        await asyncio.wait([running, reporting])


async def report_health(settings: PairSettings, on_ready: Callable[[], object]) -> None:
    """A container has one probe of each kind, so serve the health of both workers, from when both have loaded.

    The kubelet shows no certificate, so this port is without TLS.
    """
    mesh = Mesh(settings)
    host = LOOPBACK if settings.host in WILDCARDS else settings.host

    async def states() -> set[Health]:
        await asyncio.sleep(POLL_SECONDS)
        ports = range(settings.port, settings.port + len(ROLES))
        return set(await asyncio.gather(*(_health(mesh, host, port) for port in ports)))

    while await states() & {Health.ABSENT, Health.SILENT}:
        pass
    server = HealthServer()
    try:
        await server.start(settings.host, settings.port + len(ROLES))
        while True:
            now = await states()
            await server.set_alive(Health.SILENT not in now)
            await server.set_ready(now == {Health.READY})
            if now == {Health.READY}:
                on_ready()
    finally:
        await server.stop()


async def _health(mesh: Mesh, host: str, port: int) -> Health:
    try:
        async with asyncio.timeout(ANSWER_SECONDS):
            # gRPC has one status for a port that refuses and for one that never answers.
            _, connection = await asyncio.open_connection(host, port)
            connection.close()
            async with mesh.channel(join_address(host, port)) as channel:
                answer = await health_pb2_grpc.HealthStub(channel).Check(health_pb2.HealthCheckRequest())
    except ConnectionRefusedError:
        return Health.ABSENT
    except (OSError, grpc.aio.AioRpcError):
        return Health.SILENT
    return Health.READY if answer.status == answer.SERVING else Health.UNREADY
