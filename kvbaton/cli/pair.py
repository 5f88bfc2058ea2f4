"""A prefill and a decode worker under one process.

Kubernetes gives a GPU to one container. Workers that share a card, or copy between two by `cuda_ipc`,
must therefore be in the same one.
"""

import asyncio
import dataclasses
from contextlib import suppress
from typing import Any

import grpc
from grpc_health.v1 import health_pb2, health_pb2_grpc

from ..errors import StartupError
from ..lifecycle import on_sigterm
from ..rpc import Mesh, join_address
from ..settings import PairSettings, WorkerSettings
from .layout import Member, free_gpu_memory, share_devices
from .supervisor import Supervisor

ROLES = ["decode", "prefill"]  # the first has --port and --metrics-port, the second the ports after them


def lay_out(settings: PairSettings, gpus: list[int]) -> list[Member]:
    if not 0 < settings.port < 65535 or settings.metrics_port == 65535:
        raise StartupError("`pair` needs a --port, and takes the one after it and after --metrics-port too")
    members = []
    for offset, (role, share) in enumerate(zip(ROLES, share_devices(settings, ROLES, gpus), strict=True)):
        own: dict[str, Any] = {
            "role": role,
            "id": settings.id and f"{settings.id}/{role}",
            "port": settings.port + offset,
            "metrics_port": settings.metrics_port and settings.metrics_port + offset,
        }
        members.append(Member(role, "worker", WorkerSettings(**dataclasses.asdict(settings) | share | own)))
    return members


async def run(settings: PairSettings) -> None:
    supervisor, terminated = Supervisor(lay_out(settings, free_gpu_memory())), on_sigterm()

    async def restart_once_ready() -> None:
        for offset in range(len(ROLES)):
            await _until_ready(Mesh(settings), join_address(settings.host, settings.port + offset))
        supervisor.serving = True

    running, stop = asyncio.create_task(supervisor.run()), asyncio.create_task(terminated.wait())
    starting = asyncio.create_task(restart_once_ready())
    try:
        await asyncio.wait([running, stop], return_when=asyncio.FIRST_COMPLETED)
        if running.done():
            running.result()
        await asyncio.gather(*map(supervisor.drain, ROLES))
    finally:
        starting.cancel()
        running.cancel()
        await asyncio.wait([running])


async def _until_ready(mesh: Mesh, address: str) -> None:
    async with mesh.channel(address) as channel:
        while True:
            with suppress(grpc.aio.AioRpcError):
                answer = await health_pb2_grpc.HealthStub(channel).Check(health_pb2.HealthCheckRequest())
                if answer.status == answer.SERVING:
                    return
            await asyncio.sleep(0.5)
