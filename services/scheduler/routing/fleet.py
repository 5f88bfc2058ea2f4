"""The scheduler's view of the workers: how busy each is, and which prefixes it probably has."""

import math
from bisect import bisect_left
from collections import OrderedDict
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from itertools import islice
from typing import NamedTuple

from kvbaton.cluster.fingerprint import UPDATE, group_id
from kvbaton.cluster.prefix_hash import BLOCK_TOKENS, DISK, HOST, PEER
from kvbaton.v1.mesh_pb2 import (
    ROLE_PREFILL,
    WORKER_STATE_PAUSED,
    WORKER_STATE_READY,
    WORKER_STATE_UPDATING,
    Member,
)

HOLDERS = 4  # the most workers that are considered for having one prefix cached
_RETURNING = (WORKER_STATE_PAUSED, WORKER_STATE_UPDATING)
_UNREPORTED_COSTS = {HOST: 0.1, DISK: 1.0, PEER: 1.0}


class RequestLoad(NamedTuple):
    """What one placement adds to a worker."""

    requests: int = 0
    prefill_tokens: int = 0
    kv_tokens: int = 0


@dataclass(slots=True)
class Visit:
    """One sequence's stay on one worker, which is why the scheduler thinks that the worker has its blocks."""

    computed: bool = False  # the blocks are there, and not only on their way
    ended: float = math.inf


