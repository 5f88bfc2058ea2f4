"""Chooses the workers for one sequence. Plain policy: no I/O and no clock."""

import random
from dataclasses import dataclass, field, replace
from enum import Enum
from itertools import count

from .candidates import Candidate, Job, Need, Plan, Reason, can_run, cheapest, eligible
from .fleet import Group, Prompt, RequestLoad, Visit, WorkerPool, WorkerView
from .forecast import NO_TARGETS, Forecast
from .handoff import transfer_seconds, weigh
from .prefixes import Prefix, Source

SAMPLE = 8  # in a larger pool, this many random workers are compared with those that cache the prefix
WIDE_SAMPLE = 64  # if those are full; with targets each tick tries again, and otherwise all are compared
LEAST_NEW_TOKENS = 16  # a worker that could generate fewer is not worth the prefill


class Miss(Enum):
    """Why a sequence was not placed."""

    BUSY = "queue_full"  # wait, since capacity will come free
    NO_WORKER = "no_worker"
    TOO_LONG = "too_long"
    LATE = "late"  # the fleet is overloaded, and it would miss the TTFT target


@dataclass(slots=True)
class Choice:
    """A placement, and the load that it has added to its workers."""

    group: Group
    decode: WorkerView
    prefill: WorkerView | None
    reason: Reason
    max_uncached_tokens: int
    generating: RequestLoad  # on `decode`, until the sequence ends
    prefilling: RequestLoad  # on whoever computes the prompt, until that is done
    prompt: Prompt | None  # likewise
    link_seconds: float  # on both workers, likewise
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
        computing = self.prefill or self.decode
        computing.charge(self.prefilling, -1)
        if self.prompt:
            computing.prompts.remove(self.prompt)
        computing.link_seconds -= self.link_seconds
        self.decode.link_seconds -= self.link_seconds
        self.prefilling, self.prompt, self.link_seconds = RequestLoad(), None, 0.0
        self.prefill_visit.ended = min(self.prefill_visit.ended, now)


class Placer:
    """Picks the cheapest workers by the time to compute or load the prompt, and by their load."""

    def __init__(
        self,
        local_prefill_tokens: int,
        rng: random.Random,
        forecast: Forecast = NO_TARGETS,
        *,
        always_hand_off: bool = False,
    ) -> None:
        self._local_prefill_tokens = local_prefill_tokens
        self._rng = rng
        self._forecast = forecast
        self._always_hand_off = always_hand_off
        self._counter = count(1)

    def place(self, need: Need, groups: list[Group], *, rooms: bool) -> Choice | Miss:
        plan = self.plan(need, groups, rooms=rooms)
        return plan if isinstance(plan, Miss) else self.take(plan)

    def plan(
        self, need: Need, groups: list[Group], *, rooms: bool, priority: int = 0, waited: float = 0.0
    ) -> Plan | Miss:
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
                plans = (self._plan_in(group, pool, need, rooms, priority, waited) for group, pool in able)
                return min(filter(None, plans), key=lambda each: each.decode[:2], default=Miss.BUSY)
            # Few sequences grow as long as they may. One that outgrows its worker is placed again then.
            lengths = [each.max_length for _, pool in pools for each in pool.ready if eligible(each, need)]
            fits = max(lengths, default=0) - need.length
            if fits >= LEAST_NEW_TOKENS and not need.migration:
                return self.plan(
                    replace(need, max_new_tokens=fits), groups, rooms=rooms, priority=priority, waited=waited
                )
            anyone = anyone or bool(lengths)
        return Miss.TOO_LONG if anyone else Miss.NO_WORKER

    def take(self, plan: Plan) -> Choice:
        job, decode, prefill, reason, limit = plan
        need, computing = job.need, plan.computing
        choice = Choice(
            job.group,
            decode.worker,
            prefill.worker if prefill else None,
            reason,
            limit,
            generating=decode.load,
            prefilling=(prefill.load if prefill else RequestLoad())._replace(
                prefill_tokens=0 if need.migration else computing.work
            ),
            prompt=None if need.migration else computing.prompt,
            link_seconds=transfer_seconds(prefill.worker, decode, need.length) if prefill else 0.0,
            source=None if need.migration else job.prefix.source(computing.worker, computing.reach),
        )
        decode.worker.charge(choice.generating)
        computing.worker.charge(choice.prefilling)
        if choice.prompt:
            computing.worker.prompts.append(choice.prompt)
        for chosen, visit in ((decode, choice.decode_visit), (prefill, choice.prefill_visit)):
            if chosen:
                chosen.worker.link_seconds += choice.link_seconds
                chosen.worker.last_placed = next(self._counter)
                chosen.worker.remember(need.blocks, visit)
        return choice

    def _plan_in(
        self, group: Group, pool: WorkerPool, need: Need, rooms: bool, priority: int, waited: float
    ) -> Plan | None:
        prefix = Prefix(need.blocks, need.answer, group, need.avoid)
        splits = rooms and not (need.migration or need.no_handoff) and _can_hold(group.prefill, need, 1)
        job = Job(group, need, need.max_new_tokens, prefix, splits, priority, waited, self._forecast)
        best, prefill = self._best(pool, job), None
        if best and job.hands_off_to(best.worker):
            # Assume the longest possible hit. The worker checks.
            limit = self._local_prefill_tokens
            hoped = need.length - prefix.longest_hit(best.worker, best.reach)
            if limit and hoped <= limit and not need.needs_prefill:
                return Plan(job, best, None, Reason.LOCAL, limit)
            # Within a pair, pages move by cuda_ipc. From any other worker they would move slowly over tcp.
            partner, prompt = group.prefill.paired.get(best.worker.pair), job._replace(new_tokens=1)
            prefill = (partner and cheapest([partner], prompt)) or self._best(group.prefill, prompt)
        weighed = not (self._always_hand_off or need.migration) and weigh(
            job, pool, best, prefill, self._best
        )
        by_roles = (
            Plan(job, best, prefill) if best and (prefill or not job.hands_off_to(best.worker)) else None
        )
        return weighed or by_roles

    def _best(self, pool: WorkerPool, job: Job) -> Candidate | None:
        """The cheapest worker that has capacity."""
        workers = pool.ready
        if len(workers) > SAMPLE:
            few, near = [*self._rng.choices(workers, k=SAMPLE), *job.prefix.holders(pool)], job.need.near
            few += [each for each in workers if each.incarnation in near] if near else []
            if best := cheapest(dict.fromkeys(few), job):
                return best
        if len(workers) > WIDE_SAMPLE and self._forecast.has_targets:
            workers = self._rng.choices(workers, k=WIDE_SAMPLE)
        return cheapest(workers, job)


def _role_is_returning(groups: list[Group]) -> bool:
    """Whether all workers of a role are paused or updating. Requests then wait, and do not go to the other role."""
    for pools in ([group.prefill for group in groups], [group.generating for group in groups]):
        if any(pool.returning for pool in pools) and not any(pool.ready for pool in pools):
            return True
    return False


def _can_hold(pool: WorkerPool, need: Need, new_tokens: int) -> bool:
    return any(can_run(worker, need, new_tokens) for worker in pool.ready)
