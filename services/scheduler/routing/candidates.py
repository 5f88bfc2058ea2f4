"""What a sequence needs, which workers have capacity for it, and what it costs on each. Plain policy."""

from collections.abc import Iterable
from dataclasses import dataclass
from enum import Enum
from typing import NamedTuple

from kvbaton.cluster.prefix_hash import REQUEST_COST, UNCACHED_COST
from kvbaton.v1.mesh_pb2 import ROLE_DECODE

from .fleet import Group, Prompt, RequestLoad, WorkerView
from .forecast import Forecast
from .prefixes import IndexAnswer, Prefix, Reach

SUSPECT_COST = 1 << 40
NEAR_GAIN = 1 << 30
HEADROOM = 16  # those that could take all of the slots and KV cache leave 1/HEADROOM of them to others


@dataclass(frozen=True, slots=True)
class Need:
    """What placement needs to know about a sequence. The fields before `answer` are those of RouteRequest."""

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
    headroom: float = 0.0  # the share of each busy worker that it must leave to other tenants


class Job(NamedTuple):
    """What one worker of a group is wanted for."""

    group: Group
    need: Need
    new_tokens: int
    prefix: Prefix
    splits: bool  # a prefill worker can compute the prompt
    priority: int
    waited: float  # since it arrived
    forecast: Forecast

    def hands_off_to(self, worker: WorkerView) -> bool:
        return self.splits and worker.member.role == ROLE_DECODE

    def load_on(self, worker: WorkerView, reach: Reach) -> RequestLoad:
        """What is loaded from a tier or a peer takes pages of the pool, just as what is computed does."""
        length, new_tokens = self.need.length, self.new_tokens
        kv_tokens = worker.kv_tokens_for(length, length - reach.pool, new_tokens)
        if new_tokens == 1:
            return RequestLoad(1, 0, kv_tokens)
        return RequestLoad(1, 0, kv_tokens, 1, length + min(new_tokens, worker.reserve_tokens) // 2)


class Candidate(NamedTuple):
    """A worker with capacity, and the cost of placing a sequence on it."""

    cost: float
    last_placed: int  # breaks ties round robin
    worker: WorkerView
    reach: Reach
    work: int  # the prompt tokens to compute, and those to load by what that costs
    prompt: Prompt  # that work, in seconds
    load: RequestLoad  # without that work


class Reason(Enum):
    """Why a sequence is split, or is not."""

    ROLES = "roles"  # the workers' roles leave no choice, or --handoff always
    PAYS = "handoff_pays"
    LOCAL = "local_is_better"
    SLOW_LINK = "slow_link"
    SHORT_ANSWER = "short_answer"
    ROLE_FULL = "role_full"  # the workers of the other role have no capacity


class Plan(NamedTuple):
    """A placement that has not been made yet."""

    job: Job
    decode: Candidate
    prefill: Candidate | None = None
    reason: Reason = Reason.ROLES
    max_uncached_tokens: int = 0

    @property
    def computing(self) -> Candidate:
        return self.prefill or self.decode


def eligible(worker: WorkerView, need: Need) -> bool:
    return worker.incarnation not in need.avoid and (
        not need.adapter or need.adapter in worker.member.adapters
    )


def can_run(worker: WorkerView, need: Need, new_tokens: int) -> bool:
    return need.length + new_tokens <= worker.max_length and eligible(worker, need)


def cheapest(workers: Iterable[WorkerView], job: Job) -> Candidate | None:
    best, need, prefix, forecast = None, job.need, job.prefix, job.forecast
    for worker in workers:
        kept = need.headroom if worker.requests else 0
        if worker.requests + 1 > (1 - kept) * worker.max_running or not can_run(worker, need, job.new_tokens):
            continue
        reach = prefix.reach(worker)
        load = job.load_on(worker, reach)
        if worker.requests and worker.kv_tokens + load.kv_tokens > (1 - kept) * worker.capacity:
            continue
        streams = 1 + int(kept * worker.streams)
        if load.streams and not forecast.takes_stream(worker, load.stream_tokens, streams):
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
            prompt = worker.prompt(need.length - work, work, job.priority)
            best = Candidate(cost, worker.last_placed, worker, reach, work, prompt, load)
    return best
