"""The API server's streams to the scheduler replicas."""

import logging
import random
from collections.abc import AsyncGenerator, Callable
from dataclasses import dataclass, field
from itertools import count
from typing import Any

import grpc

from kvbaton.errors import RequestError
from kvbaton.rpc.discovery import Replicas
from kvbaton.rpc.outbox import Outbox
from kvbaton.rpc.server import Mesh
from kvbaton.v1 import scheduler_pb2 as pb
from kvbaton.v1.scheduler_pb2_grpc import SchedulerStub

from .recent_aborts import RecentAborts

log = logging.getLogger(__name__)
CALL_SECONDS = 3.0
OnPlacement = Callable[[pb.Placement], None]


@dataclass(eq=False)
class _Stream:
    stub: SchedulerStub
    rank: float
    outbox: Outbox[pb.PlaceRequest] = field(default_factory=lambda: Outbox(pb.PlaceRequest))
    fleet: pb.Fleet = field(default_factory=pb.Fleet)
    routes: dict[int, OnPlacement | None] = field(default_factory=dict)  # not released yet; None once placed


class SchedulerClient:
    """Keeps a stream to every replica, and sends route requests to the one with the highest random rank.

    So one replica knows all of an API server's prefixes, and a new replica gets its share of API servers at once.
    """

    def __init__(
        self,
        mesh: Mesh,
        replicas: Replicas,
        model: dict[str, str],
        on_fleet: Callable[[pb.Fleet | None], None],
        on_abort: Callable[[str], bool],
        on_usage: Callable[[pb.UsageReport], None],
    ) -> None:
        """`on_fleet` gets None when the last replica is lost. `on_abort` says whether it had the request."""
        self.recent_aborts = RecentAborts()
        self._mesh = mesh
        self._replicas = replicas
        self._model = model
        self._on_fleet = on_fleet
        self._on_abort = on_abort
        self._on_usage = on_usage
        self._ids = count(1)
        self._streams: set[_Stream] = set()  # those that have sent a fleet

    @property
    def stub(self) -> SchedulerStub | None:
        return stream.stub if (stream := self._chosen()) else None

    @property
    def all_stubs(self) -> list[SchedulerStub]:
        return [stream.stub for stream in self._streams]

    def route(self, request: pb.RouteRequest, on_placement: OnPlacement) -> int:
        """`on_placement` is called once, unless the returned id is released first."""
        request.id = next(self._ids)
        if stream := self._chosen():
            stream.routes[request.id] = on_placement
            stream.outbox.draft.routes.append(request)
        else:
            on_placement(_no_scheduler(request.id))
        return request.id

    def release(self, release: pb.Release) -> None:
        for stream in self._streams:
            if release.id in stream.routes:
                stream.outbox.draft.releases.append(release)
                if not release.prefill_only:
                    del stream.routes[release.id]

    def share_usage(self, report: pb.UsageReport) -> None:
        if stream := self._chosen():
            stream.outbox.draft.usage.append(report)

    async def call(self, method: str, request: object) -> Any:
        """The response of the first replica that gives one."""
        for stub in self.all_stubs:
            try:
                call = getattr(stub, method)(request, metadata=self._mesh.metadata, timeout=CALL_SECONDS)
                return await call
            except grpc.aio.AioRpcError as error:
                log.debug("a scheduler failed %s: %s", method, error.details())
        raise RequestError(grpc.StatusCode.UNAVAILABLE, "no scheduler can be reached", retry_after=1)

    async def run(self) -> None:
        await self._replicas.for_each(self._stay_connected)

    def _chosen(self) -> _Stream | None:
        return max(self._streams, key=lambda each: (each.fleet.workers > 0, each.rank), default=None)

    async def _stay_connected(self, address: str) -> None:
        async def place(channel: grpc.aio.Channel) -> AsyncGenerator[None, None]:
            await channel.channel_ready()
            stream = _Stream(SchedulerStub(channel), rank)
            stream.outbox.draft.model.update(self._model)
            try:
                async for response in stream.outbox.exchange(stream.stub.Place, self._mesh):
                    self._on_response(stream, response)
                    yield
            finally:
                self._lose(stream)

        rank = random.random()
        await self._mesh.stay_connected(
            address,
            place,
            lambda error: log.warning("cannot use the scheduler at %s: %s", address, error.details()),
        )

    def _on_response(self, stream: _Stream, response: pb.PlaceResponse) -> None:
        for earlier in response.earlier_aborts:
            self.recent_aborts.note(earlier.request_id, earlier.age_seconds)
        if response.HasField("fleet"):
            stream.fleet = response.fleet
            self._streams.add(stream)
            self._report_fleet()
        for placement in response.placements:
            if on_placement := stream.routes.get(placement.id):
                stream.routes[placement.id] = None
                if placement.refusal:
                    del stream.routes[placement.id]
                on_placement(placement)
        for report in response.usage:
            self._on_usage(report)
        for abort in response.aborts:
            stream.outbox.draft.abort_results.add(id=abort.id, found=self._on_abort(abort.request_id))

    def _lose(self, stream: _Stream) -> None:
        if stream in self._streams:
            self._streams.remove(stream)
            self._report_fleet()
            for number, on_placement in stream.routes.items():
                if on_placement:
                    on_placement(_no_scheduler(number))

    def _report_fleet(self) -> None:
        self._on_fleet(stream.fleet if (stream := self._chosen()) else None)


def _no_scheduler(number: int) -> pb.Placement:
    return pb.Placement(id=number, refusal=pb.REFUSAL_NO_WORKER, detail="no scheduler can be reached")
