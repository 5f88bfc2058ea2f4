"""Puts a worker together around a loaded model, and takes it from warm-up to the end of its drain."""

import asyncio
import logging
import os
import secrets
import socket
from collections.abc import Callable, Iterable
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass

from kvbaton.discovery import Replicas
from kvbaton.errors import StartupError
from kvbaton.lifecycle import Signal, spawn
from kvbaton.rpc import Mesh, Outbox, join_address
from kvbaton.settings import WorkerSettings
from kvbaton.v1 import mesh_pb2, worker_pb2
from kvbaton.v1.worker_pb2_grpc import add_WorkerServicer_to_server

from . import metrics
from .batching.planner import Limits, Planner
from .batching.step import Step
from .cache.prefix import PageCache
from .engine import Engine, Launched
from .handoff.exchange import Exchange
from .handoff.peers import Peers, Unreachable
from .handoff.rooms import IN_PROCESS, Rooms
from .handoff.transport import Pool, TransportError
from .handoff.ucx import Ucx
from .report import Report
from .service import WorkerService
from .task import Task, Workshop
from .watchdog import watch

log = logging.getLogger(__name__)
PROTOCOL = "1"  # of the handoff; raise it when workers of two releases can no longer exchange pages


@dataclass(frozen=True)
class Model:
    """A loaded model, as the rest of the worker sees it: with no tensor in sight."""

    launch: Callable[[Step], Launched]
    thread: ThreadPoolExecutor  # `launch` is called on this one only
    pool: Pool
    pages: int
    host_pages: int
    chunk_tokens: int
    context_length: int
    fingerprint: dict[str, str]
    ucx: Ucx | None


class Worker:
    def __init__(self, settings: WorkerSettings, model: Model, port: int, metrics_port: int) -> None:
        self._settings = settings
        self._port = port
        self._mesh = Mesh(settings)
        self._stores = Replicas(settings.kvstore, "--kvstore")
        self.leave = asyncio.Event()
        host = settings.advertise_host or settings.host
        me = mesh_pb2.Peer(
            id=settings.id or f"{settings.role}-{socket.gethostname()}-{port}",
            incarnation=secrets.token_hex(8),
            address=join_address(host, port),
        )
        fingerprint = model.fingerprint | {"protocol": PROTOCOL, "checksums": str(settings.checksums).lower()}
        member = mesh_pb2.Member(
            peer=me,
            role=f"ROLE_{settings.role.upper()}",
            state=mesh_pb2.WORKER_STATE_STARTING,
            fingerprint=fingerprint,
            max_length=min(model.context_length, model.pages * settings.page_size),
            pages=model.pages,
            page_size=settings.page_size,
            max_running=settings.max_running,
            reserve_tokens=settings.reserve_tokens,
            prefix_cache=settings.prefix_cache,
            pid=os.getpid(),
            metrics_address=join_address(host, metrics_port),
        )
        planner = Planner(
            PageCache(model.pages, settings.page_size, keep=settings.prefix_cache),
            Limits(settings.max_running, model.chunk_tokens, settings.reserve_tokens, model.host_pages),
        )
        engine = Engine(planner, model.launch, model.thread, overlap=settings.overlap)
        self.peers = Peers(me, model.pool, self._mesh, model.ucx, settings.transport)
        exchange = Exchange(engine, model.pool, self.peers, checksums=settings.checksums)
        self.shop = Workshop(me.id, engine, Rooms(self._mesh, me, fingerprint), exchange)
        self.report = Report(member, planner, exchange, self.peers)
        self._service = WorkerService(self.shop, self.report, self.peers, model.pool, self.leave)
        self._neighbours: list[mesh_pb2.Peer] | None = None  # None until a KV store has answered
        self._heard = Signal()

    async def serve(self, on_ready: Callable[[], object] = lambda: None) -> None:
        """Serve until `leave` is set and the drain is over."""
        server = self._mesh.server()
        server.add("Worker", add_WorkerServicer_to_server, self._service)
        engine, member = self.shop.engine, self.report.member
        background = [
            spawn(engine.run()),
            spawn(self._service.sweep()),
            spawn(watch(engine, self._settings.step_timeout)),
        ]
        try:
            await self._mesh.listen(server, self._port)
            await self._warm_up()
            background.append(spawn(self.report.beat(self._mesh, self._stores, self._meet)))
            await self._prove_transport()
            on_ready()
            self.report.set_state(mesh_pb2.WORKER_STATE_READY)
            await server.set_ready(True)
            log.info(
                "ready at %s with a pool of %d tokens", member.peer.address, member.pages * member.page_size
            )
            await self.leave.wait()
            log.info("draining")
            await server.set_ready(False)
            if not await self._service.drain(self._settings.drain_timeout):
                log.warning("requests are left after --drain-timeout; they resume elsewhere if they can")
            await server.stop(grace=0.2)  # lets the last tokens and confirmations leave
        finally:
            for task in background:
                task.cancel()
            await server.stop()

    async def _warm_up(self) -> None:
        """Take a sequence through prefill, a handoff to ourselves and decode."""
        log.info("warming up")
        member, planner = self.report.member, self.shop.engine.planner
        length = max(1, min(member.page_size + 1, member.max_length - 3))
        choice = worker_pb2.TokenChoice(temperature=1, top_p=1, repetition_penalty=1)
        start = worker_pb2.Start(
            request_id="warm-up",
            token_ids=[0] * length,
            prompt_length=length,
            max_length=min(length + 3, member.max_length),
            choice=choice,
        )
        starts = [start]
        # The smallest pools cannot hold both sides at once.
        if (
            member.max_running > 1
            and member.max_length > 3
            and member.pages >= 2 * (length // member.page_size + 4)
        ):
            room = mesh_pb2.Room(bootstrap_host=IN_PROCESS, bootstrap_room=1)
            starts = [worker_pb2.Start(lend=room), worker_pb2.Start(receive=room)]
            for side in starts:
                side.MergeFrom(start)
        outbox = Outbox(worker_pb2.WorkResponse)
        await asyncio.gather(
            *(Task(number, each, self.shop, outbox).run() for number, each in enumerate(starts))
        )
        for ending in outbox.draft.endings:
            if ending.outcome == worker_pb2.OUTCOME_FAILED:
                raise StartupError(f"warm-up failed: {ending.detail}")
        planner.cache.flush()
        self.shop.exchange.pages_received = 0
        metrics.forget_warm_up()

    def _meet(self, peers: Iterable[mesh_pb2.Peer]) -> None:
        self._neighbours = list(peers)
        for peer in self._neighbours:
            self.peers.link(peer)
        self._heard.set()

    async def _prove_transport(self) -> None:
        """Return once a probe page has come from a peer, or there is no peer."""
        await self._heard.until(lambda: self._neighbours is not None)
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
