"""How many workers the traffic needs to meet the latency targets. No I/O and no clock."""

import math
from collections import Counter, deque
from collections.abc import Sequence
from statistics import harmonic_mean
from typing import NamedTuple

from kvbaton.cluster.step_costs import TPOT_SHARE, StepCosts, Streams, decode_costs
from kvbaton.config.settings import ScalerSettings
from kvbaton.v1.mesh_pb2 import ROLE_DECODE, ROLE_PREFILL, WORKER_STATE_READY, Member

from .traffic import Traffic

BACKLOG_SECONDS = 30.0  # in which prompts that wait are to be worked off
TAIL = math.log(10)  # in an M/M/1 queue, the 90th percentile of the time to finish, over its mean
# As multiples of a lone stream's step: the least that is planned for, and what is without a TPOT target.
TIGHTEST_STEP, LOOSEST_STEP = 1.25, 10
FULL = (
    1.05  # requests offered for each one served. Fewer refusals are bursts, and only keep workers from going.
)
SLACK = 0.1  # of a worker, which is not worth a pod


class Snapshot(NamedTuple):
    """The fleet at one moment."""

    members: Sequence[Member]
    queued: int = 0  # in the schedulers
    queued_tokens: int = 0


class Workers(NamedTuple):
    """The workers that are needed, in all and for each Deployment of a split."""

    total: float
    prefill: float
    decode: float


class Work(NamedTuple):
    """What the whole fleet has to do in a second, by the costs of one kind of worker."""

    prompt_seconds: float
    mean_prompt: float  # in seconds
    output_tokens: float
    context: float  # of the mean stream
    step_seconds: float  # that a stream may wait for each token


def deployed_role(member: Member) -> int:
    """It says which Deployment the worker's pod is of, whatever the worker does at the moment."""
    return member.deployed_role or member.role


