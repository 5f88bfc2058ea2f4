"""The tokenizer's streams to the scheduler replicas."""

import asyncio
import logging
import random
from collections.abc import Callable
from dataclasses import dataclass, field
from itertools import count

import grpc

from kvbaton.rpc.discovery import Replicas
from kvbaton.rpc.outbox import Outbox
from kvbaton.rpc.server import Mesh
from kvbaton.v1 import scheduler_pb2 as pb
from kvbaton.v1.scheduler_pb2_grpc import SchedulerStub

log = logging.getLogger(__name__)
Answer = Callable[[pb.Placement], None]


@dataclass(eq=False)
class _Stream:
    stub: SchedulerStub
    rank: float
    outbox: Outbox[pb.PlaceRequest] = field(default_factory=lambda: Outbox(pb.PlaceRequest))
    fleet: pb.Fleet = field(default_factory=pb.Fleet)
    asks: dict[int, Answer | None] = field(default_factory=dict)  # not released yet; None once answered


class SchedulerClient:
    """Keeps a stream to every replica, and asks the one that it happens to rank highest.

    So one tokenizer's prefixes are known in one place, and a new replica takes its share of tokenizers at once.
    """

    def __init__(
        self,
        mesh: Mesh,
        replicas: Replicas,
        model: dict[str, str],
        on_fleet: Callable[[pb.Fleet | None], None],
    ) -> None:
        """`on_fleet` gets None when the last replica is lost."""
        self._mesh = mesh
        self._replicas = replicas
        self._model = model
        self._on_fleet = on_fleet
        self._ids = count(1)
        self._streams: set[_Stream] = set()  # those that have answered

    @property
    def stub(self) -> SchedulerStub | None:
        return stream.stub if (stream := self._chosen()) else None

    @property
    def all_stubs(self) -> list[SchedulerStub]:
        return [stream.stub for stream in self._streams]

    def ask(self, ask: pb.RouteRequest, answer: Answer) -> int:
        """`answer` is called once, unless the returned id is released first."""
        ask.id = next(self._ids)
        if stream := self._chosen():
            stream.asks[ask.id] = answer
            stream.outbox.draft.routes.append(ask)
        else:
            answer(_no_scheduler(ask.id))
        return ask.id

    def release(self, release: pb.Release) -> None:
        for stream in self._streams:
            if release.id in stream.asks:
                stream.outbox.draft.releases.append(release)
                if not release.prefill_only:
                    del stream.asks[release.id]

    async def run(self) -> None:
        await self._replicas.for_each(self._keep)

    def _chosen(self) -> _Stream | None:
        return max(self._streams, key=lambda each: (each.fleet.workers > 0, each.rank), default=None)

    async def _keep(self, address: str) -> None:
        rank, complaint = random.random(), None
        async with self._mesh.channel(address) as channel:
            while True:
                await channel.channel_ready()
                stream = _Stream(SchedulerStub(channel), rank)
                stream.outbox.draft.model.update(self._model)
                try:
                    async for response in stream.outbox.exchange(stream.stub.Place, self._mesh):
                        complaint = None
                        self._hear(stream, response)
                except grpc.aio.AioRpcError as error:
                    if error.code() != complaint:
                        log.warning("cannot use the scheduler at %s: %s", address, error.details())
                    complaint = error.code()
                finally:
                    self._lose(stream)
                await asyncio.sleep(0.2)

    def _hear(self, stream: _Stream, response: pb.PlaceResponse) -> None:
        if response.HasField("fleet"):
            stream.fleet = response.fleet
            self._streams.add(stream)
            self._tell()
        for placement in response.placements:
            if answer := stream.asks.get(placement.id):
                stream.asks[placement.id] = None
                if placement.refusal:
                    del stream.asks[placement.id]
                answer(placement)

    def _lose(self, stream: _Stream) -> None:
        if stream in self._streams:
            self._streams.remove(stream)
            self._tell()
            for number, answer in stream.asks.items():
                if answer:
                    answer(_no_scheduler(number))

    def _tell(self) -> None:
        self._on_fleet(stream.fleet if (stream := self._chosen()) else None)


def _no_scheduler(number: int) -> pb.Placement:
    return pb.Placement(id=number, refusal=pb.REFUSAL_NO_WORKER, detail="no scheduler can be reached")
