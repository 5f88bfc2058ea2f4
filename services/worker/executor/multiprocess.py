"""Shows the ranks of a worker to its leader as one model. The leader does not import torch."""

import asyncio
from concurrent.futures import Future, ThreadPoolExecutor
from dataclasses import replace
from typing import Any

from kvbaton.checkpoint.checkpoint import Checkpoint
from kvbaton.config.parallel import ParallelSizes
from kvbaton.config.settings import WorkerSettings
from kvbaton.v1.worker_pb2 import UcxPool

from ..engine.loaded_model import LoadedModel
from ..kv_transfer.transport import Link, RankPool
from ..kvcache.allocator import Spans
from ..kvcache.reshard import Cuts
from ..protocol.scheduler_output import Fault, PositionLogprobs, SchedulerOutput
from .calls import Held, Where
from .controls import GroupControls
from .processes import Processes, results


def load_group(settings: WorkerSettings, checkpoint: Checkpoint, thread: ThreadPoolExecutor) -> LoadedModel:
    """The ranks last no longer than the calling thread."""
    sizes = ParallelSizes.of(settings)
    processes = Processes(sizes.ranks)
    try:
        loaded = processes.call(processes.everyone, Where.LAUNCHER, None, "load", settings, checkpoint)
        processes.watch(settings.peer_timeout)
    except BaseException:
        processes.close()
        raise
    ranks = [_Rank(processes, rank) for rank in processes.everyone]
    all_have_ucx = all(offer for *_, offer in loaded)
    rank_pools = [
        RankPool(_Pool(rank, page_bytes), slices, _Ucx(rank, offer) if all_have_ucx else None)
        for rank, (_, page_bytes, slices, offer) in zip(ranks, loaded, strict=True)
    ]
    model_info = next((each[0] for each in loaded if not each[3]), loaded[0][0])
    model_info = replace(model_info, host_pages=min(each[0].host_pages for each in loaded))

    def launch(steps: list[SchedulerOutput]) -> list[_Launched]:
        rows, launched = [[row.size for row in step.rows] for step in steps] if sizes.dp > 1 else [], []
        for replica, step in enumerate(steps):
            own = range(replica * sizes.shards, (replica + 1) * sizes.shards)
            launched.append(processes.send(own, Where.STEP, None, "runner.launch", step, rows))
        everyone = [future for futures in launched for future in futures]
        return [_Launched(everyone, futures[-sizes.tp]) for futures in launched]

    return LoadedModel(model_info, launch, thread, rank_pools, GroupControls(processes), processes.close)


class _Launched:
    """A step has ended when it has on every rank. The first column of the last stage has its result."""

    def __init__(self, everyone: list[Future[Any]], sampler: Future[Any]) -> None:
        self._everyone, self._sampler = everyone, sampler

    def wait(self) -> list[int]:
        results(self._everyone)
        return self._sampler.result()[0]

    def scores(self) -> list[list[PositionLogprobs]]:
        return self._sampler.result()[1]

    def faults(self) -> list[Fault]:
        return self._sampler.result()[2]


class _Rank:
    def __init__(self, processes: Processes, rank: int) -> None:
        self._processes, self._rank = processes, [rank]

    def call(self, method: str, *arguments: Any) -> Any:
        return self._processes.call(self._rank, Where.BESIDE, None, method, *arguments)[0]

    def on_loop(self, target: Held | None, method: str, *arguments: Any) -> Future[Any]:
        return self._processes.send(self._rank, Where.LOOP, target, method, *arguments)[0]

    async def make(self, method: str, *arguments: Any) -> Held:
        held, (done,) = self._processes.make(self._rank, Where.LOOP, None, method, *arguments)
        await asyncio.wrap_future(done)
        return held


class _Pool:
    def __init__(self, rank: _Rank, page_bytes: int) -> None:
        self._rank, self.page_bytes = rank, page_bytes

    def checksums(self, pages: list[int], spans: Spans = None) -> list[int]:
        return self._rank.call("rank_pool.pool.checksums", pages, spans)

    def read(self, pages: list[int], spans: Spans = None) -> bytes:
        return self._rank.call("rank_pool.pool.read", pages, spans)

    def write(self, pages: list[int], data: bytes, spans: Spans = None) -> None:
        self._rank.call("rank_pool.pool.write", pages, data, spans)


class _Ucx:
    """No byte of a page passes through the leader."""

    def __init__(self, rank: _Rank, offer: UcxPool) -> None:
        self._rank, self.offer = rank, offer

    async def register(self) -> UcxPool:
        self.offer = await asyncio.wrap_future(self._rank.on_loop(None, "rank_pool.ucx.register"))
        return self.offer

    async def deregister(self) -> None:
        await asyncio.wrap_future(self._rank.on_loop(None, "rank_pool.ucx.deregister"))

    async def connect(self, peer: UcxPool) -> Link:
        return _Link(self._rank, await self._rank.make("rank_pool.ucx.connect", peer))


class _Link:
    def __init__(self, rank: _Rank, link: Held) -> None:
        self._rank, self._link, self.path = rank, link, ""

    async def read(self, room: int, theirs: list[int], ours: list[int], cuts: Cuts = None) -> None:
        await asyncio.wrap_future(self._rank.on_loop(self._link, "read", room, theirs, ours, cuts))
        self.path = self.path or await asyncio.wrap_future(
            self._rank.on_loop(None, "take", self._link, "path")
        )

    def close(self) -> None:
        self._rank.on_loop(self._link, "close")
