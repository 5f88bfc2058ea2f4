"""The KV store process."""

import asyncio
import logging
import os
import re
import time
from contextlib import AsyncExitStack, suppress
from pathlib import Path
from typing import Any

import grpc
from prometheus_client import Counter, Gauge

from kvbaton.config.settings import KvStoreSettings
from kvbaton.config.state_dir import state_folder
from kvbaton.observability.telemetry import Stages, start_metrics
from kvbaton.rpc.lifecycle import on_sigterm, spawn, wait_for
from kvbaton.rpc.outbox import Outbox
from kvbaton.rpc.server import SETTLE_SECONDS, Mesh, join_address
from kvbaton.v1 import kvstore_pb2 as pb
from kvbaton.v1.kvstore_pb2_grpc import add_KvStoreServicer_to_server
from kvbaton.v1.records_pb2_grpc import add_RecordsServicer_to_server

from .indexer import Indexer
from .members import Members, Registration
from .records.service import Database, RecordsService
from .records.sqlite import SqliteRecords
from .rooms import Room, Rooms, RoomState

log = logging.getLogger(__name__)
TICK_SECONDS = 0.25
ROOMS = Gauge("kvbaton_rooms", "Open bootstrap rooms", ["state"])
ENDED = Counter("kvbaton_rooms_ended", "Rooms that ended, by `success` or the cause of failure", ["outcome"])
MEMBERS = Gauge("kvbaton_members", "Registered workers")

Connection = Outbox[pb.MeetResponse]


class KvStore:
    """The KvStore gRPC service: membership, the prefix index and bootstrap rooms."""

    def __init__(self, settings: KvStoreSettings) -> None:
        self.members = Members(settings.peer_timeout)
        self.indexer = Indexer(self.members)
        self.rooms = Rooms[Connection](settings.room_timeout, _send, self._on_state)
        self.leaving = asyncio.Event()
        self._spans: dict[int, Stages] = {}
        # Time advances by ticks, so that a store that was frozen does not find everyone else overdue.
        self._now = 0.0
        self._read_at = time.monotonic()
        self._freeze_seconds = max(settings.peer_timeout / 2, 2 * TICK_SECONDS)
        self._settled_at = 0.0  # when the workers will be back after the last freeze

    def _advance(self) -> None:
        passed = time.monotonic() - self._read_at
        self._read_at += passed
        self._now += min(passed, 2 * TICK_SECONDS)
        if passed > self._freeze_seconds:
            self._settled_at = self._now + SETTLE_SECONDS

    async def run(self) -> None:
        await asyncio.gather(self._tick(), self._introduce(), self.indexer.run())

    async def _introduce(self) -> None:
        while True:
            await self.members.changed.wait()
            began = time.monotonic()
            self.members.introduce()
            # While a large fleet registers, this takes a tenth of the time.
            await asyncio.sleep(min(9 * (time.monotonic() - began), TICK_SECONDS))

    async def _tick(self) -> None:
        while True:
            await asyncio.sleep(TICK_SECONDS)
            self._advance()
            self.rooms.expire(self._now)
            self.members.expire(self._now)
            counts = self.rooms.counts()
            for state in (RoomState.BOOTSTRAPPING, RoomState.WAITING_FOR_INPUT, RoomState.TRANSFERRING):
                ROOMS.labels(state.value).set(counts[state])
            MEMBERS.set(len(self.members.registered))
            self.indexer.set_gauges()

    async def drain(self, timeout: float) -> None:
        """Schedulers stop naming a store that they cannot watch. Then let the open rooms finish."""
        self.leaving.set()
        await asyncio.sleep(TICK_SECONDS)  # for placements that are on their way
        await wait_for(lambda: not self._spans, timeout)

    async def Register(self, _: Any, context: grpc.aio.ServicerContext) -> None:
        registration = Registration()

        def apply(request: pb.RegisterRequest) -> None:
            if request.HasField("member"):
                self.members.beat(registration, request.member, self._now)
            self.indexer.feed(registration, request.events)

        try:
            await registration.outbox.answer(context, apply)
        finally:
            self.indexer.drop(registration)
            # Workers hang up on a frozen store and call again, so a stream that ends just then proves no death.
            self._advance()
            unsure = self._now < self._settled_at
            self.members.leave(registration, expected_until=self._settled_at if unsure else None)

    async def Watch(self, _: pb.WatchRequest, context: grpc.aio.ServicerContext) -> None:
        if self.leaving.is_set():
            await context.abort(grpc.StatusCode.UNAVAILABLE, "it is shutting down")
        watcher = self.members.watch()
        sending = spawn(watcher.send(context))
        try:
            await self.leaving.wait()
        finally:
            sending.cancel()
            self.members.unwatch(watcher)

    async def Meet(self, _: Any, context: grpc.aio.ServicerContext) -> None:
        connection = Outbox(pb.MeetResponse)

        def apply(request: pb.MeetRequest) -> None:
            for update in request.updates:
                self.rooms.apply(connection, update, self._now)

        try:
            await connection.answer(context, apply)
        finally:
            self.rooms.disconnect(connection, self._now)

    async def Lookup(self, _: Any, context: grpc.aio.ServicerContext) -> None:
        with suppress(grpc.aio.BaseError, asyncio.InvalidStateError):  # the scheduler has gone
            while (request := await context.read()) is not grpc.aio.EOF:
                await context.write(self.indexer.answer(request))

    def _on_state(self, room: Room[Connection]) -> None:
        if room.state is RoomState.BOOTSTRAPPING:
            traceparent = room.first.traceparent if room.first else ""
            self._spans[room.id] = Stages(traceparent, {"kvbaton.bootstrap_room": f"{room.id:x}"})
            self._spans[room.id].enter("room")
        self._spans[room.id].event(room.state.name)
        if not room.live:
            failure = room.failure
            ENDED.labels(
                pb.Cause.Name(failure.cause).removeprefix("CAUSE_").lower() if failure else "success"
            ).inc()
            self._spans.pop(room.id).close(
                failure.detail if failure and failure.cause != pb.CAUSE_WITHDRAWN else None
            )


