"""Chooses the workers for one sequence. Plain policy: no I/O and no clock."""

import random
from dataclasses import dataclass, replace
from enum import Enum
from itertools import count
from typing import NamedTuple

from kvbaton.cluster.prefix_hash import BLOCK_TOKENS, REQUEST_COST, UNCACHED_COST
from kvbaton.v1.mesh_pb2 import ROLE_DECODE

from .fleet import Group, RequestLoad, WorkerPool, WorkerView

SAMPLE = 8  # in a larger pool, this many random workers are compared with those that cache the prefix
SUSPECT_COST = 1 << 40
NEAR_GAIN = 1 << 30
LEAST_NEW_TOKENS = 16  # a worker that could generate fewer is not worth the prefill


@dataclass(frozen=True, slots=True)
class Need:
    """What placement needs to know about a sequence. The fields are those of RouteRequest."""

    length: int
    max_new_tokens: int
    blocks: list[int]
    avoid: frozenset[str] = frozenset()
    suspects: frozenset[str] = frozenset()
    migration: bool = False
    needs_prefill: bool = False
    no_handoff: bool = False
    near: frozenset[str] = frozenset()
    adapter: str = ""


class Miss(Enum):
    """Why a sequence was not placed."""

    BUSY = "busy"  # wait, since capacity will come free
    NO_WORKER = "no worker"
    TOO_LONG = "too long"


class Candidate(NamedTuple):
    """A worker with capacity, and the cost of placing a sequence on it."""

    cost: int
    last_placed: int  # breaks ties round robin
    worker: WorkerView
    uncached: int


@dataclass(slots=True)
class Choice:
    """A placement, and the load that it has added to its workers."""

    group: Group
    decode: WorkerView
    prefill: WorkerView | None
    max_uncached_tokens: int
    generating: RequestLoad  # on `decode`, until the sequence ends
    prefilling: RequestLoad  # on whoever computes the prompt, until that is done

    def end_prefill(self) -> None:
        (self.prefill or self.decode).charge(self.prefilling, -1)
        self.prefilling = RequestLoad()

    def end(self) -> None:
        self.end_prefill()
        self.decode.charge(self.generating, -1)


