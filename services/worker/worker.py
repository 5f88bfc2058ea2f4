"""Puts a worker together around a loaded model, and takes it from warm-up to the end of its drain."""

import asyncio
import logging
from collections.abc import Callable

from kvbaton.cluster.desired_state import DesiredStateClient
from kvbaton.cluster.flush_record import FlushRecord
from kvbaton.cluster.records_client import Records
from kvbaton.config.parallel import ParallelSizes
from kvbaton.config.settings import WorkerSettings
from kvbaton.errors import StartupError
from kvbaton.rpc.discovery import Replicas
from kvbaton.rpc.lifecycle import Signal, spawn
from kvbaton.rpc.server import Mesh, Server
from kvbaton.v1 import mesh_pb2
from kvbaton.v1.kvstore_pb2 import RegisterResponse
from kvbaton.v1.worker_pb2 import Start
from kvbaton.v1.worker_pb2_grpc import add_WorkerServicer_to_server

from . import metrics
from .admin.memory import MemoryControl
from .admin.reconciler import Reconciler
from .admin.served_weights import ServedWeights
from .admin.weight_update import UpdateSources
from .engine.colocation import CoreSharing
from .engine.engine import Engine
from .engine.factory import follow_drift, make_schedule, make_scheduler
from .engine.loaded_model import LoadedModel
from .kv_tiers.borrower import LoanConnector
from .kv_tiers.lender import Lender
from .kv_tiers.tiers import Tiers
from .kv_transfer.bootstrap import BootstrapClient
from .kv_transfer.peer_connector import PeerConnector
from .kv_transfer.peers import Peers, Unreachable
from .kv_transfer.receiver import KVReceiver
from .kv_transfer.sender import KVSender
from .kv_transfer.transport import TransportError
from .kvcache.reshard import PageLayout
from .lora.registry import LoraRegistry
from .sampling.prepare import SamplingPreparer
from .server.connections import Connections
from .server.convert import SharedInputs, sequence_from
from .server.heartbeat import Heartbeat
from .server.member import describe_member
from .server.responses import TaskOutput
from .server.role import RoleControl
from .server.task import Task
from .server.warm_up import warm_up
from .server.watchdog import watch
from .service import WorkerService

log = logging.getLogger(__name__)
_UNREADY = (mesh_pb2.WORKER_STATE_STARTING, mesh_pb2.WORKER_STATE_STALE, mesh_pb2.WORKER_STATE_DRAINING)
_LENDING = (mesh_pb2.WORKER_STATE_READY, mesh_pb2.WORKER_STATE_DRAINING)
WRITE_SECONDS = 10.0  # after its drain, for what a worker has yet to write to its storages


