"""Who has how much of a sequence's prefix, and what it costs to load. Plain policy.

The KV store's index knows what workers hold and have evicted, but a moment late and only to 256 tokens. The
scheduler's estimates from its own placements know the latest requests at once, to 64 tokens, but not the evictions.
"""

from collections.abc import Container, Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from functools import cached_property
from itertools import islice
from typing import NamedTuple

from kvbaton.cluster.prefix_hash import BLOCK_TOKENS, DISK, HOST, INDEX_TOKENS, PEER
from kvbaton.v1.mesh_pb2 import WORKER_STATE_DRAINING, WORKER_STATE_PAUSED, WORKER_STATE_READY

from .fleet import HOLDERS, Group, WorkerPool, WorkerView

LAG_SECONDS = 0.75  # by then, the index has heard of what a request left on a worker
_LENDING = (WORKER_STATE_READY, WORKER_STATE_DRAINING, WORKER_STATE_PAUSED)


class Reach(NamedTuple):
    """The leading tokens that a worker has: in its pool, with its host memory too, and with its disk too."""

    pool: int = 0
    host: int = 0
    disk: int = 0


_NOTHING = Reach()


@dataclass(frozen=True, slots=True)
class IndexAnswer:
    """What the index knew about one sequence."""

    asked: float
    holders: Mapping[str, Reach]  # by incarnation, deepest first
    others: int  # no other worker had more tokens than this
    covers: Container[str]  # the incarnations whose events it had; others may hold more than it says


class Source(NamedTuple):
    """A worker from whose pool or host memory another can read a prefix."""

    worker: WorkerView
    reach: Reach


class Prefix:
    """One sequence's prefix in one group, at the moment of a placement."""

    def __init__(
        self, blocks: Sequence[int], answer: IndexAnswer | None, group: Group, avoid: Container[str]
    ) -> None:
        self._blocks = blocks
        self._answer = answer
        self._group = group
        self._avoid = avoid

    def reach(self, worker: WorkerView, *, computed: bool = False) -> Reach:
        """What it will have when the sequence's turn comes, or with `computed`, what it has now."""
        answer = self._answer
        listed = answer.holders.get(worker.incarnation) if answer else None
        estimate, visit = worker.estimate(self._blocks)
        if visit is None or (computed and not visit.computed):
            return listed or _NOTHING
        if answer is None:
            return Reach(estimate, estimate, estimate)
        if visit.ended > answer.asked - LAG_SECONDS or worker.incarnation not in answer.covers:
            return Reach(*(max(tokens, estimate) for tokens in listed or _NOTHING))
        # The index decides. Where it agrees with the estimate, the blocks after the last indexed one count too.
        whole = estimate - estimate % INDEX_TOKENS
        indexed = listed or Reach(*[min(whole, answer.others)] * 3)
        return Reach(*(estimate if tokens == whole else tokens for tokens in indexed))

    def longest_hit(self, worker: WorkerView, reach: Reach) -> int:
        """The most that it may have in its pool and host memory, since blocks are coarser than pages."""
        coarse = reach.host > worker.estimate(self._blocks)[0]
        return reach.host and reach.host + (INDEX_TOKENS if coarse else BLOCK_TOKENS) - 1

    def holders(self, pool: WorkerPool) -> list[WorkerView]:
        """A few ready workers of a pool that may have the longest prefix."""
        listed = (each for each in self._listed(pool) if each.member.state == WORKER_STATE_READY)
        estimated = (
            each for each in pool.best_holders(self._blocks) if each.member.state == WORKER_STATE_READY
        )
        return [*islice(listed, HOLDERS), *estimated]

    def spared(self, worker: WorkerView, reach: Reach, *, peers: bool) -> int:
        """The compute that a worker saves, in tokens. Each token comes from the quickest place that has it."""
        costs = worker.costs
        offers = [(costs[HOST], reach.host), (costs[DISK], reach.disk)]
        if peers and costs[PEER] < 1 and self._sources and (best := self._sources[0]).reach.host > reach.host:
            offers += [
                (costs[PEER], best.reach.pool),
                (costs[PEER] + best.worker.costs[HOST], best.reach.host),
            ]
        covered = spared = reach.pool
        for cost, end in sorted(offers):
            if cost < 1 and end > covered:
                covered, spared = end, spared + round((end - covered) * (1 - cost))
        return spared

    def source(self, reader: WorkerView, reach: Reach) -> Source | None:
        """The worker with the longest prefix, if the reader lacks some of that. The reader decides whether to read."""
        own = reach.disk if reader.costs[DISK] <= reader.costs[PEER] else reach.host
        return max(
            (each for each in self._sources if each.reach.host > own and each.worker is not reader),
            # Within a pair, pages move by cuda_ipc.
            key=lambda each: (each.reach.host, bool(reader.pair) and each.worker.pair == reader.pair),
            default=None,
        )

    @cached_property
    def _sources(self) -> list[Source]:
        """The longest prefix first; then the most of it in the pool, and then the least busy worker."""
        workers = dict.fromkeys(
            worker
            for pool in (self._group.generating, self._group.prefill)
            for worker in (
                *islice(self._lenders(self._listed(pool)), HOLDERS),
                *self._lenders(pool.best_holders(self._blocks)),
            )
        )
        sources = [Source(worker, self.reach(worker, computed=True)) for worker in workers]
        return sorted(sources, key=lambda each: (-each.reach.host, -each.reach.pool, each.worker.requests))

    def _lenders(self, workers: Iterable[WorkerView]) -> Iterator[WorkerView]:
        return (
            each for each in workers if each.member.state in _LENDING and each.incarnation not in self._avoid
        )

    def _listed(self, pool: WorkerPool) -> Iterator[WorkerView]:
        return filter(None, map(pool.workers.get, self._answer.holders if self._answer else ()))
