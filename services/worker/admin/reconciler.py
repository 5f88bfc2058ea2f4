"""Keeps a worker as the catalog and admin calls want it, and decides what state that leaves it in."""

import asyncio
import logging
from collections.abc import AsyncGenerator, Callable, Iterable
from concurrent.futures import ThreadPoolExecutor
from typing import NoReturn

import grpc

from kvbaton.cluster.desired_state import DesiredStateClient, WeightUpdate
from kvbaton.cluster.fingerprint import UPDATE, VERSION
from kvbaton.errors import RequestError
from kvbaton.rpc.lifecycle import Signal
from kvbaton.v1 import mesh_pb2
from kvbaton.v1.admin_pb2 import TensorPart
from kvbaton.v1.worker_pb2 import SyncRequest

from ..kv_transfer.peers import Peers
from ..lora.registry import LoraRegistry
from ..protocol.controls import Controls, Staged
from ..server.connections import Connections
from ..server.heartbeat import Heartbeat
from .weight_update import Updates

log = logging.getLogger(__name__)
RETRY_SECONDS = 1.0
ADAPTER_RETRY_SECONDS = 30.0
SETTLE_SECONDS = 1.0  # a request that has just ended may leave a step in flight
_MIXED = "0-mixed"  # stands for the update while weights are being written, and after that has failed


