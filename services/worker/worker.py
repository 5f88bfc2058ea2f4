"""Puts a worker together around a loaded model, and takes it from warm-up to the end of its drain."""

import asyncio
import logging
import os
import secrets
import socket
from collections.abc import Callable

from kvbaton.checkpoint.draft import looks_up
from kvbaton.cluster.desired_state import DesiredStateClient
from kvbaton.cluster.fingerprint import FIRST_WEIGHTS, PROTOCOL
from kvbaton.cluster.records_client import Records
from kvbaton.config.parallel import ParallelSizes
from kvbaton.config.settings import WorkerSettings
from kvbaton.errors import StartupError
from kvbaton.rpc.discovery import Replicas
from kvbaton.rpc.lifecycle import Signal, spawn
from kvbaton.rpc.outbox import Outbox
from kvbaton.rpc.server import Mesh, Server, join_address
from kvbaton.sampling_params import SamplingParams
from kvbaton.v1 import mesh_pb2, worker_pb2
from kvbaton.v1.kvstore_pb2 import RegisterResponse
from kvbaton.v1.worker_pb2_grpc import add_WorkerServicer_to_server

from . import metrics
from .admin.reconciler import Reconciler
from .admin.weight_update import Updates
from .batching.batch_builder import CPU_CHUNK, Limits
from .batching.scheduler import Scheduler
from .engine.colocation import CoreOwners
from .engine.engine import Engine
from .engine.loaded_model import LoadedModel, ModelInfo
from .kv_transfer.bootstrap import IN_PROCESS, BootstrapClient
from .kv_transfer.exchange import Exchange
from .kv_transfer.peers import Peers, Unreachable
from .kv_transfer.transport import TransportError
from .kvcache.radix_cache import RadixCache
from .lora.registry import LoraRegistry
from .sampling.prepare import SamplingPreparer
from .server.connections import Callers
from .server.convert import SharedInputs
from .server.heartbeat import Heartbeat
from .server.request_handler import Task, Workshop
from .server.watchdog import watch
from .service import WorkerService
from .speculative.policy import Speculation

log = logging.getLogger(__name__)
_UNREADY = (mesh_pb2.WORKER_STATE_STARTING, mesh_pb2.WORKER_STATE_STALE, mesh_pb2.WORKER_STATE_DRAINING)