class Placer:
    """Picks the cheapest workers by uncached tokens and load."""

    def __init__(self, local_prefill_tokens: int, rng: random.Random) -> None:
        self._local_prefill_tokens = local_prefill_tokens
        self._rng = rng
        self._counter = count(1)

    def place(self, need: Need, groups: list[Group], *, rooms: bool) -> Choice | Miss:
        """`rooms` is False while there is no KV store, and so no handoff."""
        if need.migration and not rooms:
            return Miss.NO_WORKER
        if not need.migration and _role_is_returning(groups):
            return Miss.BUSY
        # If a role has no worker, the other role does both jobs. A single token needs no decode worker.
        jobs = [[(group, group.generating) for group in groups]]
        if not need.migration:
            jobs.insert(0 if need.max_new_tokens == 1 else 1, [(group, group.prefill) for group in groups])
        anyone = False
        for pools in jobs:
            if able := [(group, pool) for group, pool in pools if _can_hold(pool, need, need.max_new_tokens)]:
                return self._place_in(able, need, rooms)
            # Few sequences grow as long as they may. One that outgrows its worker is placed again then.
            lengths = [each.max_length for _, pool in pools for each in pool.ready if _eligible(each, need)]
            fits = max(lengths, default=0) - need.length
            if fits >= LEAST_NEW_TOKENS and not need.migration:
                return self.place(replace(need, max_new_tokens=fits), groups, rooms=rooms)
            anyone = anyone or bool(lengths)
        return Miss.TOO_LONG if anyone else Miss.NO_WORKER

    def _place_in(self, pools: list[tuple[Group, WorkerPool]], need: Need, rooms: bool) -> Choice | Miss:
        found = [
            (best, group) for group, pool in pools if (best := self._best(pool, need, need.max_new_tokens))
        ]
        for best, group in sorted(found, key=lambda pair: pair[0][:2]):
            disaggregates = (
                rooms and not (need.migration or need.no_handoff) and best.worker.member.role == ROLE_DECODE
            )
            if not (disaggregates and _can_hold(group.prefill, need, 1)):
                return self._take(need, group, best, None, 0)
            # Blocks are coarser than pages, so assume the longest possible hit. The worker checks.
            limit = self._local_prefill_tokens
            hoped = best.uncached - (BLOCK_TOKENS - 1 if best.uncached < need.length else 0)
            if limit and hoped <= limit and not need.needs_prefill:
                return self._take(need, group, best, None, limit)
            # Within a pair, pages move by cuda_ipc. From any other worker they would move slowly over tcp.
            partner = group.prefill.paired.get(best.worker.pair)
            if prefill := (partner and _cheapest([partner], need, 1)) or self._best(group.prefill, need, 1):
                return self._take(need, group, best, prefill, 0)
        return Miss.BUSY

    def _best(self, pool: WorkerPool, need: Need, new_tokens: int) -> Candidate | None:
        """The cheapest worker that has capacity."""
        if len(pool.ready) > SAMPLE:
            few = [*self._rng.choices(pool.ready, k=SAMPLE), *pool.best_holders(need.blocks)]
            few += [each for each in pool.ready if each.incarnation in need.near] if need.near else []
            if best := _cheapest(few, need, new_tokens):
                return best
        return _cheapest(pool.ready, need, new_tokens)

    def _take(
        self, need: Need, group: Group, decode: Candidate, prefill: Candidate | None, limit: int
    ) -> Choice:
        generating = RequestLoad(
            1, 0, decode.worker.kv_tokens_for(need.length, decode.uncached, need.max_new_tokens)
        )
        if prefill:
            prefilling = RequestLoad(
                1, prefill.uncached, prefill.worker.kv_tokens_for(need.length, prefill.uncached, 1)
            )
        else:
            prefilling = RequestLoad(prefill_tokens=0 if need.migration else decode.uncached)
        decode.worker.charge(generating)
        (prefill or decode).worker.charge(prefilling)
        for chosen in filter(None, (decode, prefill)):
            chosen.worker.last_placed = next(self._counter)
            chosen.worker.remember(need.blocks)
        return Choice(
            group, decode.worker, prefill.worker if prefill else None, limit, generating, prefilling
        )


def _role_is_returning(groups: list[Group]) -> bool:
    """Whether all workers of a role are paused or updating. Requests then wait, and do not go to the other role."""
    for pools in ([group.prefill for group in groups], [group.generating for group in groups]):
        if any(pool.returning for pool in pools) and not any(pool.ready for pool in pools):
            return True
    return False


def _eligible(worker: WorkerView, need: Need) -> bool:
    return worker.incarnation not in need.avoid and (
        not need.adapter or need.adapter in worker.member.adapters
    )


def can_run(worker: WorkerView, need: Need, new_tokens: int) -> bool:
    return need.length + new_tokens <= worker.max_length and _eligible(worker, need)


def _can_hold(pool: WorkerPool, need: Need, new_tokens: int) -> bool:
    return any(can_run(worker, need, new_tokens) for worker in pool.ready)


def _cheapest(workers: list[WorkerView], need: Need, new_tokens: int) -> Candidate | None:
    best = None
    for worker in workers:
        if worker.requests >= worker.max_running or not can_run(worker, need, new_tokens):
            continue
        uncached = need.length - worker.cached_tokens(need.blocks)
        if (
            worker.requests
            and worker.kv_tokens + worker.kv_tokens_for(need.length, uncached, new_tokens) > worker.capacity
        ):
            continue
        cost = UNCACHED_COST * uncached + worker.prefill_tokens + REQUEST_COST * worker.requests
        if worker.incarnation in need.suspects:
            cost += SUSPECT_COST
        elif worker.incarnation in need.near:
            cost -= NEAR_GAIN
        if best is None or (cost, worker.last_placed) < best[:2]:
            best = Candidate(cost, worker.last_placed, worker, uncached)
    return best
