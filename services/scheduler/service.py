"""The Scheduler gRPC service: the queue and placement, joined to tokenizers' streams."""

import asyncio
import logging
import random
import secrets
import time
from dataclasses import dataclass, field
from typing import Any

import grpc
from prometheus_client import Counter, Gauge, Histogram

from kvbaton.cluster.fingerprint import UPDATE, VERSION, update_number
from kvbaton.cluster.fleet_warnings import fleet_warnings
from kvbaton.config.settings import SchedulerSettings
from kvbaton.observability.telemetry import SECONDS, Stages
from kvbaton.rpc.outbox import Outbox
from kvbaton.rpc.server import Mesh
from kvbaton.v1 import scheduler_pb2 as pb
from kvbaton.v1.mesh_pb2 import WORKER_STATE_RELEASED, WORKER_STATE_STALE, Room

from .queueing.queue import Queue
from .queueing.ticket import Ticket
from .routing.fleet import Fleet
from .routing.placement import Choice, Miss, Need, Placer
from .stores import Stores

log = logging.getLogger(__name__)
TICK_SECONDS = 0.1
ADVICE_SECONDS = 1.0
QUEUED = Gauge("kvbaton_queued_requests", "Sequences that wait in the scheduler for room")
QUEUED_TOKENS = Gauge("kvbaton_queued_tokens", "Prompt tokens of those sequences")
QUEUE_SECONDS = Histogram("kvbaton_queue_seconds", "Time from ask to placement", buckets=SECONDS)
PLACEMENTS = Counter("kvbaton_placements", "Answers to asks", ["kind"])
REFUSALS = {
    Miss.BUSY: (pb.REFUSAL_QUEUE_FULL, "the fleet is full, and so is its queue (--max-queue)"),
    Miss.NO_WORKER: (pb.REFUSAL_NO_WORKER, "no worker is ready"),
    Miss.TOO_LONG: (pb.REFUSAL_TOO_LONG, "no worker that is ready has a pool large enough"),
}


@dataclass(eq=False)
class Caller:
    """One tokenizer's stream."""

    outbox: Outbox[pb.PlaceResponse] = field(default_factory=lambda: Outbox(pb.PlaceResponse))
    model: dict[str, str] | None = None
    told: pb.Fleet | None = None
    queued: dict[int, "Ticket[Asker]"] = field(default_factory=dict)
    placed: dict[int, tuple["Ticket[Asker]", Choice]] = field(default_factory=dict)
    adapters: dict[int, str] = field(default_factory=dict)  # of the queued and placed asks that have one


@dataclass(slots=True)
class Asker:
    caller: Caller
    id: int
    since: float
    stages: Stages


