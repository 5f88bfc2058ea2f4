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
from kvbaton.cluster.roles import pair_of
from kvbaton.cluster.step_costs import decode_costs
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
    streams: int = 0
    stream_tokens: int = 0
    hurried: int = 0  # streams that need steps well below the TPOT target, to make up for their handoffs


class Prompt(NamedTuple):
    """What is left to compute of a prompt. Workers compute prompts in the order of these tuples."""

    rank: int  # minus its priority
    seconds: float  # on a worker without streams; 0 without step costs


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
        self.pair = pair_of(member.peer)
        self.capacity = member.pages * member.page_size
        self.max_length = member.max_length
        self.max_running = member.max_running
        self.reserve_tokens = member.reserve_tokens
        self._hybrid = member.hybrid if member.hybrid.ByteSize() else None
        self.dp = max(1, member.dp)
        self.step_costs = decode_costs(member.step_costs)
        self.requests = self.prefill_tokens = self.kv_tokens = self.streams = self.stream_tokens = 0
        self.prompts: list[Prompt] = []  # that this scheduler has placed and not yet seen end
        self.link_seconds = 0.0  # of the handoffs that it has yet to send or receive
        self.last_placed = 0
        # By tier: the time to load a token, as a share of the time to compute it.
        self.costs = _UNREPORTED_COSTS
        # Each with its latest visit, the least recently used first.
        self.blocks: OrderedDict[int, Visit] = OrderedDict()
        self.own = RequestLoad()
        self._unseen = 0, 0.0  # the number and seconds of the prompts that other schedulers have placed

    def report(self, member: Member) -> None:
        if member.load.flushes != self.member.load.flushes:
            self.forget(keep=0)
        self.member, load = member, member.load
        self.max_length = min(member.max_length, self.capacity - load.pages_quarantined * member.page_size)
        self.requests = max(self.own.requests, load.running + load.waiting)
        self.prefill_tokens = max(self.own.prefill_tokens, load.prefill_tokens)
        self.kv_tokens = max(self.own.kv_tokens, load.kv_tokens)
        self.streams = max(self.own.streams, load.streams)
        self.stream_tokens = max(self.own.stream_tokens, load.stream_tokens)
        self.step_costs = decode_costs(member.step_costs)
        unseen = self.prompt(0, self.prefill_tokens - self.own.prefill_tokens, 0)
        self._unseen = max(0, load.running + load.waiting - load.streams - len(self.prompts)), unseen.seconds
        self.costs = _UNREPORTED_COSTS | {tier.name: tier.cost for tier in load.tiers if tier.cost > 0}

    def charge(self, demand: RequestLoad, sign: int = 1) -> None:
        self.own = RequestLoad(*(have + sign * more for have, more in zip(self.own, demand, strict=True)))
        self.requests += sign * demand.requests
        self.prefill_tokens += sign * demand.prefill_tokens
        self.kv_tokens += sign * demand.kv_tokens
        self.streams += sign * demand.streams
        self.stream_tokens += sign * demand.stream_tokens

    def prompt(self, start: int, size: int, priority: int) -> Prompt:
        return Prompt(-priority, self.step_costs.prompt_seconds(start, size) if self.step_costs else 0.0)

    def ahead_of(self, prompt: Prompt) -> float:
        """The seconds of the prompts that it would compute before this one."""
        count, seconds = self._unseen
        return sum(each.seconds for each in self.prompts if each <= prompt) + min(
            seconds, count * prompt.seconds
        )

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

    def move_to(self, pool: "WorkerPool") -> None:
        """It keeps its cache when its role changes."""
        if pool is not self.pool:
            blocks = self.blocks.copy()
            self.forget(keep=0)
            self.pool, self.blocks = pool, blocks
            for block in blocks:
                pool.holders.setdefault(block, []).append(self)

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

    def add(self, worker: WorkerView) -> None:
        self.workers[worker.incarnation] = worker
        if worker.member.state in _RETURNING:
            self.returning.add(worker)
        elif worker.member.state == WORKER_STATE_READY:
            self.ready.append(worker)
            if worker.pair:
                self.paired[worker.pair] = worker

    def remove(self, worker: WorkerView) -> None:
        del self.workers[worker.incarnation]
        self.returning.discard(worker)
        if worker.member.state == WORKER_STATE_READY:
            self.ready.remove(worker)
        if self.paired.get(worker.pair) is worker:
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
    roles_fit: bool = False  # --adaptive-roles finds that the traffic needs all of its prefill workers

    @property
    def ready(self) -> list[WorkerView]:
        return self.prefill.ready + self.generating.ready

    @property
    def on_hold(self) -> bool:
        """Whether a pause or a weight update is under way."""
        return bool(self.prefill.returning or self.generating.returning)

    def pool_for(self, member: Member) -> WorkerPool:
        return self.prefill if member.role == ROLE_PREFILL else self.generating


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
            worker = self.workers[member.peer.incarnation] = WorkerView(member, group.pool_for(member))
            worker.pool.add(worker)
        elif (member.role, member.state) != (worker.member.role, worker.member.state):
            worker.pool.remove(worker)
            worker.report(member)
            worker.move_to(self._groups[group_id(member.fingerprint)].pool_for(member))
            worker.pool.add(worker)
        worker.report(member)

    def remove(self, incarnation: str) -> None:
        worker = self.workers.pop(incarnation)
        worker.forget(keep=0)
        worker.pool.remove(worker)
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
