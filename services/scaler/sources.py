"""Keeps the latest answer of every scheduler and tokenizer."""

import asyncio
import logging
from collections.abc import Awaitable, Callable
from typing import TypeVar

import aiohttp
import grpc
from prometheus_client.parser import text_string_to_metric_families

from kvbaton.rpc.server import Mesh
from kvbaton.v1.mesh_pb2 import Member
from kvbaton.v1.scheduler_pb2 import ListMembersRequest, ListMembersResponse
from kvbaton.v1.scheduler_pb2_grpc import SchedulerStub

from .demand import OPEN_STREAMS, newest_members, worker_demand

T = TypeVar("T")
log = logging.getLogger(__name__)
POLL_SECONDS = 1.5
CALL_SECONDS = 5.0


class Sources:
    """Polls the schedulers for their workers, and the API servers for their metrics."""

    def __init__(self, mesh: Mesh) -> None:
        self._mesh = mesh
        self._fleets: dict[str, ListMembersResponse] = {}
        self._streams: dict[str, float] = {}

    def members(self) -> list[Member]:
        return newest_members(self._fleets.values())

    def sample(self) -> dict[str, float]:
        sample = worker_demand(list(self._fleets.values())) if self._fleets else {}
        return sample | ({OPEN_STREAMS: sum(self._streams.values())} if self._streams else {})

    async def follow_scheduler(self, address: str) -> None:
        async with self._mesh.channel(address) as channel:
            call, metadata = SchedulerStub(channel).ListMembers, self._mesh.metadata
            await _poll(
                address,
                self._fleets,
                lambda: call(ListMembersRequest(), metadata=metadata, timeout=CALL_SECONDS),
            )

    async def follow_tokenizer(self, address: str) -> None:
        async with aiohttp.ClientSession(timeout=aiohttp.ClientTimeout(CALL_SECONDS)) as session:

            async def open_streams() -> float:
                async with session.get(f"http://{address}/metrics?name[]=kvbaton_open_streams") as response:
                    response.raise_for_status()
                    (family,) = text_string_to_metric_families(await response.text())
                return family.samples[0].value

            await _poll(address, self._streams, open_streams)


async def _poll(address: str, latest: dict[str, T], ask: Callable[[], Awaitable[T]]) -> None:
    failing = False
    try:
        while True:
            try:
                latest[address], failing = await ask(), False
            except (grpc.aio.AioRpcError, aiohttp.ClientError, OSError, ValueError) as error:
                if not failing:
                    reason = error.details() if isinstance(error, grpc.aio.AioRpcError) else repr(error)
                    log.warning("cannot read the load at %s: %s", address, reason)
                failing = True
                latest.pop(address, None)
            await asyncio.sleep(POLL_SECONDS)
    finally:
        latest.pop(address, None)