class SchedulerService:
    def __init__(self, settings: SchedulerSettings, mesh: Mesh) -> None:
        self._fleet = Fleet()
        self._placer = Placer(settings.local_prefill_tokens, random.Random())
        self._queue = Queue[Asker](self._fleet, self._placer, settings.max_queue)
        self._callers: set[Caller] = set()
        self._changed = asyncio.Event()
        self.stores = Stores(self._fleet, mesh, self._serve)

    async def tick(self) -> None:
        """The chores that cost by the size of the fleet."""
        while True:
            await self._changed.wait()
            await asyncio.sleep(TICK_SECONDS)
            self._changed.clear()
            for caller in self._callers:
                self._tell(caller)
            QUEUED.set(len(self._queue))
            QUEUED_TOKENS.set(sum(ticket.need.length for ticket in self._queue))

    async def advise(self) -> None:
        """Log each warning about the fleet once, if it lasts: at start-up, one role is always first."""
        before: set[str] = set()
        logged: set[str] = set()
        while True:
            await asyncio.sleep(ADVICE_SECONDS)
            warnings = set(fleet_warnings(worker.member for worker in self._fleet.workers.values()))
            for warning in sorted(warnings & before - logged):
                log.warning("%s", warning)
            before, logged = warnings, warnings & (before | logged)

    async def Place(self, _: Any, context: grpc.aio.ServicerContext) -> None:
        caller = Caller()
        self._callers.add(caller)
        try:
            await caller.outbox.answer(context, lambda request: self._handle(caller, request))
        finally:
            self._callers.discard(caller)
            for number in [*caller.queued, *caller.placed]:
                self._release(caller, pb.Release(id=number))
            self._serve()

    async def ListMembers(self, request: pb.ListMembersRequest, context: Any) -> pb.ListMembersResponse:
        members = [worker.member for worker in self._fleet.workers.values()]
        lengths = [ticket.need.length for ticket in self._queue]
        adapters = {adapter for caller in self._callers for adapter in caller.adapters.values()}
        return pb.ListMembersResponse(
            members=members, queued=len(lengths), queued_tokens=sum(lengths), adapters_in_use=adapters
        )

    def _handle(self, caller: Caller, request: pb.PlaceRequest) -> None:
        if caller.model is None:
            caller.model = dict(request.model)
            self._tell(caller)
        for ask in request.routes:
            self._ask(caller, ask)
        for release in request.releases:
            self._release(caller, release)
        self._serve()

    def _ask(self, caller: Caller, ask: pb.RouteRequest) -> None:
        now = time.monotonic()
        asker = Asker(caller, ask.id, now, Stages(ask.traceparent))
        asker.stages.enter("schedule")
        need = Need(
            length=ask.length,
            max_new_tokens=ask.max_new_tokens,
            blocks=list(ask.blocks),
            avoid=frozenset(ask.avoid),
            suspects=frozenset(ask.suspects),
            migration=ask.migration,
            needs_prefill=ask.needs_prefill,
            no_handoff=ask.no_handoff,
            near=frozenset(ask.near),
            adapter=ask.adapter,
        )
        if ask.adapter:
            caller.adapters[ask.id] = ask.adapter
        ticket = Ticket(need, caller.model or {}, ask.fingerprint, ask.priority, now - ask.age, asker)
        ticket.call, ticket.isolated = ask.call and (caller, ask.call), ask.isolated
        caller.queued[ask.id] = ticket
        self._queue.add(ticket)

    def _release(self, caller: Caller, release: pb.Release) -> None:
        if not release.prefill_only:
            caller.adapters.pop(release.id, None)
        if ticket := caller.queued.pop(release.id, None):
            self._queue.remove(ticket)
            ticket.owner.stages.note({"kvbaton.aborted": True})
            ticket.owner.stages.close()
        elif release.prefill_only and release.id in caller.placed:
            caller.placed[release.id][1].end_prefill()
        elif release.id in caller.placed:
            ticket, choice = caller.placed.pop(release.id)
            self._queue.end(ticket, choice)
            if choice.decode.incarnation in self._fleet.workers:
                choice.decode.remember(list(release.blocks))

    def _serve(self) -> None:
        self._changed.set()
        for ticket, result in self._queue.serve(rooms=bool(self.stores.up)):
            del ticket.owner.caller.queued[ticket.owner.id]
            self._answer(ticket, result)

    def _answer(self, ticket: Ticket[Asker], result: Choice | Miss) -> None:
        asker = ticket.owner
        placement = asker.caller.outbox.draft.placements.add(id=asker.id)
        if isinstance(result, Miss):
            placement.refusal, placement.detail = REFUSALS[result]
            asker.caller.adapters.pop(asker.id, None)
            PLACEMENTS.labels("refused").inc()
            asker.stages.close(placement.detail)
            return
        asker.caller.placed[asker.id] = ticket, result
        placement.decode.CopyFrom(result.decode.member.peer)
        placement.max_length = result.decode.max_length
        placement.fingerprint = result.group.id
        placement.weight_version = result.group.fingerprint.get(VERSION, "")
        placement.max_uncached_tokens = result.max_uncached_tokens
        if result.prefill:
            placement.prefill.CopyFrom(result.prefill.member.peer)
        if result.prefill or ticket.need.migration:
            room = Room(
                bootstrap_host=random.choice(self.stores.up), bootstrap_room=secrets.randbits(64) or 1
            )
            placement.room.CopyFrom(room)
        kind = "migration" if ticket.need.migration else "split" if result.prefill else "single"
        PLACEMENTS.labels(kind).inc()
        QUEUE_SECONDS.observe(time.monotonic() - asker.since)
        asker.stages.note({"kvbaton.placement": kind, "kvbaton.priority": ticket.priority})
        asker.stages.close()

    def _tell(self, caller: Caller) -> None:
        if caller.model is None or not self.stores.heard:
            return
        groups = self._fleet.groups(caller.model)
        generating = [
            each for group in groups for each in (*group.generating.ready, *group.generating.returning)
        ]
        ready = generating + [
            each for group in groups for each in (*group.prefill.ready, *group.prefill.returning)
        ]
        generating = generating or ready
        members = [] if ready else [worker.member for worker in self._fleet.workers.values()]
        loads = [worker.member.load for worker in generating]
        newest = max(
            (each.fingerprint for each in groups),
            key=lambda each: update_number(each.get(UPDATE, "")),
            default={},
        )
        fleet = pb.Fleet(
            weight_version=newest.get(VERSION, ""),
            workers=len(ready),
            resting=sum(each.state in (WORKER_STATE_RELEASED, WORKER_STATE_STALE) for each in members),
            stores=sorted(self.stores.up),
            max_length=max((worker.member.max_length for worker in generating), default=0),
            stand_in=bool(ready) and generating is ready,
            running=sum(load.running for load in loads),
            waiting=sum(load.waiting for load in loads) + len(self._queue),
            kv_usage=sum(load.pages_held for load in loads)
            / (sum(each.member.pages for each in generating) or 1),
        )
        if fleet == caller.told:
            return
        caller.told = fleet
        caller.outbox.draft.fleet.CopyFrom(fleet)