class WorkerView:
    """One worker. Its load is what this scheduler has placed on it, or what its last heartbeat showed if more.

    The first is exact at once. The second covers other scheduler replicas, and sequences that grew.
    """

    def __init__(self, member: Member, pool: "WorkerPool") -> None:
        self.member = member
        self.pool = pool
        self.incarnation = member.peer.incarnation
        self.pair = member.peer.id.rpartition("/")[0]  # `kvbaton pair` names its workers NAME/role
        self.capacity = member.pages * member.page_size
        self.max_length = member.max_length
        self.max_running = member.max_running
        self.reserve_tokens = member.reserve_tokens
        self._hybrid = member.hybrid if member.hybrid.ByteSize() else None
        self.requests = self.prefill_tokens = self.kv_tokens = 0
        self.last_placed = 0
        # By tier: the time to load a token, as a share of the time to compute it.
        self.costs = _UNREPORTED_COSTS
        # Each with its latest visit, the least recently used first.
        self.blocks: OrderedDict[int, Visit] = OrderedDict()
        self._own = RequestLoad()

    def report(self, member: Member) -> None:
        if member.load.flushes != self.member.load.flushes:
            self.forget(keep=0)
        self.member, load = member, member.load
        self.max_length = min(member.max_length, self.capacity - load.pages_quarantined * member.page_size)
        self.requests = max(self._own.requests, load.running + load.waiting)
        self.prefill_tokens = max(self._own.prefill_tokens, load.prefill_tokens)
        self.kv_tokens = max(self._own.kv_tokens, load.kv_tokens)
        self.costs = _UNREPORTED_COSTS | {tier.name: tier.cost for tier in load.tiers if tier.cost > 0}

    def charge(self, demand: RequestLoad, sign: int = 1) -> None:
        self._own = RequestLoad(*(have + sign * more for have, more in zip(self._own, demand, strict=True)))
        self.requests += sign * demand.requests
        self.prefill_tokens += sign * demand.prefill_tokens
        self.kv_tokens += sign * demand.kv_tokens

    def kv_tokens_for(self, length: int, uncached: int, new_tokens: int) -> int:
        """How much of `capacity` a sequence takes, with the tokens reserved for its growth."""
        reserve, hybrid = min(self.reserve_tokens, new_tokens - 1), self._hybrid
        if hybrid is None:
            return uncached + reserve
        page = self.member.page_size
        own = hybrid.window_groups * min(length + reserve, hybrid.window + page) + hybrid.state_pages * page
        return own if hybrid.only else own + uncached + reserve

    def estimate(self, blocks: Sequence[int]) -> tuple[int, Visit | None]:
        """The leading tokens that placements have left in its pool, and the visit that left the last of them."""
        if not blocks or blocks[0] not in self.blocks:
            return 0, None
        depth = bisect_left(blocks, True, key=lambda block: block not in self.blocks)
        return depth * BLOCK_TOKENS, self.blocks[blocks[depth - 1]]

    def remember(self, blocks: Sequence[int], visit: Visit) -> None:
        """Mirror the worker's own cache: last block first, so that a prefix outlives what follows it."""
        if not self.member.prefix_cache:
            return
        mine, holders = self.blocks, self.pool.holders
        for block in reversed(blocks):
            if block in mine:
                mine.move_to_end(block)
            else:
                holders.setdefault(block, []).append(self)
            mine[block] = visit
        self.forget(keep=self.capacity // BLOCK_TOKENS)

    def forget(self, keep: int) -> None:
        holders = self.pool.holders
        for _ in range(len(self.blocks) - keep):
            block = self.blocks.popitem(last=False)[0]
            holders[block].remove(self)
            if not holders[block]:
                del holders[block]


@dataclass(eq=False)
class WorkerPool:
    """Workers of one fingerprint that do one job."""

    workers: dict[str, WorkerView] = field(default_factory=dict)  # in any state, by incarnation
    ready: list[WorkerView] = field(default_factory=list)
    holders: dict[int, list[WorkerView]] = field(default_factory=dict)  # by block
    paired: dict[str, WorkerView] = field(default_factory=dict)  # ready ones, by the name of their pair
    returning: set[WorkerView] = field(default_factory=set)  # paused or updating: requests wait for them

    def set_ready(self, worker: WorkerView, ready: bool) -> None:
        (self.ready.append if ready else self.ready.remove)(worker)
        if ready and worker.pair:
            self.paired[worker.pair] = worker
        elif self.paired.get(worker.pair) is worker:
            del self.paired[worker.pair]

    def best_holders(self, blocks: Sequence[int]) -> list[WorkerView]:
        """Some workers, in any state, that have the longest prefix that any has by the estimates."""
        depth = bisect_left(blocks, True, key=lambda block: block not in self.holders)
        holders = reversed(self.holders[blocks[depth - 1]]) if depth else ()
        return list(islice(holders, HOLDERS))


@dataclass(eq=False)
class Group:
    """Workers of one fingerprint. Only they can be paired."""

    id: str
    fingerprint: dict[str, str]
    prefill: WorkerPool = field(default_factory=WorkerPool)
    generating: WorkerPool = field(default_factory=WorkerPool)  # decode and unified workers
    size: int = 0


class Fleet:
    """All known workers, grouped by fingerprint."""

    def __init__(self) -> None:
        self.workers: dict[str, WorkerView] = {}  # by incarnation
        self._groups: dict[str, Group] = {}

    def update(self, member: Member) -> None:
        worker = self.workers.get(member.peer.incarnation)
        if worker and member.beat < worker.member.beat:  # another KV store replica was quicker
            return
        if worker and member.fingerprint.get(UPDATE) != worker.member.fingerprint.get(UPDATE):
            self.remove(worker.incarnation)
            worker = None
        if worker is None:
            name = group_id(member.fingerprint)
            group = self._groups.setdefault(name, Group(name, dict(member.fingerprint)))
            group.size += 1
            worker = WorkerView(member, group.prefill if member.role == ROLE_PREFILL else group.generating)
            self.workers[worker.incarnation] = worker.pool.workers[worker.incarnation] = worker
            was_ready = False
        else:
            was_ready = worker.member.state == WORKER_STATE_READY
        worker.report(member)
        if was_ready != (member.state == WORKER_STATE_READY):
            worker.pool.set_ready(worker, not was_ready)
        (worker.pool.returning.add if member.state in _RETURNING else worker.pool.returning.discard)(worker)

    def remove(self, incarnation: str) -> None:
        worker = self.workers.pop(incarnation)
        del worker.pool.workers[incarnation]
        worker.forget(keep=0)
        if worker.member.state == WORKER_STATE_READY:
            worker.pool.set_ready(worker, False)
        worker.pool.returning.discard(worker)
        group = self._groups[group_id(worker.member.fingerprint)]
        group.size -= 1
        if not group.size:
            del self._groups[group.id]

    def groups(self, model: Mapping[str, str], pinned: str = "", *, strictly: bool = False) -> list[Group]:
        """The groups that serve this model; with `pinned`, only the group with that id.

        If that group has no ready worker, groups with other versions of its weights count too, unless `strictly`.
        """
        own = self._groups.get(pinned)
        if strictly or (own and (own.prefill.ready or own.generating.ready)):
            return [own] if own else []
        lineage = pinned.partition("/")[0]
        return [
            group
            for group in self._groups.values()
            if group.id.startswith(lineage) and model.items() <= group.fingerprint.items()
        ]