class Worker:
    """One prefill, decode or colocated worker, with all its ranks."""

    def __init__(self, settings: WorkerSettings, model: LoadedModel, port: int, metrics_port: int) -> None:
        self.leave = asyncio.Event()
        self._settings, self._model, self._port = settings, model, port
        mesh = self._mesh = Mesh(settings)
        self._stores = Replicas(settings.kvstore, "--kvstore")
        self._neighbours: list[mesh_pb2.Peer] | None = None  # None until a KV store has answered
        self._registered = Signal()
        member, sizes = (
            describe_member(settings, model.model_info, port, metrics_port),
            ParallelSizes.of(settings),
        )
        fingerprint = dict(member.fingerprint)  # shared, since a weight update changes it

        # The engine
        peers = self.peers = Peers(member.peer, model.rank_pools, mesh, settings.transport)
        member.dp, member.page_bytes = sizes.dp, peers.page_bytes
        connector, loans, info = PeerConnector(), LoanConnector(), model.model_info
        made = [make_scheduler(settings, info, peers.page_bytes, [connector, loans]) for _ in range(sizes.dp)]
        schedulers, hosts = [each for each, _ in made], [each for _, each in made]
        self.engine = Engine(schedulers, model.thread, depth=sizes.pp + 1 if settings.overlap else 1)
        if info.step_costs:
            follow_drift(
                self.engine,
                info.step_costs,
                lambda costs: setattr(self.heartbeat, "step_costs", costs.encode()),
            )
        self._core_sharing = CoreSharing(schedulers, model.launch, mesh) if settings.spare_threads else None

        # The tiers
        self.engine.token_seconds = info.step_costs.token if info.step_costs else 0.0
        unsharded = info.unsharded or PageLayout(peers.page_bytes, model.rank_pools[0].slices)
        tiers = self.tiers = Tiers(
            settings, schedulers, hosts, loans, peers, unsharded, lambda: self.engine.token_seconds
        )
        tiers.set_weights(fingerprint)

        # Handoffs
        self._bootstrap = BootstrapClient(mesh, member.peer, fingerprint)
        self.sender = KVSender(schedulers, connector, peers, member.max_length, checksums=settings.checksums)
        self._receiver = KVReceiver(schedulers, peers, tiers.load_ahead, checksums=settings.checksums)
        lender = Lender(
            schedulers,
            peers,
            self.sender.leases,
            tiers.stepped,
            self._can_lend,
            checksums=settings.checksums,
        )

        # Requests
        self._preparer = SamplingPreparer(model.controls)
        self.heartbeat = Heartbeat(member, fingerprint, schedulers, self._receiver, peers, tiers)
        self.connections = Connections(schedulers, self.heartbeat, self._new_task)
        self.engine.on_iteration += (
            tiers.after_step,
            self.heartbeat.mark_stale,
            self.connections.changed.set,
        )

        # Administration
        tensors = asyncio.Lock()
        self._adapters = LoraRegistry(model.controls, settings.max_adapters, settings.load_roots, tensors)
        self._records = Records(mesh, lambda: self.heartbeat.stores, patience=0)
        self._desired_state = DesiredStateClient(self._records, model.model_info.identity)
        heartbeat, connections = self.heartbeat, self.connections
        sources = UpdateSources(model.controls, mesh, settings.load_roots)
        weights = ServedWeights(model, sources, heartbeat, connections, tiers, tensors)
        memory = MemoryControl(model, peers, tiers, connections, tensors)
        self.reconciler = Reconciler(
            self._desired_state, heartbeat, connections, self._adapters, weights, memory, tiers
        )
        role = RoleControl(settings, heartbeat)
        self._service = WorkerService(
            self.engine, connections, heartbeat, peers, self.sender, lender, self.reconciler, role, self.leave
        )

    def _can_lend(self) -> bool:
        """A draining worker reports no other state, but it may also be asleep or in an update."""
        reconciler, member = self.reconciler, self.heartbeat.member
        return member.state in _LENDING and not (
            reconciler.memory.released or reconciler.weights.state.changing
        )

    def _new_task(self, start: Start, shared_inputs: SharedInputs, output: TaskOutput) -> Task:
        page_size = self._model.model_info.kv_spec.page_size
        return Task(
            start,
            sequence_from(start, shared_inputs, page_size, self._adapters.slots),
            output,
            engine=self.engine,
            bootstrap=self._bootstrap,
            sender=self.sender,
            receiver=self._receiver,
            tiers=self.tiers,
            prepare=self._preparer.prepare,
        )

    async def serve(self, on_ready: Callable[[], object] = lambda: None) -> None:
        """Serve until `leave` is set and the drain is over."""
        server = self._mesh.server()
        server.add("Worker", add_WorkerServicer_to_server, self._service)
        settings, engine, member, reconciler = (
            self._settings,
            self.engine,
            self.heartbeat.member,
            self.reconciler,
        )
        background = [
            spawn(engine.run(make_schedule(settings, engine), self._core_sharing or self._model.launch)),
            spawn(self.connections.sweep()),
            spawn(watch(engine, settings.step_timeout)),
        ]
        try:
            await self._mesh.listen(server, self._port)
            await self._warm_up()
            info = self._model.model_info
            background.append(
                spawn(self.tiers.run(info.host_pages, FlushRecord(self._records, info.identity)))
            )
            background.append(
                spawn(self.heartbeat.run(self._mesh, self._stores, self._on_peers, settings.peer_timeout))
            )
            await self._registered.until(lambda: self._neighbours is not None)
            background += map(
                spawn,
                (self._desired_state.follow(), reconciler.follow_adapters(), reconciler.follow_weights()),
            )
            await self._probe_transport()
            if member.step_costs:  # without them, the scheduler has no use for the speeds
                background.append(spawn(self.peers.probe_speeds()))
            on_ready()
            await reconciler.start()
            background.append(spawn(self._report_health(server)))
            log.info("ready at %s, for sequences of up to %d tokens", member.peer.address, member.max_length)
            await self.leave.wait()
            log.info("draining")
            if not await self._service.drain(settings.drain_timeout):
                log.warning("requests are left after --drain-timeout; they resume elsewhere if they can")
            await self.tiers.finish_writing(WRITE_SECONDS)
            await server.stop(grace=0.2)  # lets the last tokens and confirmations leave
        finally:
            for task in background:
                task.cancel()
            if self._core_sharing:
                self._core_sharing.follow(())
            await server.stop()
            await self.tiers.close()
            await self._records.close()
            self._model.close()

    async def _report_health(self, server: Server) -> None:
        """A paused or sleeping worker is as the operator wants it, so it counts as ready and blocks no rollout."""
        member = self.heartbeat.member
        while True:
            await server.set_ready(ready := member.state not in _UNREADY)
            await self.heartbeat.changed.until(lambda: ready != (member.state not in _UNREADY))

    async def _warm_up(self) -> None:
        log.info("warming up")
        kv, max_length = self.engine.schedulers[0].kv, self.heartbeat.member.max_length
        await warm_up(self._new_task, kv, max_length, generates=self._model.model_info.generates)
        self._receiver.pages_received = 0
        metrics.forget_warm_up()

    def _on_peers(self, response: RegisterResponse) -> None:
        self._neighbours, self.reconciler.weights.updated_peers = list(response.peers), list(response.updated)
        for peer in () if self.peers.withdrawn else self._neighbours:
            self.peers.link(peer)
        if self._core_sharing:
            self._core_sharing.follow(self._neighbours)
        self._registered.set()

    async def _probe_transport(self) -> None:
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
            # A peer that has just died looks like a broken transport, until the KV store drops it.
            if broken := [error for error in errors if not isinstance(error, Unreachable)]:
                strikes += 1
                if strikes == 3:
                    hint = "give every worker --transport auto, or --transport grpc"
                    raise StartupError(
                        f"--transport {self._settings.transport} reaches no peer ({broken[0]}); {hint}"
                    )
            await asyncio.sleep(0.5)