def _send(connection: Connection, update: pb.RoomUpdate) -> None:
    connection.draft.updates.append(update)


def database_at(place: str | None) -> Database:
    # Whatever looks like a URL is taken for one, so that a mistyped one is not printed as a path.
    if place is not None and re.match(r"\s*[\w+.-]*:", place):
        from .records.valkey import ValkeyRecords

        return ValkeyRecords(place)
    if place is not None:
        return SqliteRecords(Path(os.path.expanduser(place)).absolute())
    return SqliteRecords(state_folder() / "records.sqlite")


async def run(settings: KvStoreSettings) -> None:
    async with AsyncExitStack() as opened:

        async def open_at(place: str | None) -> Database:
            database = database_at(place)
            await database.open()
            opened.push_async_callback(database.close)
            return database

        database = await open_at(settings.records)
        desired_states = await open_at(settings.catalog_records) if settings.catalog_records else database
        await _serve(settings, database, desired_states)


async def _serve(settings: KvStoreSettings, database: Database, desired_states: Database) -> None:
    mesh, store = Mesh(settings), KvStore(settings)
    server = mesh.server()
    server.add("KvStore", add_KvStoreServicer_to_server, store)
    server.add("Records", add_RecordsServicer_to_server, RecordsService(database, desired_states))
    metrics_port = start_metrics(settings)
    port = await mesh.listen(server, settings.port)
    running = spawn(store.run())
    try:
        await server.set_ready(True)
        log.info("records are in %s", database.name)
        log.info("ready at %s, metrics on port %d", join_address(settings.host, port), metrics_port)
        await on_sigterm().wait()
        await server.set_ready(False)
        await store.drain(settings.drain_timeout)
        await server.stop(grace=0.1)  # lets the last confirmations leave
    finally:
        running.cancel()
        await server.stop()