class Worker:
    def __init__(self, settings: WorkerSettings, model: LoadedModel, port: int, metrics_port: int) -> None:
        self._settings = settings
        self._port = port
        self._close_model = model.close
        self._mesh = Mesh(settings)
        self._stores = Replicas(settings.kvstore, "--kvstore")
        self.leave = asyncio.Event()
        host, sizes, model_info = (
            settings.advertise_host or settings.host,
            ParallelSizes.of(settings),
            model.model_info,
        )
        me = mesh_pb2.Peer(
            id=settings.id or f"{settings.role}-{socket.gethostname()}-{port}",
            incarnation=secrets.token_hex(8),
            address=join_address(host, port),
            tp=sizes.tp,
            pp=sizes.pp,
        )
        fingerprint = model_info.identity | model_info.fingerprint | FIRST_WEIGHTS
        fingerprint |= PROTOCOL | {"checksums": str(settings.checksums).lower()}
        self._generates, kv_spec = model_info.generates, model_info.kv_spec
        # An embedding ends with a token that nobody reads, and that needs no position.
        longest = model_info.context_length + (not model_info.generates)
        member = mesh_pb2.Member(
            peer=me,
            role=f"ROLE_{settings.role.upper()}",
            state=mesh_pb2.WORKER_STATE_STARTING,
            fingerprint=fingerprint,
            max_length=model_info.kv_spec.longest(
                model_info.pages, min(longest, model_info.pages * settings.page_size)
            ),
            pages=model_info.pages * sizes.dp,
            page_size=settings.page_size,
            max_running=settings.max_running * sizes.dp,
            reserve_tokens=settings.reserve_tokens,
            prefix_cache=settings.prefix_cache and not model_info.encoder,
            requested={name: each.requested for name, each in model_info.backends.items()},
            effective={name: each.effective for name, each in model_info.backends.items()},
            tail=mesh_pb2.Tail(
                only=not kv_spec.full,
                window=kv_spec.window,
                window_groups=kv_spec.window_groups,
                state_pages=kv_spec.state_pages,
            ),
            pid=os.getpid(),
            metrics_address=join_address(host, metrics_port),
        )
        if member.max_length < 2:
            raise StartupError(
                f"a pool of {model_info.pages} pages cannot hold one request's state; raise --kv-tokens"
            )
        schedulers = [_scheduler(settings, model_info) for _ in range(sizes.dp)]
        depth = sizes.pp + 1 if settings.overlap else 1
        self._core_owners = CoreOwners(self._mesh) if settings.spare_threads else None
        engine = Engine(
            schedulers,
            model.launch,
            model.thread,
            depth=depth,
            beside_prefill=settings.beside_prefill,
            core_owners=self._core_owners,
        )
        self.peers = Peers(me, model.rank_pools, self._mesh, settings.transport)
        exchange = Exchange(engine, self.peers, checksums=settings.checksums)
        controls, tensors = model.controls, asyncio.Lock()
        adapters = LoraRegistry(controls, settings.max_adapters, settings.load_roots, tensors)
        rooms = BootstrapClient(self._mesh, me, fingerprint)
        self.shop = Workshop(
            me.id, member.max_length, engine, rooms, exchange, SamplingPreparer(controls), adapters
        )
        report = self.report = Heartbeat(member, fingerprint, schedulers, exchange, self.peers)
        engine.on_activity = report.stir
        callers = self._callers = Callers(self.shop)
        self._records = Records(self._mesh, lambda: report.stores, patience=0)
        self._desired_state = DesiredStateClient(self._records, model_info.identity)
        updates = Updates(controls, self._mesh, settings.load_roots)
        self._reconciler = Reconciler(
            self._desired_state,
            report,
            callers,
            self.peers,
            adapters,
            updates,
            controls,
            model.thread,
            tensors,
        )
        self._service = WorkerService(
            self.shop, report, callers, self.peers, self._reconciler, updates, self.leave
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
            reconciler = self._reconciler
            background += map(
                spawn,
                (self._desired_state.follow(), reconciler.tend_adapters(), reconciler.tend_weights()),
            )
            await self._prove_transport()
            on_ready()
            await reconciler.start()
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
        member, scheduler = self.report.member, self.shop.engine.schedulers[0]
        length = max(1, min(member.page_size + 1, member.max_length - 3))
        start = worker_pb2.Start(
            request_id="warm-up",
            token_ids=[0] * length,
            prompt_length=length,
            max_length=min(length + (3 if self._generates else 1), member.max_length),
            sampling_params=SamplingParams(temperature=1.0).encode(),
        )
        starts = [start]
        # The smallest pools cannot hold both sides at once.
        if (
            self._generates
            and scheduler.limits.max_running > 1
            and member.max_length > 3
            and scheduler.cache.total >= 2 * scheduler.cache.kv_spec.pages(length + 4 * member.page_size)
        ):
            room = mesh_pb2.Room(bootstrap_host=IN_PROCESS, bootstrap_room=1)
            starts = [worker_pb2.Start(send=room), worker_pb2.Start(receive=room)]
            for side in starts:
                side.MergeFrom(start)
        outbox = Outbox(worker_pb2.WorkResponse)
        await asyncio.gather(
            *(
                Task(number, each, self.shop, outbox, SharedInputs()).run()
                for number, each in enumerate(starts)
            )
        )
        for finish in outbox.draft.finishes:
            if finish.outcome == worker_pb2.OUTCOME_FAILED:
                raise StartupError(f"warm-up failed: {finish.detail}")
        scheduler.cache.flush()
        self.shop.exchange.pages_received = 0
        metrics.forget_warm_up()

    def _meet(self, response: RegisterResponse) -> None:
        self._neighbours, self._reconciler.updated_peers = list(response.peers), list(response.updated)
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


def _scheduler(settings: WorkerSettings, model_info: ModelInfo) -> Scheduler:
    drafted, speculation = bool(settings.speculate) and not looks_up(settings), None
    staged = settings.pp > 1  # the first stage does not have the token that the last has sampled
    if settings.speculate and not staged:
        speculation = Speculation(
            settings.speculate_tokens, drafted=drafted, backs_off=settings.speculate_backoff
        )
    keeps = settings.prefix_cache and not model_info.encoder
    limits = Limits(
        settings.max_running,
        model_info.chunk_tokens,
        settings.reserve_tokens,
        model_info.host_pages,
        whole=model_info.encoder,
        overlaps=not staged,
        layers=model_info.layers,
        layerwise_tokens=settings.layerwise_tokens,
        beside_streams=0 if settings.chunk_tokens or model_info.chunk_tokens > CPU_CHUNK else CPU_CHUNK // 4,
    )
    return Scheduler(
        RadixCache(model_info.pages, model_info.kv_spec, keep=keeps, lookahead=int(drafted)),
        limits,
        speculation,
    )
