"""Who has how much of a sequence's prefix, and what it costs to load. Plain policy.

The KV store's index knows what workers hold and have evicted, but a moment late and only to 256 tokens. The
scheduler's estimates from its own placements know the latest requests at once, to 64 tokens, but not the evictions.
"""

from collections.abc import Container, Mapping, Sequence
from dataclasses import dataclass
from functools import cached_property
from itertools import chain, islice
from typing import NamedTuple

from kvbaton.cluster.prefix_hash import BLOCK_TOKENS, DISK, HOST, INDEX_TOKENS, PEER
from kvbaton.v1.mesh_pb2 import WORKER_STATE_DRAINING, WORKER_STATE_READY

from .fleet import HOLDERS, Group, WorkerPool, WorkerView

LAG_SECONDS = 0.75  # by then, the index has heard of what a request left on a worker
_LENDING = (WORKER_STATE_READY, WORKER_STATE_DRAINING)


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
        pool, host, disk = listed or _NOTHING
        if visit.ended > answer.asked - LAG_SECONDS or worker.incarnation not in answer.covers:
            return Reach(max(pool, estimate), max(host, estimate), max(disk, estimate))
        # The index decides. Where it agrees with the estimate, the blocks after the last indexed one count too.
        whole = estimate - estimate % INDEX_TOKENS
        if listed is None:
            pool = host = disk = min(whole, answer.others)
        return Reach(
            estimate if pool == whole else pool,
            estimate if host == whole else host,
            estimate if disk == whole else disk,
        )

    def longest_hit(self, worker: WorkerView, reach: Reach) -> int:
        """The most that it may have in its pool and host memory, since blocks are coarser than pages."""
        coarse = reach.host > worker.estimate(self._blocks)[0]
        return reach.host and reach.host + (INDEX_TOKENS if coarse else BLOCK_TOKENS) - 1

    def holders(self, pool: WorkerPool) -> list[WorkerView]:
        """A few ready workers of a pool that may have the longest prefix."""
        return [each for each in self._holders[pool] if each.member.state == WORKER_STATE_READY]

    def spared(self, worker: WorkerView, reach: Reach, *, peers: bool) -> int:
        """The compute that a worker saves, in tokens. Each token comes from the quickest place that has it."""
        costs = worker.costs
        offers = [(costs[HOST], reach.host), (costs[DISK], reach.disk)] if reach.disk > reach.pool else []
        if peers and costs[PEER] < 1 and self._sources and (best := self._sources[0]).reach.host > reach.host:
            from_host = costs[PEER] + best.worker.costs[HOST]
            offers += [(costs[PEER], best.reach.pool), (from_host, best.reach.host)]
        if not offers:
            return reach.pool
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
    def _holders(self) -> dict[WorkerPool, list[WorkerView]]:
        """For each role, a few that are deepest by the index, and then by the estimates. None is to be avoided."""
        holders, names = {}, self._answer.holders if self._answer else ()
        for pool in (self._group.generating, self._group.prefill):
            listed = islice(filter(self._lends, filter(None, map(pool.workers.get, names))), HOLDERS)
            holders[pool] = list(
                dict.fromkeys((*listed, *filter(self._lends, pool.best_holders(self._blocks))))
            )
        return holders

    @cached_property
    def _sources(self) -> list[Source]:
        """The longest prefix first; then the most of it in the pool, and then the least busy worker."""
        sources = [Source(each, self.reach(each, computed=True)) for each in chain(*self._holders.values())]
        return sorted(sources, key=lambda each: (-each.reach.host, -each.reach.pool, each.worker.requests))

    def _lends(self, worker: WorkerView) -> bool:
        return worker.member.state in _LENDING and worker.incarnation not in self._avoid
