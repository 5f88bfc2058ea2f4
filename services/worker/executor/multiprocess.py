"""Shows the ranks of a worker to its leader as one model. The leader does not import torch."""

import asyncio
from collections.abc import Awaitable, Coroutine
from concurrent.futures import Future, ThreadPoolExecutor
from dataclasses import dataclass, replace
from typing import Any, cast

import numpy as np

from kvbaton.checkpoint.checkpoint import Checkpoint
from kvbaton.config.parallel import ParallelSizes
from kvbaton.config.settings import WorkerSettings
from kvbaton.v1.worker_pb2 import UcxPool

from ..engine.loaded_model import LoadedModel
from ..kv_transfer.transport import Link, RankPool
from ..kvcache.allocator import Spans
from ..kvcache.reshard import Cuts
from ..protocol.scheduler_output import Fault, PositionLogprobs, SchedulerOutput
from .controls import MultiprocessControls
from .messages import Handle
from .processes import R, RankProcesses, results
from .rank_worker import RankWorker, Rendezvous


def load_group(settings: WorkerSettings, checkpoint: Checkpoint, thread: ThreadPoolExecutor) -> LoadedModel:
    """Start the ranks and load the model. They are killed when the calling thread ends."""
    ranks = RankProcesses(settings, checkpoint)
    try:
        return load_ranks(settings, ranks, thread)
    except BaseException:
        ranks.close()
        raise


def load_ranks(
    settings: WorkerSettings,
    ranks: RankProcesses,
    thread: ThreadPoolExecutor,
    rendezvous: Rendezvous | None = None,
) -> LoadedModel:
    sizes = ParallelSizes.of(settings)
    infos = results(ranks.submit_all(ranks.everyone, RankWorker.load, rendezvous))
    ranks.watch(settings.peer_timeout)
    all_have_ucx = all(info.ucx for info in infos)
    rank_pools = [
        RankPool(
            _Pool(ranks, rank, info.page_bytes),
            info.slices,
            _Ucx(ranks, rank, info.ucx) if all_have_ucx and info.ucx else None,
            _Host(ranks, rank, info.page_bytes, info.host_path),
        )
        for rank, info in enumerate(infos)
    ]
    # If one rank has fallen back to gRPC, all have, and its report says so.
    model_info = next((info for info in infos if not info.ucx), infos[0]).model_info
    model_info = replace(model_info, host_pages=min(info.model_info.host_pages for info in infos))

    def launch(steps: list[SchedulerOutput]) -> list[_Launched]:
        rows, launched = [[row.size for row in step.rows] for step in steps] if sizes.dp > 1 else [], []
        for dp_rank, step in enumerate(steps):
            own = range(dp_rank * sizes.shards, (dp_rank + 1) * sizes.shards)
            launched.append(ranks.submit_all(own, RankWorker.execute, step, rows))
        everyone = [future for futures in launched for future in futures]
        return [_Launched(everyone, futures[-sizes.tp]) for futures in launched]

    return LoadedModel(
        model_info, launch, thread, rank_pools, MultiprocessControls(ranks, settings.nnodes), ranks.close
    )


class _Launched:
    """A step has ended when it has on every rank. The first TP rank of the last stage has its result."""

    def __init__(self, everyone: list[Future[Any]], sampler: Future[Any]) -> None:
        self._everyone, self._sampler = everyone, sampler

    def wait(self) -> list[int]:
        results(self._everyone)
        return self._sampler.result()[0]

    def logprobs(self) -> list[list[PositionLogprobs]]:
        return self._sampler.result()[1]

    def faults(self) -> list[Fault]:
        return self._sampler.result()[2]


@dataclass(eq=False)
class _Pool:
    ranks: RankProcesses
    rank: int
    page_bytes: int

    def checksums(self, pages: list[int], spans: Spans = None) -> list[int]:
        return self.ranks.submit(self.rank, RankWorker.checksums, pages, spans).result()

    def read(self, pages: list[int], spans: Spans = None) -> bytes:
        return self.ranks.submit(self.rank, RankWorker.read_pages, pages, spans).result()

    def write(self, pages: list[int], data: bytes, spans: Spans = None) -> None:
        self.ranks.submit(self.rank, RankWorker.write_pages, pages, data, spans).result()


@dataclass(eq=False)
class _Host:
    ranks: RankProcesses
    rank: int
    page_bytes: int
    path: str

    def pin(self) -> int:
        return self.ranks.submit(self.rank, RankWorker.pin_host).result()

    def copy(self, pairs: list[tuple[int, int]], *, save: bool) -> None:
        self.ranks.submit(self.rank, RankWorker.copy_host, pairs, save).result()

    def memory(self) -> np.ndarray:
        return np.asarray(np.memmap(self.path, np.uint8, "r+")).reshape(-1, self.page_bytes)


@dataclass(eq=False)
class _Ucx:
    """A rank's UCX agent. No byte of a page passes through the leader."""

    ranks: RankProcesses
    rank: int
    offer: UcxPool

    async def register(self) -> UcxPool:
        self.offer = await _result(self.ranks.submit(self.rank, RankWorker.register_pool))
        return self.offer

    async def deregister(self) -> None:
        await _result(self.ranks.submit(self.rank, RankWorker.deregister_pool))

    async def connect(self, peer: UcxPool) -> Link:
        handle = self.ranks.new_handle()
        await _result(self.ranks.submit(self.rank, RankWorker.connect, handle, peer))
        return _Link(self.ranks, self.rank, handle)


@dataclass(eq=False)
class _Link:
    ranks: RankProcesses
    rank: int
    handle: Handle
    path: str = ""

    async def read(self, room: int, theirs: list[int], ours: list[int], cuts: Cuts = None) -> None:
        self.path = await _result(
            self.ranks.submit(self.rank, RankWorker.read_from_peer, self.handle, room, theirs, ours, cuts)
        )

    def close(self) -> None:
        self.ranks.submit(self.rank, RankWorker.disconnect, self.handle)


def _result(future: Future[Coroutine[Any, Any, R]]) -> Awaitable[R]:
    """The rank has awaited the coroutine, so the future holds its result."""
    return asyncio.wrap_future(cast(Future[R], future))
