"""Replaces the weights that a worker serves, and lets peers and operators read them."""

import asyncio
import logging
from collections.abc import AsyncGenerator, Callable

import grpc

from kvbaton.cluster.desired_state import WeightUpdate
from kvbaton.cluster.fingerprint import UPDATE, VERSION
from kvbaton.errors import RequestError
from kvbaton.v1.admin_pb2 import TensorPart
from kvbaton.v1.mesh_pb2 import Peer

from ..engine.loaded_model import LoadedModel
from ..kv_tiers.tiers import Tiers
from ..protocol.controls import Staged
from ..server.connections import Connections
from ..server.heartbeat import Heartbeat
from .states import WEIGHTS, WeightEvent, WeightState
from .weight_update import UpdateSources

log = logging.getLogger(__name__)
_NO_UPDATE = (
    "0-mixed"  # in the fingerprint while the weights are of no version, so that it matches no healthy peer's
)


class ServedWeights:
    """Runs the `WEIGHTS` state machine, and writes the fingerprint's update and version."""

    def __init__(
        self,
        model: LoadedModel,
        sources: UpdateSources,
        heartbeat: Heartbeat,
        connections: Connections,
        tiers: Tiers,
        tensors: asyncio.Lock,
    ) -> None:
        """`tensors` is held by whatever reads or writes weights outside a step."""
        self.state, self.sources = WeightState.WHOLE, sources
        self.updated_peers: list[Peer] = []  # those that have the newest weights
        self.failures: dict[str, str] = {}  # why an update could not be written
        self.on_change: Callable[[], None] = lambda: None
        self._model, self._heartbeat, self._connections = model, heartbeat, connections
        self._tiers, self._tensors = tiers, tensors

    @property
    def update(self) -> str:
        """The update that they come from; empty for the checkpoint's own."""
        return self._heartbeat.fingerprint[UPDATE]

    def staged_for(self, wanted: WeightUpdate) -> Staged | None:
        """A partial update counts only on top of the weights that it was made for."""
        staged = self.sources.staged.get(wanted.update)
        return staged if staged and (staged.complete or wanted.previous == self.update) else None

    async def update_to(self, wanted: WeightUpdate) -> bool:
        """Returns False if the weights could not be found or written."""
        staged = self.staged_for(wanted) or await self.sources.fetch(wanted, self.updated_peers)
        self.sources.staged.pop(wanted.update, None)
        if staged is None:
            return False
        self._on("staged")
        await self._connections.changed.until(lambda: self._connections.idle)
        async with self._tensors:
            self.state = WEIGHTS[self.state, "idle"]  # the reported state stays the same
            self._heartbeat.fingerprint[UPDATE] = _NO_UPDATE
            self._tiers.set_weights(self._heartbeat.fingerprint)
            try:
                await asyncio.wrap_future(self._model.thread.submit(self._model.controls.apply, staged))
            except Exception as error:  # whatever a file or a device raises
                self.failures = {wanted.update: f"writing the weights failed: {error}"}
                log.error("writing weight version %r failed: %s", wanted.version, error)
                self._on("failed")
                return False
            self._heartbeat.fingerprint |= {UPDATE: wanted.update, VERSION: wanted.version}
            self._tiers.set_weights(self._heartbeat.fingerprint)
            log.info("the weights have version %r", wanted.version)
            self._on("written")
            return True

    async def read(self, name: str, update: str) -> AsyncGenerator[TensorPart, None]:
        """A slow reader does not hold up an update. Its read fails instead."""
        update, parts = update or self.update, self._model.controls.read_weights(name or None)
        while True:
            async with self._tensors:
                if self.update == _NO_UPDATE or update != self.update:
                    raise RequestError(
                        grpc.StatusCode.ABORTED, "its weights are not those that were asked for"
                    )
                part = await asyncio.to_thread(next, parts, None)
            if part is None:
                return
            yield part

    def _on(self, event: WeightEvent) -> None:
        self.state = WEIGHTS[self.state, event]
        self.on_change()
