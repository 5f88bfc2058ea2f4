"""The Scheduler gRPC service: the queue and placement, joined to the API servers' streams."""

import asyncio
import logging
import random
import secrets
import time
from dataclasses import dataclass, field, replace
from itertools import islice
from typing import Any

import grpc
from prometheus_client import Counter, Gauge, Histogram

from kvbaton.cluster.fingerprint import UPDATE, VERSION, update_number
from kvbaton.cluster.fleet_warnings import fleet_warnings
from kvbaton.cluster.prefix_hash import indexed
from kvbaton.config.settings import SchedulerSettings
from kvbaton.observability.telemetry import SECONDS, Stages
from kvbaton.rpc.lifecycle import spawn
from kvbaton.rpc.outbox import Outbox
from kvbaton.rpc.server import Mesh
from kvbaton.v1 import scheduler_pb2 as pb
from kvbaton.v1.mesh_pb2 import WORKER_STATE_RELEASED, WORKER_STATE_STALE, PrefixSource, Room

from .aborts import AbortRelay
from .lookups import Lookups
from .queueing.arrivals import Arrivals
from .queueing.ticket import Ticket
from .role_calls import ask_for_role
from .router import TICK_SECONDS, Router
from .routing.candidates import Need
from .routing.fleet import Visit
from .routing.placement import Choice, Miss
from .routing.prefixes import IndexAnswer
from .stores import Stores

log = logging.getLogger(__name__)
WARNING_SECONDS = 1.0
# While sequences wait, caches change. The index is asked again about the first few, once its answer is this old.
REFRESHED, REFRESH_SECONDS = 32, 0.25
QUEUED = Gauge("kvbaton_queued_requests", "Sequences that wait in the scheduler for capacity")
QUEUED_TOKENS = Gauge("kvbaton_queued_tokens", "Prompt tokens of those sequences")
QUEUE_SECONDS = Histogram("kvbaton_queue_seconds", "Time from arrival to placement", buckets=SECONDS)
REASONS = Counter(
    "kvbaton_placement_reasons", "Placements by why they were split or not, and refusals", ["reason"]
)
PLACEMENTS = Counter("kvbaton_placements", "Requests that were placed or refused", ["kind"])
SOURCES = Counter("kvbaton_placement_sources", "Placements that name a peer to read a prefix from")
REFUSALS = {
    Miss.BUSY: (pb.REFUSAL_QUEUE_FULL, "the fleet is full, and so is its queue (--max-queue)"),
    Miss.NO_WORKER: (pb.REFUSAL_NO_WORKER, "no worker is ready"),
    Miss.TOO_LONG: (pb.REFUSAL_TOO_LONG, "no worker that is ready has a pool large enough"),
    Miss.LATE: (
        pb.REFUSAL_QUEUE_FULL,
        "the fleet is overloaded, and the first token would come later than --ttft-ms {:g}",
    ),
}


@dataclass(eq=False)
class ApiServerStream:
    """One API server's stream, and the requests that it has queued or placed."""

    outbox: Outbox[pb.PlaceResponse] = field(default_factory=lambda: Outbox(pb.PlaceResponse))
    model: dict[str, str] | None = None
    last_fleet: pb.Fleet | None = None
    queued: dict[int, "Ticket[PendingRoute]"] = field(default_factory=dict)
    placed: dict[int, tuple["Ticket[PendingRoute]", Choice]] = field(default_factory=dict)
    adapters: dict[int, str] = field(default_factory=dict)  # of the queued and placed requests that have one


@dataclass(slots=True)
class PendingRoute:
    """Who waits for a placement, and since when."""

    stream: ApiServerStream
    id: int
    since: float
    stages: Stages


