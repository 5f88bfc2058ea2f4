"""Puts a worker together around a loaded model, and takes it from warm-up to the end of its drain."""

import asyncio
import logging
import os
import secrets
import socket
from collections.abc import Callable

from kvbaton.catalog import Catalog
from kvbaton.discovery import Replicas
from kvbaton.drafts import looks_up
from kvbaton.errors import StartupError
from kvbaton.fingerprint import FIRST_WEIGHTS, PROTOCOL
from kvbaton.lifecycle import Signal, spawn
from kvbaton.outbox import Outbox
from kvbaton.records import Records
from kvbaton.rpc import Mesh, Server, join_address
from kvbaton.settings import WorkerSettings
from kvbaton.sizes import Sizes
from kvbaton.v1 import mesh_pb2, worker_pb2
from kvbaton.v1.kvstore_pb2 import RegisterResponse
from kvbaton.v1.worker_pb2_grpc import add_WorkerServicer_to_server

from . import metrics
from .adapters import Adapters
from .batching.plan import CPU_CHUNK, Limits
from .batching.planner import Planner
from .batching.speculation import Speculation
from .cache.prefix import PageCache
from .callers import Callers
from .engine import Engine
from .guide_maker import GuideMaker
from .handoff.exchange import Exchange
from .handoff.peers import Peers, Unreachable
from .handoff.rooms import IN_PROCESS, Rooms
from .handoff.transport import TransportError
from .model import Model, Traits
from .orders import Parts
from .report import Report
from .service import WorkerService
from .sharing import CoreOwners
from .steward import Steward
from .task import Task, Workshop
from .updates import Updates
from .watchdog import watch

log = logging.getLogger(__name__)
_UNREADY = (mesh_pb2.WORKER_STATE_STARTING, mesh_pb2.WORKER_STATE_STALE, mesh_pb2.WORKER_STATE_DRAINING)


