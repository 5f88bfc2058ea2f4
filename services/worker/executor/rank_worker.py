"""All that a leader can ask of a rank. A rank holds tensors and no policy.

The leader imports this module to name the methods, so it must not import torch until `load`.
"""

import gc
import logging
import os
import sys
from collections.abc import Set
from dataclasses import replace
from pathlib import Path
from typing import Any, NamedTuple

import msgspec

from kvbaton.checkpoint import load_roots
from kvbaton.checkpoint.checkpoint import Checkpoint
from kvbaton.config.addresses import WILDCARDS, is_loopback
from kvbaton.config.parallel import ParallelSizes, ranks_per_node
from kvbaton.config.settings import WorkerSettings
from kvbaton.observability.telemetry import start_logging
from kvbaton.v1.admin_pb2 import Broadcast, SharedTensors, TensorPart
from kvbaton.v1.worker_pb2 import UcxPool

from ..engine.loaded_model import ModelInfo
from ..kv_transfer.transport import Agent
from ..kvcache.allocator import Spans
from ..kvcache.reshard import Cuts, ShardSlice
from ..protocol.controls import Staged
from ..protocol.scheduler_output import SchedulerOutput
from ..sampling import plugins
from .messages import Handle

log = logging.getLogger(__name__)
_PART_BYTES = 4 << 20


class RankInfo(NamedTuple):
    """What a rank has loaded."""

    model_info: ModelInfo
    page_bytes: int
    slices: list[ShardSlice]
    ucx: UcxPool | None
    host_path: str


class Rendezvous(NamedTuple):
    """Where the ranks of several nodes meet."""

    addresses: list[str]  # by node
    port: int  # of the store, on node 0


class StagedInfo(NamedTuple):
    """What a rank has staged."""

    complete: bool
    identity: str