class SchedulerService:
    """Queues route requests, and answers each with workers and a bootstrap room."""

    def __init__(self, settings: SchedulerSettings, mesh: Mesh) -> None:
        self._router = Router[PendingRoute](settings, settings, random.Random())
        self._fleet, self._queue = self._router.fleet, self._router.queue
        self._ttft_ms, self._mesh = settings.ttft_ms, mesh
        self._arrivals = Arrivals[PendingRoute]()
        self._streams: set[ApiServerStream] = set()
        self._aborts = AbortRelay()
        self._changed = asyncio.Event()
        self.stores = Stores(self._fleet, mesh, self._serve)
        self.lookups = Lookups(mesh, self.stores.listed_by, self._serve)

    async def tick(self) -> None:
        """Send fleet summaries and set gauges at most once a tick, since their cost grows with the fleet."""
        while True:
            await self._changed.wait()
            await asyncio.sleep(TICK_SECONDS)
            self._changed.clear()
            for stream in self._streams:
                self._send_fleet(stream)
            QUEUED.set(len(self._queue))
            QUEUED_TOKENS.set(sum(ticket.need.length for ticket in self._queue))
            for ticket in islice(self._queue, REFRESHED):
                if not ticket.need.answer or time.monotonic() - ticket.need.answer.asked > REFRESH_SECONDS:
                    self._look_up(ticket)

    async def steer(self) -> None:
        """With targets, time alone changes what the policy wants."""
        while self._router.has_targets:
            await asyncio.sleep(TICK_SECONDS)
            for worker, role in self._router.tick(time.monotonic()):
                spawn(ask_for_role(self._mesh, worker.member, role))
            if len(self._queue):
                self._serve()

    async def log_warnings(self) -> None:
        """Log each warning about the fleet once. It must last two rounds, since one role always starts first."""
        before: set[str] = set()
        logged: set[str] = set()
        while True:
            await asyncio.sleep(WARNING_SECONDS)
            warnings = set(fleet_warnings(worker.member for worker in self._fleet.workers.values()))
            for warning in sorted(warnings & before - logged):
                log.warning("%s", warning)
            before, logged = warnings, warnings & (before | logged)

    async def Place(self, _: Any, context: grpc.aio.ServicerContext) -> None:
        stream = ApiServerStream()
        self._streams.add(stream)
        try:
            await stream.outbox.answer(context, lambda request: self._handle(stream, request))
        finally:
            self._streams.discard(stream)
            for number in [*stream.queued, *stream.placed]:
                self._release(stream, pb.Release(id=number))
            self._serve()

    async def ListMembers(self, request: pb.ListMembersRequest, context: Any) -> pb.ListMembersResponse:
        members = [worker.member for worker in self._fleet.workers.values()]
        lengths = [ticket.need.length for ticket in self._queue]
        adapters = {adapter for stream in self._streams for adapter in stream.adapters.values()}
        return pb.ListMembersResponse(
            members=members, queued=len(lengths), queued_tokens=sum(lengths), adapters_in_use=adapters
        )

    async def RelayAbort(self, request: pb.RelayAbortRequest, context: Any) -> pb.RelayAbortResponse:
        servers = [(each.model, each.outbox) for each in self._streams if each.model]
        return pb.RelayAbortResponse(found=await self._aborts.relay(request, servers))

    def _handle(self, stream: ApiServerStream, request: pb.PlaceRequest) -> None:
        if stream.model is None:
            stream.model = dict(request.model)
            self._aborts.catch_up(stream.model, stream.outbox)
            self._send_fleet(stream)
        for route in request.routes:
            self._enqueue(stream, route)
        for release in request.releases:
            self._release(stream, release)
        for result in request.abort_results:
            self._aborts.on_result(result)
        for other in self._streams if request.usage else ():
            if other is not stream and other.model == stream.model:
                other.outbox.draft.usage.extend(request.usage)
        self._serve()

    def _enqueue(self, stream: ApiServerStream, route: pb.RouteRequest) -> None:
        now = time.monotonic()
        pending = PendingRoute(stream, route.id, now, Stages(route.traceparent))
        pending.stages.enter("schedule")
        need = Need(
            length=route.length,
            max_new_tokens=route.max_new_tokens,
            blocks=list(route.blocks),
            avoid=frozenset(route.avoid),
            suspects=frozenset(route.suspects),
            migration=route.migration,
            needs_prefill=route.needs_prefill,
            no_handoff=route.no_handoff,
            near=frozenset(route.near),
            adapter=route.adapter,
        )
        if route.adapter:
            stream.adapters[route.id] = route.adapter
        ticket = Ticket(need, stream.model or {}, route.fingerprint, route.priority, now - route.age, pending)
        ticket.call, ticket.isolated = route.call and (stream, route.call), route.isolated
        ticket.patient, ticket.tenant, ticket.weight = route.patient, route.tenant, route.weight
        stream.queued[route.id] = ticket
        self._arrivals.add(ticket, held=self._look_up(ticket))

    def _look_up(self, ticket: Ticket[PendingRoute]) -> bool:
        """Ask the index, if that can change the placement. Returns whether it was asked."""

        def on_answer(answer: IndexAnswer | None) -> None:
            ticket.need = replace(ticket.need, answer=answer or ticket.need.answer)
            self._arrivals.let_go(ticket)

        hashes = indexed(ticket.need.blocks)
        return bool(hashes) and len(self._fleet.workers) > 1 and self.lookups.ask(hashes, on_answer)

    def _release(self, stream: ApiServerStream, release: pb.Release) -> None:
        now = time.monotonic()
        if not release.prefill_only:
            stream.adapters.pop(release.id, None)
        if ticket := stream.queued.pop(release.id, None):
            if not self._arrivals.withdraw(ticket):
                self._queue.remove(ticket)
            ticket.owner.stages.note({"kvbaton.aborted": True})
            ticket.owner.stages.close()
        elif release.prefill_only and release.id in stream.placed:
            self._router.end_prefill(stream.placed[release.id][1], now)
        elif release.id in stream.placed:
            ticket, choice = stream.placed.pop(release.id)
            self._router.end(ticket, choice, now, release.generated)
            if choice.decode.incarnation in self._fleet.workers:
                choice.decode.remember(list(release.blocks), Visit(computed=True, ended=now))

    def _serve(self) -> None:
        self._changed.set()
        for ticket in self._arrivals.take():
            self._router.add(ticket)
        for ticket, result in self._router.serve(time.monotonic(), rooms=bool(self.stores.up)):
            del ticket.owner.stream.queued[ticket.owner.id]
            self._answer(ticket, result)

    def _answer(self, ticket: Ticket[PendingRoute], result: Choice | Miss) -> None:
        pending = ticket.owner
        placement = pending.stream.outbox.draft.placements.add(id=pending.id)
        if isinstance(result, Miss):
            placement.refusal, detail = REFUSALS[result]
            placement.detail = detail.format(self._ttft_ms)
            pending.stream.adapters.pop(pending.id, None)
            PLACEMENTS.labels("refused").inc()
            REASONS.labels(result.value).inc()
            pending.stages.close(placement.detail)
            return
        pending.stream.placed[pending.id] = ticket, result
        placement.decode.CopyFrom(result.decode.member.peer)
        placement.max_length = result.decode.max_length
        placement.fingerprint = result.group.id
        placement.weight_version = result.group.fingerprint.get(VERSION, "")
        placement.max_uncached_tokens = result.max_uncached_tokens
        if result.prefill:
            placement.prefill.CopyFrom(result.prefill.member.peer)
        if source := result.source:
            placement.source.CopyFrom(PrefixSource(peer=source.worker.member.peer, tokens=source.reach.host))
            SOURCES.inc()
        if result.prefill or ticket.need.migration:
            room = Room(
                bootstrap_host=random.choice(self.stores.up), bootstrap_room=secrets.randbits(64) or 1
            )
            placement.room.CopyFrom(room)
        kind = "migration" if ticket.need.migration else "split" if result.prefill else "single"
        PLACEMENTS.labels(kind).inc()
        QUEUE_SECONDS.observe(time.monotonic() - pending.since)
        REASONS.labels(reason := result.reason.value).inc()
        pending.stages.note(
            {"kvbaton.placement": kind, "kvbaton.reason": reason, "kvbaton.priority": ticket.priority}
        )
        pending.stages.close()

    def _send_fleet(self, stream: ApiServerStream) -> None:
        if stream.model is None or not self.stores.heard:
            return
        groups = self._fleet.groups(stream.model)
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
        if fleet == stream.last_fleet:
            return
        stream.last_fleet = fleet
        stream.outbox.draft.fleet.CopyFrom(fleet)