class Reconciler:
    def __init__(
        self,
        desired_state: DesiredStateClient,
        report: Heartbeat,
        connections: Connections,
        peers: Peers,
        adapters: LoraRegistry,
        updates: Updates,
        controls: Controls,
        launcher: ThreadPoolExecutor,
        tensors: asyncio.Lock,
    ) -> None:
        """`tensors` is held by whatever reads or writes weights outside a step."""
        self.updated_peers: list[mesh_pb2.Peer] = []
        self._desired_state = desired_state
        self._report = report
        self._connections = connections
        self._peers = peers
        self._adapters = adapters
        self._updates = updates
        self._controls = controls
        self._launcher = launcher
        self._tensors = tensors
        self._started = self._draining = self._updating = False
        self._released: frozenset[str] = frozenset()
        self._failures: dict[str, str] = {}  # why an update could not be written
        self._following = asyncio.Lock()
        self._signal = Signal()
        desired_state.on_change = self._publish

    async def start(self) -> None:
        """Catch up with the adapters. Weights may take longer: until it has them, the worker is stale."""
        await self._signal.until(lambda: self._desired_state.known)
        await self._follow_adapters()
        self._started = True
        self._publish()

    def drain(self) -> None:
        self._draining = True
        self._publish()

    async def sync(self, request: SyncRequest) -> None:
        self._updates.staged.pop(request.discard, None)
        contents = await self._desired_state.refresh()
        self._adapters.errors.pop(request.adapter, None)
        await self._follow_adapters()
        if error := self._adapters.errors.get(request.adapter):
            raise error
        if contents.paused:
            await self._connections.changed.until(
                lambda: not any(each.in_flight for each in self._connections.schedulers)
            )
        if update := request.update:
            await self._signal.until(
                lambda: update in self._failures or self._draining or not (self._lacking or self._updating)
            )
            if update in self._failures:
                raise RequestError(grpc.StatusCode.INTERNAL, self._failures[update])

    async def tend_adapters(self) -> NoReturn:
        def changed() -> bool:
            return self._desired_state.contents is not followed

        while True:
            followed = self._desired_state.contents
            await self._follow_adapters()
            if not await self._signal.until(changed, ADAPTER_RETRY_SECONDS):
                self._adapters.errors.clear()

    async def tend_weights(self) -> NoReturn:
        while True:
            await self._signal.until(lambda: self._lacking and not self._draining)
            if (wanted := self._lacking) and not await self._reach(wanted):
                await self._signal.until(lambda: self._lacking != wanted, RETRY_SECONDS)

    async def read_weights(self, name: str, update: str) -> AsyncGenerator[TensorPart, None]:
        """A slow reader holds up no update. It fails instead."""
        update, parts = update or self._update, self._controls.read_weights(name or None)
        while True:
            async with self._tensors:
                if self._update == _MIXED or update != self._update:
                    raise RequestError(
                        grpc.StatusCode.ABORTED, "its weights are not those that were asked for"
                    )
                part = await asyncio.to_thread(next, parts, None)
            if part is None:
                return
            yield part

    async def set_memory(self, tags: Iterable[str], *, release: bool) -> None:
        async with self._tensors:
            before = self._released
            after = before.union(tags) if release else before.difference(tags)
            if (
                release
                and not before
                and not await self._connections.changed.until(lambda: self._connections.idle, SETTLE_SECONDS)
            ):
                raise RequestError(grpc.StatusCode.FAILED_PRECONDITION, "requests are running")
            if "kv_cache" in after - before and not await self._connections.changed.until(
                self._no_quarantine, SETTLE_SECONDS
            ):
                problem = "pages are in quarantine, because a read from a peer has not ended"
                raise RequestError(grpc.StatusCode.FAILED_PRECONDITION, problem)
            if after == before:
                return
            self._released = before | after
            self._publish()
            if "kv_cache" in after - before:
                self._report.flush()
                await self._peers.withdraw()
            await self._on_launcher(lambda: self._controls.set_released(after))
            if "kv_cache" in before - after:
                await self._peers.offer_again()
            self._released = after
            self._publish()
        log.info("released: %s", ", ".join(sorted(after)) or "nothing")

    def _no_quarantine(self) -> bool:
        return not any(each.kv.reservations.quarantined for each in self._connections.schedulers)

    @property
    def _update(self) -> str:
        return self._report.fingerprint[UPDATE]

    @property
    def _lacking(self) -> WeightUpdate | None:
        wanted = self._desired_state.contents.update_for(self._report.fingerprint)
        return wanted if wanted and wanted.update != self._update else None

    def _staged_for(self, wanted: WeightUpdate) -> Staged | None:
        staged = self._updates.staged.get(wanted.update)
        return staged if staged and (staged.complete or wanted.previous == self._update) else None

    async def _reach(self, wanted: WeightUpdate) -> bool:
        staged = self._staged_for(wanted) or await self._updates.fetch(wanted, self.updated_peers)
        self._updates.staged.pop(wanted.update, None)
        if staged is None:
            return False
        self._updating = True
        self._publish()
        await self._connections.changed.until(lambda: self._connections.idle or not self._started)
        async with self._tensors:
            self._report.fingerprint[UPDATE] = _MIXED
            self._report.flush()
            try:
                await self._on_launcher(lambda: self._controls.apply(staged))
            except Exception as error:  # whatever a file or a device raises
                self._failures = {wanted.update: f"writing the weights failed: {error}"}
                log.error("writing weight version %r failed: %s", wanted.version, error)
            else:
                self._report.fingerprint |= {UPDATE: wanted.update, VERSION: wanted.version}
                log.info("the weights have version %r", wanted.version)
        self._updating = False
        self._publish()
        return self._update == wanted.update

    async def _follow_adapters(self) -> None:
        async with self._following:
            await self._adapters.follow(
                self._desired_state.contents.adapters, self._connections.lora_slots_in_use
            )
        self._publish()

    async def _on_launcher(self, work: Callable[[], None]) -> None:
        await asyncio.get_running_loop().run_in_executor(self._launcher, work)

    def _publish(self) -> None:
        if self._desired_state.contents.paused:
            self._connections.interrupt()
        self._report.describe(self._state(), self._adapters.names, self._released)
        self._signal.set()

    def _state(self) -> mesh_pb2.WorkerState:
        wanted = self._lacking
        if self._draining:
            return mesh_pb2.WORKER_STATE_DRAINING
        if not self._started:
            return mesh_pb2.WORKER_STATE_STARTING
        if self._updating or (wanted and self._staged_for(wanted)):
            return mesh_pb2.WORKER_STATE_UPDATING
        if wanted or self._update == _MIXED:
            return mesh_pb2.WORKER_STATE_STALE
        if self._desired_state.contents.paused:  # before released, so that paused streams go on waiting
            return mesh_pb2.WORKER_STATE_PAUSED
        return mesh_pb2.WORKER_STATE_RELEASED if self._released else mesh_pb2.WORKER_STATE_READY
