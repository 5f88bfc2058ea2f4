"""Chooses the workers for one sequence. Plain policy: no I/O and no clock."""

import random
from collections.abc import Iterable
from dataclasses import dataclass, field, replace
from enum import Enum
from itertools import count
from typing import NamedTuple

from kvbaton.cluster.prefix_hash import REQUEST_COST, UNCACHED_COST
from kvbaton.v1.mesh_pb2 import ROLE_DECODE

from .fleet import Group, RequestLoad, Visit, WorkerPool, WorkerView
from .prefixes import IndexAnswer, Prefix, Reach, Source

SAMPLE = 8  # in a larger pool, this many random workers are compared with those that cache the prefix
SUSPECT_COST = 1 << 40
NEAR_GAIN = 1 << 30
LEAST_NEW_TOKENS = 16  # a worker that could generate fewer is not worth the prefill


@dataclass(frozen=True, slots=True)
class Need:
    """What placement needs to know about a sequence. All fields but the last are those of RouteRequest."""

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
    answer: IndexAnswer | None = None


class Miss(Enum):
    """Why a sequence was not placed."""

    BUSY = "busy"  # wait, since capacity will come free
    NO_WORKER = "no worker"
    TOO_LONG = "too long"


class Job(NamedTuple):
    """What one worker of a group is wanted for."""

    need: Need
    new_tokens: int
    prefix: Prefix
    splits: bool  # a prefill worker can compute the prompt

    def hands_off_to(self, worker: WorkerView) -> bool:
        return self.splits and worker.member.role == ROLE_DECODE


class Candidate(NamedTuple):
    """A worker with capacity, and the cost of placing a sequence on it."""

    cost: int
    last_placed: int  # breaks ties round robin
    worker: WorkerView
    reach: Reach
    work: int  # the prompt tokens to compute, and those to load by what that costs


@dataclass(slots=True)
class Choice:
    """A placement, and the load that it has added to its workers."""

    group: Group
    decode: WorkerView
    prefill: WorkerView | None
    max_uncached_tokens: int
    generating: RequestLoad  # on `decode`, until the sequence ends
    prefilling: RequestLoad  # on whoever computes the prompt, until that is done
    source: Source | None  # for whoever computes the prompt
    decode_visit: Visit = field(default_factory=Visit)
    prefill_visit: Visit = field(default_factory=Visit)

    def end_prefill(self, now: float) -> None:
        """The prompt is computed, and both workers have it."""
        self.decode_visit.computed = self.prefill_visit.computed = True
        self._release_prefill(now)

    def end(self, now: float) -> None:
        self._release_prefill(now)
        self.decode.charge(self.generating, -1)
        self.decode_visit.ended = now

    def _release_prefill(self, now: float) -> None:
        (self.prefill or self.decode).charge(self.prefilling, -1)
        self.prefilling = RequestLoad()
        self.prefill_visit.ended = min(self.prefill_visit.ended, now)


class Placer:
    """Picks the cheapest workers by the time to compute or load the prompt, and by their load."""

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
        found = []
        for group, pool in pools:
            prefix = Prefix(need.blocks, need.answer, group, need.avoid)
            splits = rooms and not (need.migration or need.no_handoff) and _can_hold(group.prefill, need, 1)
            job = Job(need, need.max_new_tokens, prefix, splits)
            if best := self._best(pool, job):
                found.append((best, group, job))
        for best, group, job in sorted(found, key=lambda each: each[0][:2]):
            if not job.hands_off_to(best.worker):
                return self._take(job, group, best, None, 0)
            # Assume the longest possible hit. The worker checks.
            limit = self._local_prefill_tokens
            hoped = need.length - job.prefix.longest_hit(best.worker, best.reach)
            if limit and hoped <= limit and not need.needs_prefill:
                return self._take(job, group, best, None, limit)
            # Within a pair, pages move by cuda_ipc. From any other worker they would move slowly over tcp.
            partner, prompt = group.prefill.paired.get(best.worker.pair), job._replace(new_tokens=1)
            if prefill := (partner and _cheapest([partner], prompt)) or self._best(group.prefill, prompt):
                return self._take(job, group, best, prefill, 0)
        return Miss.BUSY

    def _best(self, pool: WorkerPool, job: Job) -> Candidate | None:
        """The cheapest worker that has capacity."""
        if len(pool.ready) > SAMPLE:
            few, near = [*self._rng.choices(pool.ready, k=SAMPLE), *job.prefix.holders(pool)], job.need.near
            few += [each for each in pool.ready if each.incarnation in near] if near else []
            if best := _cheapest(dict.fromkeys(few), job):
                return best
        return _cheapest(pool.ready, job)

    def _take(
        self, job: Job, group: Group, decode: Candidate, prefill: Candidate | None, limit: int
    ) -> Choice:
        need, computing = job.need, prefill or decode
        generating = RequestLoad(1, 0, _kv_tokens(decode.worker, need, decode.reach, need.max_new_tokens))
        if prefill:
            prefilling = RequestLoad(1, prefill.work, _kv_tokens(prefill.worker, need, prefill.reach, 1))
        else:
            prefilling = RequestLoad(prefill_tokens=0 if need.migration else decode.work)
        source = None if need.migration else job.prefix.source(computing.worker, computing.reach)
        choice = Choice(
            group, decode.worker, prefill.worker if prefill else None, limit, generating, prefilling, source
        )
        decode.worker.charge(generating)
        computing.worker.charge(prefilling)
        for chosen, visit in ((decode, choice.decode_visit), (prefill, choice.prefill_visit)):
            if chosen:
                chosen.worker.last_placed = next(self._counter)
                chosen.worker.remember(need.blocks, visit)
        return choice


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


def _kv_tokens(worker: WorkerView, need: Need, reach: Reach, new_tokens: int) -> int:
    """What is loaded from a tier or a peer takes pages of the pool, just as what is computed does."""
    return worker.kv_tokens_for(need.length, need.length - reach.pool, new_tokens)


def _cheapest(workers: Iterable[WorkerView], job: Job) -> Candidate | None:
    best, (need, new_tokens, prefix, _) = None, job
    for worker in workers:
        if worker.requests >= worker.max_running or not can_run(worker, need, new_tokens):
            continue
        reach = prefix.reach(worker)
        if (
            worker.requests
            and worker.kv_tokens + _kv_tokens(worker, need, reach, new_tokens) > worker.capacity
        ):
            continue
        # A worker that is handed the sequence reads from no other peer, so it keeps its pull on its own prefixes.
        computes = not (need.migration or job.hands_off_to(worker))
        work = need.length - prefix.spared(worker, reach, peers=computes)
        cost = UNCACHED_COST * work + worker.prefill_tokens + REQUEST_COST * worker.requests
        if worker.incarnation in need.suspects:
            cost += SUSPECT_COST
        elif worker.incarnation in need.near:
            cost -= NEAR_GAIN
        if best is None or (cost, worker.last_placed) < best[:2]:
            best = Candidate(cost, worker.last_placed, worker, reach, work)
    return best
