"""Brings a worker to the desired state, and reports the state that this leaves it in."""

import asyncio
from typing import NoReturn

import grpc

from kvbaton.cluster.desired_state import DesiredStateClient, WeightUpdate
from kvbaton.errors import RequestError
from kvbaton.rpc.lifecycle import Signal
from kvbaton.v1.worker_pb2 import SyncRequest

from ..kv_tiers.tiers import Tiers
from ..lora.registry import LoraRegistry
from ..server.connections import Connections
from ..server.heartbeat import Heartbeat
from .memory import MemoryControl
from .served_weights import ServedWeights
from .states import PHASES, Phase, WeightState, reported_state

RETRY_SECONDS = 1.0
ADAPTER_RETRY_SECONDS = 30.0


class Reconciler:
    """Follows the desired adapters, weights and pause, and runs the `PHASES` state machine."""

    def __init__(
        self,
        desired: DesiredStateClient,
        heartbeat: Heartbeat,
        connections: Connections,
        adapters: LoraRegistry,
        weights: ServedWeights,
        memory: MemoryControl,
        tiers: Tiers,
    ) -> None:
        self.weights, self.memory, self.tiers = weights, memory, tiers
        self._desired, self._adapters = desired, adapters
        self._heartbeat, self._connections = heartbeat, connections
        self._phase = Phase.STARTING
        self._loading_adapters = asyncio.Lock()
        self._changed = Signal()
        desired.on_change = weights.on_change = memory.on_change = self._publish

    async def start(self) -> None:
        """Catch up with the adapters. Weights may take longer: until it has them, the worker is stale."""
        await self._changed.until(lambda: self._desired.known)
        await self._sync_adapters()
        self._phase = PHASES[self._phase, "caught up"]
        self._publish()

    def drain(self) -> None:
        self._phase = PHASES[self._phase, "drain"]
        self._publish()

    async def sync(self, request: SyncRequest) -> None:
        """Read the desired state now, and return once the worker has what the request names."""
        weights, connections = self.weights, self._connections
        weights.sources.staged.pop(request.discard, None)
        desired = await self._desired.refresh()
        self._adapters.errors.pop(request.adapter, None)
        await self._sync_adapters()
        if error := self._adapters.errors.get(request.adapter):
            raise error
        if desired.paused:
            await connections.changed.until(
                lambda: not any(each.in_flight or each.aside for each in connections.schedulers)
            )
        if update := request.update:
            await self._changed.until(lambda: update in weights.failures or self._weights_settled)
            if update in weights.failures:
                raise RequestError(grpc.StatusCode.INTERNAL, weights.failures[update])

    async def follow_adapters(self) -> NoReturn:
        def changed() -> bool:
            return self._desired.contents is not followed

        while True:
            followed = self._desired.contents
            await self._sync_adapters()
            if not await self._changed.until(changed, ADAPTER_RETRY_SECONDS):
                self._adapters.errors.clear()

    async def follow_weights(self) -> NoReturn:
        while True:
            await self._changed.until(lambda: self._missing_update and self._phase is not Phase.DRAINING)
            if (wanted := self._missing_update) and not await self.weights.update_to(wanted):
                await self._changed.until(lambda: self._missing_update != wanted, RETRY_SECONDS)

    @property
    def _missing_update(self) -> WeightUpdate | None:
        wanted = self._desired.contents.update_for(self._heartbeat.fingerprint)
        return wanted if wanted and wanted.update != self.weights.update else None

    @property
    def _weights_settled(self) -> bool:
        return self._phase is Phase.DRAINING or not (self._missing_update or self.weights.state.changing)

    async def _sync_adapters(self) -> None:
        async with self._loading_adapters:
            await self._adapters.follow(self._desired.contents.adapters, self._connections.lora_slots_in_use)
        self._publish()

    def _publish(self) -> None:
        if paused := self._desired.contents.paused:
            self._connections.interrupt()
        wanted = self._missing_update
        state = reported_state(
            self._phase,
            self.weights.state,
            outdated=bool(wanted),
            staged=bool(wanted and self.weights.staged_for(wanted)),
            paused=paused,
            released=bool(self.memory.released),
        )
        settled = self._desired.known and not wanted and self.weights.state is WeightState.WHOLE
        self.tiers.set_settled(settled)
        self._heartbeat.describe(state, self._adapters.names, self.memory.released)
        self._changed.set()