class RankWorker:
    """One rank's runner and KV pool. `rank_server.py` says which thread runs each method."""

    def __init__(
        self, settings: WorkerSettings, checkpoint: Checkpoint, local_rank: int, store_fd: int
    ) -> None:
        """The settings and the checkpoint are those of its own node."""
        self._settings, self._checkpoint, self._local_rank, self._store_fd = (
            settings,
            checkpoint,
            local_rank,
            store_fd,
        )
        self._rank = settings.node_rank * ranks_per_node(settings) + local_rank
        self._kept: dict[Handle, Any] = {}
        start_logging(f"{settings.id or settings.role} rank {self._rank}", settings.log_level)
        log.info("running as process %d", os.getpid())

    def describe_device(self) -> str:
        """Ranks on different kinds of device would choose different kernels, or different collectives."""
        from ..kernels.device import describe_device, device_of_rank

        return describe_device(device_of_rank(self._settings, self._local_rank))

    def open_store(self, address: str) -> int:
        """Returns its port."""
        from ..distributed.rendezvous import serve_store

        self._store = serve_store(address)
        return self._store.port

    def load(self, rendezvous: Rendezvous | None) -> RankInfo:
        from ..distributed.collectives import Ranks
        from ..distributed.rendezvous import LOOPBACK, file_store, join_store, keep_nccl_on
        from ..kernels.device import device_of_rank, open_device
        from ..startup.load import load

        settings, checkpoint, here = self._settings, self._checkpoint, ranks_per_node(self._settings)
        threads = max(1, (settings.threads or len(os.sched_getaffinity(0))) // here)
        device, spare = device_of_rank(settings, self._local_rank), settings.spare_threads // here
        settings = replace(settings, device=device, threads=threads, spare_threads=spare)
        if rendezvous:
            store = join_store(rendezvous.addresses[0], rendezvous.port)
            address = rendezvous.addresses[settings.node_rank]
            if settings.host in WILDCARDS:  # for UCX
                settings = replace(settings, advertise_host=settings.advertise_host or address)
        else:
            store, address = file_store(self._store_fd, here), LOOPBACK
        # A process has one interface for NCCL, and a trainer's broadcast must reach the worker by it too.
        if rendezvous or is_loopback(settings.host):
            keep_nccl_on(address)
        ranks = Ranks(ParallelSizes.of(settings), self._rank)
        ranks.init_groups(store, open_device(settings), address)
        plugins.load()
        model_info, self._runner, (self._pool, slices, self._agent, self._host) = load(
            settings, checkpoint, ranks
        )
        self._controls = self._runner.controls
        gc.freeze()
        sys.setswitchinterval(0.0005)
        offer = self._agent.offer if self._agent else None
        return RankInfo(model_info, self._pool.page_bytes, slices, offer, self._runner.host.path)

    def execute(self, step: SchedulerOutput, beside: list[list[int]]) -> Any:
        """Launch a step, whose grammars and plug-ins are handles. The leader gets its result once it has run."""
        for index, request in enumerate(step.new_requests):
            held = {
                name: self._kept[each]
                for name in ("grammar", "processor")
                if (each := getattr(request.sampling, name))
            }
            step.new_requests[index] = request._replace(
                sampling=msgspec.structs.replace(request.sampling, **held)
            )
        step.mask_requests = [each._replace(grammar=self._kept[each.grammar]) for each in step.mask_requests]
        return self._runner.launch(step, beside)

    def ping(self) -> None:
        """Shows that the process is alive."""

    def drop(self, name: str) -> None:
        self._kept.pop(Handle(name), None)

    # Sampling and admin calls, as in protocol/controls.py.

    def compile_grammar(
        self, handle: Handle, grammar: str, end_token_ids: list[int], prefix: tuple[int, ...]
    ) -> None:
        self._kept[handle] = self._controls.compile_grammar(grammar, end_token_ids, prefix)

    def make_processor(self, handle: Handle, name: str, parameters: dict[str, Any]) -> None:
        self._kept[handle] = self._controls.make_processor(name, parameters)

    def load_adapter(self, slot: int, folder: Path, source: str) -> str:
        """Returns a digest of the files."""
        if self._settings.node_rank:
            folder = load_roots.find(
                source, self._settings.load_roots, load_roots.ADAPTER_FILES, "source"
            ).folder
        self._controls.load_adapter(slot, folder)
        return load_roots.adapter_identity("", folder)

    def set_released(self, tags: Set[str]) -> None:
        self._controls.set_released(tags)

    def stage_folder(self, handle: Handle, folder: Path | None, source: str) -> StagedInfo:
        if folder and self._settings.node_rank:
            folder = load_roots.find_checkpoint(source, self._settings.load_roots, "folder").folder
        return self._keep_staged(handle, self._controls.stage_folder(folder))

    def stage_shared(self, handle: Handle, shared: SharedTensors) -> StagedInfo:
        return self._keep_staged(handle, self._controls.stage_shared(shared))

    def begin_parts(self, handle: Handle) -> None:
        self._kept[handle] = self._controls.stage_parts()

    def add_part(self, handle: Handle, part: TensorPart) -> None:
        self._kept[handle].add(part)

    def finish_parts(self, handle: Handle, parts: Handle) -> StagedInfo:
        return self._keep_staged(handle, self._kept[parts].finish())

    def apply(self, staged: Handle) -> None:
        self._controls.apply(self._kept[staged])

    def weight_names(self) -> dict[str, str]:
        return self._controls.weight_names()

    def open_shard(self, handle: Handle, name: str) -> None:
        """Read it with `next_part`. Between nodes, a ping could wait too long behind a shard in one piece."""
        data = self._controls.weight_shard(name)
        self._kept[handle] = (
            TensorPart(data=data[start : start + _PART_BYTES]) for start in range(0, len(data), _PART_BYTES)
        )

    def join_shards(self, handle: Handle, name: str, shards: list[bytes]) -> None:
        """Read the whole tensor with `next_part`."""
        self._kept[handle] = self._controls.join_shards(name, shards)

    def receive_broadcast(self, handle: Handle, broadcast: Broadcast, rank: int) -> None:
        """Read the tensors with `next_part`."""
        self._kept[handle] = self._controls.relay_broadcast(broadcast, rank)

    def next_part(self, handle: Handle) -> TensorPart | None:
        return next(self._kept[handle], None)

    def _keep_staged(self, handle: Handle, staged: Staged) -> StagedInfo:
        self._kept[handle] = staged
        return StagedInfo(staged.complete, staged.identity)

    # KV transfer, as in kv_transfer/transport.py.

    def checksums(self, pages: list[int], spans: Spans) -> list[int]:
        return self._pool.checksums(pages, spans)

    def read_pages(self, pages: list[int], spans: Spans) -> bytes:
        return self._pool.read(pages, spans)

    def write_pages(self, pages: list[int], data: bytes, spans: Spans) -> None:
        self._pool.write(pages, data, spans)

    def pin_host(self) -> int:
        return self._host.pin()

    def copy_host(self, pairs: list[tuple[int, int]], save: bool) -> None:
        self._host.copy(pairs, save=save)

    async def register_pool(self) -> UcxPool:
        return await self._ucx.register()

    async def deregister_pool(self) -> None:
        await self._ucx.deregister()

    async def connect(self, link: Handle, peer: UcxPool) -> None:
        self._kept[link] = await self._ucx.connect(peer)

    async def read_from_peer(
        self, link: Handle, room: int, theirs: list[int], ours: list[int], cuts: Cuts
    ) -> str:
        """Returns the path that carried the bytes."""
        await self._kept[link].read(room, theirs, ours, cuts)
        return self._kept[link].path

    async def disconnect(self, link: Handle) -> None:
        self._kept[link].close()

    @property
    def _ucx(self) -> Agent:
        assert self._agent
        return self._agent