class Sizing:
    """Takes the most of three estimates: by the work, by what is held or queued, and by what was refused."""

    def __init__(self, settings: ScalerSettings, samples: int) -> None:
        self._settings = settings
        self._window = deque[tuple[Traffic, float, Counter[int]]](maxlen=samples)
        self._answer_tokens = 0.0  # the mean, when answers last ended

    def workers(self, fleet: Snapshot, new: Traffic, elapsed: float) -> Workers:
        """`new` is the traffic of the `elapsed` seconds since the last call."""
        ready = Counter(deployed_role(each) for each in fleet.members if each.state == WORKER_STATE_READY)
        self._window.append((new, elapsed, ready))
        parts, lengths, counts = zip(*self._window, strict=True)
        traffic, seconds = Traffic.total(parts), sum(lengths)
        if traffic.answers:
            self._answer_tokens = traffic.answer_tokens / traffic.answers
        # Costs can be wrong or missing. Refusals show what the workers of that time could really take.
        overload = traffic.offered / max(1, traffic.offered - traffic.shed) if traffic.shed else 0
        if overload > FULL:
            overload *= 100 / self._settings.busy_percent

        total = self._needed(fleet, traffic, seconds)
        total = max(total, overload * min(each.total() for each in counts))
        if (share := self._settings.prefill_share) is not None:
            # The scheduler follows the mix by changing roles. If pods followed it too, they would undo that.
            pods = math.ceil(total - SLACK)
            return Workers(total, math.floor(pods * share), pods - math.floor(pods * share))
        roles = {role: self._needed(fleet, traffic, seconds, role) for role in (ROLE_PREFILL, ROLE_DECODE)}
        busier = max(roles, key=lambda role: roles[role] / max(1, ready[role]))
        roles[busier] = max(roles[busier], overload * min(each[busier] for each in counts))
        return Workers(total, *roles.values())

    def _needed(self, fleet: Snapshot, traffic: Traffic, seconds: float, role: int | None = None) -> float:
        """Workers that keep to one `role`, or that each do both jobs."""
        members = [each for each in fleet.members if role in (None, deployed_role(each))]
        kinds = {deployed_role(each): each for each in members or fleet.members if each.step_costs}
        by_work, counts = [], Counter(map(deployed_role, fleet.members))
        for member in kinds.values():
            costs = decode_costs(member.step_costs)
            assert costs
            work = self._work(costs, fleet, traffic, seconds)
            if role == ROLE_PREFILL:
                work = work._replace(output_tokens=0)
            elif role == ROLE_DECODE:
                work = work._replace(prompt_seconds=0, mean_prompt=0)
            by_work.append(_ranks_for(costs, work, self._settings.ttft_ms) / (member.dp or 1))
        mean = harmonic_mean(by_work, [counts[kind] for kind in kinds]) if kinds else 0
        return max(mean, _occupied(fleet._replace(members=members))) * 100 / self._settings.busy_percent

    def _work(self, costs: StepCosts, fleet: Snapshot, traffic: Traffic, seconds: float) -> Work:
        loads = [each.load for each in fleet.members]
        # Prompts that were not served are taken to be as well cached as those that were.
        cached = min(1, traffic.cached_tokens / max(1, traffic.prompt_tokens))
        offered = costs.token * traffic.offered_tokens * (1 - cached)
        offered += costs.pair * traffic.offered_pairs * (1 - cached**2)
        backlog = costs.token * (
            fleet.queued_tokens * (1 - cached) + sum(each.prefill_tokens for each in loads)
        )

        context = traffic.offered_tokens / max(1, traffic.offered) + self._answer_tokens / 2
        if streams := sum(each.streams for each in loads):
            context = sum(each.stream_tokens for each in loads) / streams
        alone, target = costs.decode_seconds(Streams(1, round(context))), self._settings.tpot_ms
        step = max(TPOT_SHARE * target / 1000, TIGHTEST_STEP * alone) if target else LOOSEST_STEP * alone
        # Streams that are behind the target get fewer tokens than they are due.
        output = max(traffic.output_tokens / seconds, streams / step)
        return Work(
            prompt_seconds=offered / seconds + backlog / BACKLOG_SECONDS,
            mean_prompt=offered / max(1, traffic.offered),
            output_tokens=output + traffic.shed * self._answer_tokens / seconds,
            context=context,
            step_seconds=step,
        )


def _ranks_for(costs: StepCosts, work: Work, ttft_ms: float | None) -> float:
    """The fewest DP ranks over which the work fits, by bisection."""
    # Prompts come in bursts. With this much speed to spare, 9 in 10 meet the target.
    spare = TAIL * work.mean_prompt * 1000 / ttft_ms if ttft_ms else 0

    def fits(ranks: float) -> bool:
        rows = math.ceil(work.output_tokens * work.step_seconds / ranks)
        streams = Streams(rows, round(work.output_tokens * work.step_seconds / ranks * work.context))
        if rows and costs.decode_seconds(streams) > work.step_seconds:
            return False
        speed = costs.share(streams, work.step_seconds).prefill_speed
        return work.prompt_seconds / ranks <= max(speed - spare, speed / 2)

    if not (work.prompt_seconds or work.output_tokens):
        return 0
    few, enough = 1e-3, 1e6
    while enough > 1.005 * few:
        middle = math.sqrt(few * enough)
        few, enough = (few, middle) if fits(middle) else (middle, enough)
    return enough


def _occupied(fleet: Snapshot) -> float:
    """The workers whose KV pools, or whose `--max-running`, the requests would fill."""
    if not (members := fleet.members):
        return 0
    tokens = fleet.queued_tokens + sum(each.load.kv_tokens for each in members)
    requests = fleet.queued + sum(each.load.running + each.load.waiting for each in members)
    return len(members) * max(
        tokens / sum(each.pages * each.page_size for each in members),
        requests / sum(each.max_running for each in members),
    )
