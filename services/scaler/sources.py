"""Keeps the latest answer of every scheduler and tokenizer."""

import asyncio
import logging
import time
from collections.abc import Awaitable, Callable
from typing import TypeVar

import aiohttp
import grpc
from prometheus_client.parser import text_string_to_metric_families

from kvbaton.config.settings import ScalerSettings
from kvbaton.rpc.server import Mesh
from kvbaton.v1.mesh_pb2 import Member
from kvbaton.v1.scheduler_pb2 import ListMembersRequest, ListMembersResponse
from kvbaton.v1.scheduler_pb2_grpc import SchedulerStub

from . import demand
from .sizing import Sizing
from .traffic import COUNTERS, Traffic

T = TypeVar("T")
log = logging.getLogger(__name__)
POLL_SECONDS = 1.5
CALL_SECONDS = 5.0
WINDOW_SAMPLES = 10  # an HPA looks every 15 s
_OPEN_STREAMS = "kvbaton_open_streams"


class Sources:
    """Polls the schedulers for their workers, and the API servers for their metrics."""

    def __init__(self, settings: ScalerSettings, mesh: Mesh) -> None:
        self._mesh = mesh
        self._sizing = Sizing(settings, WINDOW_SAMPLES) if settings.ttft_ms or settings.tpot_ms else None
        self._traffic: list[Traffic] = []  # since the last sample
        self._sampled = time.monotonic()
        self._fleets: dict[str, ListMembersResponse] = {}
        self._streams: dict[str, float] = {}

    def members(self) -> list[Member]:
        return demand.newest_members(self._fleets.values())

    def sample(self) -> dict[str, float]:
        """It leaves out each signal that cannot be measured."""
        fleet, traffic = demand.snapshot(list(self._fleets.values())), Traffic.total(self._traffic)
        now, before = time.monotonic(), self._sampled
        self._traffic, self._sampled = [], now
        sample = demand.worker_demand(fleet) if self._fleets else {}
        if self._streams:
            streams = sample[demand.OPEN_STREAMS] = sum(self._streams.values())
            sample[demand.ACTIVE] = float(bool(streams or traffic.offered or demand.in_use(fleet.members)))
            if self._fleets and self._sizing:
                signals = demand.WORKERS, demand.PREFILL_WORKERS, demand.DECODE_WORKERS
                sample.update(zip(signals, self._sizing.workers(fleet, traffic, now - before), strict=True))
        return sample

    async def follow_scheduler(self, address: str) -> None:
        async with self._mesh.channel(address) as channel:
            call = SchedulerStub(channel).ListMembers
            await _poll(
                address,
                self._fleets,
                lambda: call(ListMembersRequest(), metadata=self._mesh.metadata, timeout=CALL_SECONDS),
            )

    async def follow_tokenizer(self, address: str) -> None:
        wanted, seen = [("name[]", name) for name in (_OPEN_STREAMS, *COUNTERS)], None
        async with aiohttp.ClientSession(timeout=aiohttp.ClientTimeout(CALL_SECONDS)) as session:

            async def open_streams() -> float:
                nonlocal seen
                async with session.get(f"http://{address}/metrics", params=wanted) as response:
                    response.raise_for_status()
                    families = text_string_to_metric_families(await response.text())
                samples = {each.name: each.value for family in families for each in family.samples}
                totals = Traffic.of(samples)
                self._traffic.append(totals.since(seen or totals))
                seen = totals
                return samples.get(_OPEN_STREAMS, 0)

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
