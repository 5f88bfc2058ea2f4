"""A worker's side of bootstrap rooms: one stream to each KV store replica carries them all."""

import asyncio
from collections import deque
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any, TypeVar

import grpc

from kvbaton.rpc.lifecycle import Signal, may_fail_unseen, spawn
from kvbaton.rpc.outbox import Outbox
from kvbaton.rpc.server import Mesh
from kvbaton.v1 import kvstore_pb2 as pb
from kvbaton.v1.kvstore_pb2_grpc import KvStoreStub
from kvbaton.v1.mesh_pb2 import Peer, Room

T = TypeVar("T")
RENEW_SECONDS = 0.3  # well inside the shortest --room-timeout
IN_PROCESS = "in-process"  # a bootstrap host that needs no store: both sides are in this worker


class HandoffFailed(Exception):
    """A bootstrap room has failed, for a cause that both sides are told."""

    def __init__(self, cause: pb.Cause, detail: str) -> None:
        super().__init__(detail)
        self.cause = cause
        self.detail = detail


class TransferSession:
    """One side of one room: the updates that the other side has sent so far, and a way to answer."""

    def __init__(
        self, room: int, side: pb.Side, write: Callable[[pb.RoomUpdate], None], signal: Signal
    ) -> None:
        self.room = room
        self.side = side
        self.peer: Peer | None = None
        self.first_page: int | None = None  # set once the receiver has reserved
        self.chunks: deque[pb.Chunk] = deque()
        self.checksums: deque[list[int]] = deque()
        self.acks = 0
        self.transport = ""
        self.confirmed = False
        self.failure: HandoffFailed | None = None
        self.busy: Callable[[], bool] = lambda: False  # while true, the room's deadline is renewed
        self._write = write
        self._signal = signal

    @property
    def reserved(self) -> bool:
        return self.first_page is not None

    def send(self, **update: Any) -> None:
        self._write(pb.RoomUpdate(room=self.room, side=self.side, **update))

    def withdraw(self, detail: str) -> None:
        """Fail the room for both sides, from outside the coroutine that has joined it."""
        if not (self.confirmed or self.failure):
            fail = pb.Fail(cause=pb.CAUSE_WITHDRAWN, detail=detail)
            self.send(fail=fail)
            self.on_update(pb.RoomUpdate(fail=fail))

    def on_update(self, update: pb.RoomUpdate) -> None:
        match update.WhichOneof("kind"):
            case "join":
                self.peer = update.join.peer
            case "reserve":
                self.first_page = update.reserve.first_page
            case "chunk":
                self.chunks.append(update.chunk)
            case "checksums":
                self.checksums.append(list(update.checksums.sums))
            case "ack":
                self.acks += 1
                self.transport = update.ack.transport or self.transport
            case "confirm":
                self.confirmed = True
            case "fail" if not self.confirmed:
                self.failure = HandoffFailed(update.fail.cause, update.fail.detail)
        self._signal.set()

    async def until(self, condition: Callable[[], object]) -> None:
        """Wait for a condition, but raise if the room fails first."""
        await self._signal.until(lambda: self.failure or condition())
        if self.failure:
            raise self.failure

    async def result(self, work: "asyncio.Future[T]") -> T:
        """Wait for `work`, but raise if the room fails first. Neither that nor cancelling stops the work."""
        may_fail_unseen(work).add_done_callback(lambda _: self._signal.set())
        await self.until(work.done)
        return work.result()


class _Store:
    """The rooms at one bootstrap host."""

    def __init__(self) -> None:
        self.sessions: dict[tuple[int, int], TransferSession] = {}
        self.outbox = Outbox(pb.MeetRequest)

    def send(self, update: pb.RoomUpdate) -> None:
        self.outbox.draft.updates.append(update)

    def deliver(self, update: pb.RoomUpdate) -> None:
        to = pb.SIDE_RECEIVER if update.side == pb.SIDE_SENDER else pb.SIDE_SENDER
        if session := self.sessions.get((update.room, to)):
            session.on_update(update)

    async def renew(self) -> None:
        while True:
            await asyncio.sleep(RENEW_SECONDS)
            for session in self.sessions.values():
                if session.busy():
                    session.send(renew=pb.Renew())


class BootstrapClient:
    """Joins rooms on any KV store replica."""

    def __init__(self, mesh: Mesh, me: Peer, fingerprint: dict[str, str]) -> None:
        self._mesh = mesh
        self.me = me
        self._fingerprint = fingerprint
        self._stores: dict[str, _Store] = {}

    @contextmanager
    def join(self, room: Room, side: pb.Side, signal: Signal, traceparent: str) -> Iterator[TransferSession]:
        """Take a side of a room. Leaving before the handoff is confirmed fails it for the other side."""
        store = self._stores.get(room.bootstrap_host) or self._connect(room.bootstrap_host)
        key = (room.bootstrap_room, side)
        if key in store.sessions:
            raise HandoffFailed(pb.CAUSE_PROTOCOL, f"room {room.bootstrap_room:x} is in use")
        session = store.sessions[key] = TransferSession(room.bootstrap_room, side, store.send, signal)
        session.send(join=pb.Join(peer=self.me, fingerprint=self._fingerprint, traceparent=traceparent))
        failure = pb.Fail(cause=pb.CAUSE_WITHDRAWN, detail=f"{self.me.id} no longer needs the handoff")
        try:
            yield session
        except HandoffFailed as error:
            failure = pb.Fail(cause=error.cause, detail=error.detail)
            raise
        finally:
            del store.sessions[key]
            if not (session.confirmed or session.failure):
                session.send(fail=failure)

    def _connect(self, host: str) -> _Store:
        store = self._stores[host] = _Store()
        spawn(self._reflect(store) if host == IN_PROCESS else self._meet(host, store))
        return store

    async def _meet(self, host: str, store: _Store) -> None:
        renewing = spawn(store.renew())
        detail = "it closed the stream"
        async with self._mesh.channel(host) as channel:
            try:
                async for message in store.outbox.exchange(KvStoreStub(channel).Meet, self._mesh):
                    for update in message.updates:
                        store.deliver(update)
            except grpc.aio.AioRpcError as error:
                detail = error.details() or error.code().name
            renewing.cancel()
            del self._stores[host]
            fail = pb.Fail(cause=pb.CAUSE_DISCONNECTED, detail=f"lost the KV store at {host}: {detail}")
            for session in store.sessions.values():
                session.on_update(pb.RoomUpdate(fail=fail))

    @staticmethod
    async def _reflect(store: _Store) -> None:
        async for message in store.outbox:
            for update in message.updates:
                store.deliver(update)
