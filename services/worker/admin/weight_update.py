"""Where a worker gets new weights from: an admin call's stream, a peer, or a checkpoint that it reads again."""

import asyncio
import logging
from collections.abc import AsyncIterable, Iterable

import grpc

from kvbaton.checkpoint import load_roots
from kvbaton.cluster.desired_state import WeightUpdate
from kvbaton.cluster.fleet_warnings import STALE_HINT
from kvbaton.errors import RequestError
from kvbaton.rpc.server import Mesh
from kvbaton.v1.mesh_pb2 import Peer
from kvbaton.v1.worker_pb2 import ReadWeightsRequest, StageRequest
from kvbaton.v1.worker_pb2_grpc import WorkerStub

from ..protocol.controls import Controls, Gatherer, Staged

log = logging.getLogger(__name__)
STAGED_SECONDS = 600.0  # a staged update that is neither committed nor cancelled is dropped after this long


class UpdateSources:
    """Stages updates: checks new weights and holds them, without changing the model."""

    def __init__(self, controls: Controls, mesh: Mesh, roots: str | None) -> None:
        self.staged: dict[str, Staged] = {}  # by update
        self._controls = controls
        self._mesh = mesh
        self._roots = roots
        self._last_warning = ""

    async def stage(self, messages: AsyncIterable[StageRequest]) -> Staged:
        controls = self._controls
        staged: Staged | None = None
        parts: Gatherer | None = None
        async for message in messages:
            weights = message.weights
            match weights.WhichOneof("source"):
                case "folder":
                    staged = await asyncio.to_thread(self._from_disk, weights.folder)
                case "broadcast":
                    staged = await asyncio.to_thread(
                        controls.stage_broadcast, weights.broadcast, message.rank
                    )
                case "shared":
                    staged = await asyncio.to_thread(controls.stage_shared, weights.shared)
                case "part":
                    parts = parts or controls.stage_parts()
                    await asyncio.to_thread(parts.add, weights.part)
            if message.last and (staged := await asyncio.to_thread(parts.finish) if parts else staged):
                self.staged[message.update] = staged
                asyncio.get_running_loop().call_later(STAGED_SECONDS, self.staged.pop, message.update, None)
                return staged
        raise RequestError(grpc.StatusCode.ABORTED, "the update was cut off")

    async def fetch(self, wanted: WeightUpdate, peers: Iterable[Peer]) -> Staged | None:
        """All weights of an update that was not staged here; None if no peer or folder has them now."""
        reasons = []
        for peer in peers:
            try:
                return await self._from_peer(peer, wanted.update)
            except grpc.aio.AioRpcError as error:
                reasons.append(f"{peer.id}: {error.details()}")
            except RequestError as error:
                reasons.append(f"{peer.id}: {error.message}")
        if wanted.source:
            try:
                staged = await asyncio.to_thread(self._from_disk, wanted.source)
                if staged.identity == wanted.identity:
                    return staged
                reasons.append(f"the files in {wanted.source} have changed")
            except RequestError as error:
                reasons.append(error.message)
        if (
            warning := f"{wanted.version!r} ({'; '.join(reasons) or 'no peer has it'})"
        ) != self._last_warning:
            self._last_warning = warning
            log.warning("taking no requests, for lack of weight version %s; %s", warning, STALE_HINT)
        return None

    def _from_disk(self, source: str) -> Staged:
        if source == load_roots.ORIGINAL:
            return self._controls.stage_folder(None)
        found = load_roots.find_checkpoint(source, self._roots, "folder")
        return self._controls.stage_folder(found.folder, found.source)

    async def _from_peer(self, peer: Peer, update: str) -> Staged:
        parts = self._controls.stage_parts()
        async with self._mesh.channel(peer.address) as channel:
            request = ReadWeightsRequest(update=update)
            async for part in WorkerStub(channel).ReadWeights(request, metadata=self._mesh.metadata):
                await asyncio.to_thread(parts.add, part)
        log.info("copied the weights of %s", peer.id)
        return await asyncio.to_thread(parts.finish)