class Worker:
    def __init__(self, settings: WorkerSettings, model: Model, port: int, metrics_port: int) -> None:
        self._settings = settings
        self._port = port
        self._close_model = model.close
        self._mesh = Mesh(settings)
        self._stores = Replicas(settings.kvstore, "--kvstore")
        self.leave = asyncio.Event()
        host, sizes, traits = settings.advertise_host or settings.host, Sizes.of(settings), model.traits
        me = mesh_pb2.Peer(
            id=settings.id or f"{settings.role}-{socket.gethostname()}-{port}",
            incarnation=secrets.token_hex(8),
            address=join_address(host, port),
            tp=sizes.tp,
            pp=sizes.pp,
        )
        fingerprint = traits.identity | traits.fingerprint | FIRST_WEIGHTS
        fingerprint |= PROTOCOL | {"checksums": str(settings.checksums).lower()}
        self._generates, footprint = traits.generates, traits.footprint
        # An embedding ends with a token that nobody reads, and that needs no position.
        longest = traits.context_length + (not traits.generates)
        member = mesh_pb2.Member(
            peer=me,
            role=f"ROLE_{settings.role.upper()}",
            state=mesh_pb2.WORKER_STATE_STARTING,
            fingerprint=fingerprint,
            max_length=traits.footprint.longest(
                traits.pages, min(longest, traits.pages * settings.page_size)
            ),
            pages=traits.pages * sizes.dp,
            page_size=settings.page_size,
            max_running=settings.max_running * sizes.dp,
            reserve_tokens=settings.reserve_tokens,
            prefix_cache=settings.prefix_cache and not traits.encoder,
            requested={name: each.requested for name, each in traits.backends.items()},
            effective={name: each.effective for name, each in traits.backends.items()},
            tail=mesh_pb2.Tail(
                only=not footprint.full,
                window=footprint.window,
                window_lanes=footprint.window_lanes,
                state_pages=footprint.state_pages,
            ),
            pid=os.getpid(),
            metrics_address=join_address(host, metrics_port),
        )
        if member.max_length < 2:
            raise StartupError(
                f"a pool of {traits.pages} pages cannot hold one request's state; raise --kv-tokens"
            )
        planners = [_planner(settings, traits) for _ in range(sizes.dp)]
        depth = sizes.pp + 1 if settings.overlap else 1
        self._core_owners = CoreOwners(self._mesh) if settings.spare_threads else None
        engine = Engine(
            planners,
            model.launch,
            model.thread,
            depth=depth,
            beside_prefill=settings.beside_prefill,
            core_owners=self._core_owners,
        )
        self.peers = Peers(me, model.shelves, self._mesh, settings.transport)
        exchange = Exchange(engine, self.peers, checksums=settings.checksums)
        controls, tensors = model.controls, asyncio.Lock()
        adapters = Adapters(controls, settings.max_adapters, settings.load_roots, tensors)
        rooms = Rooms(self._mesh, me, fingerprint)
        self.shop = Workshop(
            me.id, member.max_length, engine, rooms, exchange, GuideMaker(controls), adapters
        )
        report = self.report = Report(member, fingerprint, planners, exchange, self.peers)
        engine.on_activity = report.stir
        callers = self._callers = Callers(self.shop)
        self._records = Records(self._mesh, lambda: report.stores, patience=0)
        self._catalog = Catalog(self._records, traits.identity)
        updates = Updates(controls, self._mesh, settings.load_roots)
        self._steward = Steward(
            self._catalog, report, callers, self.peers, adapters, updates, controls, model.thread, tensors
        )
        self._service = WorkerService(
            self.shop, report, callers, self.peers, self._steward, updates, self.leave
        )
        self._neighbours: list[mesh_pb2.Peer] | None = None  # None until a KV store has answered
        self._heard = Signal()

    async def serve(self, on_ready: Callable[[], object] = lambda: None) -> None:
        """Serve until `leave` is set and the drain is over."""
        server = self._mesh.server()
        server.add("Worker", add_WorkerServicer_to_server, self._service)
        engine, member = self.shop.engine, self.report.member
        background = [
            spawn(engine.run()),
            spawn(self._callers.sweep()),
            spawn(watch(engine, self._settings.step_timeout)),
        ]
        try:
            await self._mesh.listen(server, self._port)
            await self._warm_up()
            background.append(
                spawn(self.report.beat(self._mesh, self._stores, self._meet, self._settings.peer_timeout))
            )
            await self._heard.until(lambda: self._neighbours is not None)
            steward = self._steward
            background += map(
                spawn,
                (self._catalog.follow(), steward.tend_adapters(), steward.tend_weights()),
            )
            await self._prove_transport()
            on_ready()
            await steward.start()
            background.append(spawn(self._tell_health(server)))
            log.info("ready at %s, for sequences of up to %d tokens", member.peer.address, member.max_length)
            await self.leave.wait()
            log.info("draining")
            if not await self._service.drain(self._settings.drain_timeout):
                log.warning("requests are left after --drain-timeout; they resume elsewhere if they can")
            await server.stop(grace=0.2)  # lets the last tokens and confirmations leave
        finally:
            for task in background:
                task.cancel()
            if self._core_owners:
                self._core_owners.follow(())
            await server.stop()
            await self._records.close()
            self._close_model()

    async def _tell_health(self, server: Server) -> None:
        """A paused or released worker is as the operator wants it, and so holds up no rollout."""
        member = self.report.member
        while True:
            await server.set_ready(ready := member.state not in _UNREADY)
            await self.report.changed.until(lambda: ready != (member.state not in _UNREADY))

    async def _warm_up(self) -> None:
        """Take a sequence through prefill, a handoff to ourselves and decode."""
        log.info("warming up")
        member, planner = self.report.member, self.shop.engine.planners[0]
        length = max(1, min(member.page_size + 1, member.max_length - 3))
        choice = worker_pb2.TokenChoice(temperature=1, top_p=1, repetition_penalty=1)
        start = worker_pb2.Start(
            request_id="warm-up",
            token_ids=[0] * length,
            prompt_length=length,
            max_length=min(length + (3 if self._generates else 1), member.max_length),
            choice=choice,
        )
        starts = [start]
        # The smallest pools cannot hold both sides at once.
        if (
            self._generates
            and planner.limits.max_running > 1
            and member.max_length > 3
            and planner.cache.total >= 2 * planner.cache.footprint.pages(length + 4 * member.page_size)
        ):
            room = mesh_pb2.Room(bootstrap_host=IN_PROCESS, bootstrap_room=1)
            starts = [worker_pb2.Start(lend=room), worker_pb2.Start(receive=room)]
            for side in starts:
                side.MergeFrom(start)
        outbox = Outbox(worker_pb2.WorkResponse)
        await asyncio.gather(
            *(Task(number, each, self.shop, outbox, Parts()).run() for number, each in enumerate(starts))
        )
        for ending in outbox.draft.endings:
            if ending.outcome == worker_pb2.OUTCOME_FAILED:
                raise StartupError(f"warm-up failed: {ending.detail}")
        planner.cache.flush()
        self.shop.exchange.pages_received = 0
        metrics.forget_warm_up()

    def _meet(self, response: RegisterResponse) -> None:
        self._neighbours, self._steward.updated_peers = list(response.peers), list(response.updated)
        for peer in () if self.peers.withdrawn else self._neighbours:
            self.peers.link(peer)
        if self._core_owners:
            self._core_owners.follow(self._neighbours)
        self._heard.set()

    async def _prove_transport(self) -> None:
        """Return once a probe page has come from a peer, or there is no peer."""
        strikes = 0
        while self._neighbours:
            errors = []
            for link in asyncio.as_completed([self.peers.link(peer) for peer in self._neighbours]):
                try:
                    await link
                    return
                except TransportError as error:
                    errors.append(error)
            # A peer that has just died looks like a broken transport, until the KV store lets go of it.
            if broken := [error for error in errors if not isinstance(error, Unreachable)]:
                strikes += 1
                if strikes == 3:
                    hint = "give every worker --transport auto, or --transport grpc"
                    raise StartupError(
                        f"--transport {self._settings.transport} reaches no peer ({broken[0]}); {hint}"
                    )
            await asyncio.sleep(0.5)


def _planner(settings: WorkerSettings, traits: Traits) -> Planner:
    drafted, speculation = bool(settings.speculate) and not looks_up(settings), None
    staged = settings.pp > 1  # the first stage does not have the token that the last has sampled
    if settings.speculate and not staged:
        speculation = Speculation(
            settings.speculate_tokens, drafted=drafted, backs_off=settings.speculate_backoff
        )
    keeps = settings.prefix_cache and not traits.encoder
    limits = Limits(
        settings.max_running,
        traits.chunk_tokens,
        settings.reserve_tokens,
        traits.host_pages,
        whole=traits.encoder,
        overlaps=not staged,
        layers=traits.layers,
        layerwise_tokens=settings.layerwise_tokens,
        beside_streams=0 if settings.chunk_tokens or traits.chunk_tokens > CPU_CHUNK else CPU_CHUNK // 4,
    )
    return Planner(
        PageCache(traits.pages, traits.footprint, keep=keeps, lookahead=int(drafted)), limits, speculation
    )
