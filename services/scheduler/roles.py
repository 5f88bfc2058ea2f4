"""Which workers should change their roles, for --adaptive-roles. Plain policy: the caller passes the time in.

A worker that mixes prompts into its decode steps wastes the least compute, so workers are unified unless the TTFT
target needs more: prompts that would be late beside streams get prefill workers, as many as their work keeps busy.
"""

import math
from dataclasses import dataclass, field

from kvbaton.cluster.step_costs import Streams
from kvbaton.v1.mesh_pb2 import ROLE_DECODE, ROLE_PREFILL, ROLE_UNIFIED, Role

from .routing.demand import Demand, Demands
from .routing.fleet import Fleet, Group, WorkerView
from .routing.forecast import Forecast
from .routing.handoff import link_is_slow

LEAST_PROMPTS = 16  # fewer say nothing about the mix
SERVED = 0.9  # the costliest prompts, beyond this share, decide nothing
HARD = 0.4  # of the TTFT target; a prompt that takes longer beside streams is at risk
UTILIZATION = 0.8  # of prefill workers
UNHINDERED = 0.95  # streams that leave prompts this much of their speed are no reason to split
# The number of prefill workers changes once it has been this far off for so many seconds.
SLACK_WORKERS, SLACK_SHARE, PATIENCE_SECONDS = 0.75, 0.15, 2.0
DEFER_SECONDS = 30.0  # after a change that another scheduler replica or an operator has made


@dataclass
class _Layout:
    """What this scheduler knows of one group's roles."""

    seen: dict[WorkerView, Role] = field(default_factory=dict)
    asked: dict[WorkerView, Role] = field(default_factory=dict)
    steady_at: float = -math.inf  # when the roles were last as they should be, or were last changed


class Roles:
    """Replicas ask for whole layouts, and pick workers in the same order, so their changes do not add up."""

    def __init__(self, fleet: Fleet, forecast: Forecast, demands: Demands) -> None:
        self._fleet, self._forecast, self._demands = fleet, forecast, demands
        self._layouts: dict[Group, _Layout] = {}

    def changes(self, now: float) -> list[tuple[WorkerView, Role]]:
        known = self._layouts
        self._layouts = {
            group: known.get(group) or _Layout(steady_at=now) for group in self._fleet.groups({})
        }
        return [change for group, each in self._layouts.items() for change in self._steer(group, each, now)]

    def _steer(self, group: Group, layout: _Layout, now: float) -> list[tuple[WorkerView, Role]]:
        seen, layout.seen = layout.seen, {each: each.member.role for each in group.ready}
        for worker, role in layout.seen.items():
            if role != seen.get(worker, role) and role != layout.asked.pop(worker, None):
                layout.steady_at = now + DEFER_SECONDS
        wanted = self._wanted(group, self._demands.of(group))
        changes = [(worker, role) for worker, role in wanted if role != worker.member.role]
        if changes and now - layout.steady_at < PATIENCE_SECONDS:
            return []
        layout.steady_at = max(layout.steady_at, now)
        layout.asked = dict(changes) or layout.asked
        return changes

    def _wanted(self, group: Group, demand: Demand) -> list[tuple[WorkerView, Role]]:
        movable = [each for each in group.ready if each.step_costs and not each.member.fixed_role]
        if not movable or demand.prompts < LEAST_PROMPTS or group.on_hold:
            return []
        movable.sort(
            key=lambda each: (
                each.member.role != ROLE_PREFILL,
                each.member.deployed_role != ROLE_PREFILL,
                each.incarnation,
            )
        )
        count = len(group.prefill.ready)
        fixed = count - sum(each.member.role == ROLE_PREFILL for each in movable)
        needed = self._prefill_workers(group.ready, movable, demand)
        if abs(needed - count) > SLACK_WORKERS + SLACK_SHARE * min(count, needed):
            count = round(needed)
        prefill = max(0, min(count, len(group.ready) - 1) - fixed)
        others = ROLE_DECODE if prefill or fixed else ROLE_UNIFIED
        return [(worker, ROLE_PREFILL if at < prefill else others) for at, worker in enumerate(movable)]

    def _prefill_workers(self, workers: list[WorkerView], movable: list[WorkerView], demand: Demand) -> float:
        """From the streams as if they were spread over all workers, so that the answer does not follow the roles."""
        typical, ranks, ttft = movable[0], sum(each.dp for each in workers), self._forecast.ttft
        assert typical.step_costs
        loads = [each.member.load for each in workers]
        streams = Streams(
            round(sum(each.streams for each in loads) / ranks),
            sum(each.stream_tokens for each in loads) // ranks,
        )
        speed = self._forecast.share(typical.step_costs, streams).prefill_speed
        costliest = min(ttft, demand.quantile(SERVED))
        length = min(typical.max_length, math.ceil(costliest / typical.step_costs.token))
        if ttft == math.inf or speed > UNHINDERED or link_is_slow(typical, movable[-1], length):
            return 0.0
        at_risk = demand.rate(HARD * ttft * speed, costliest)
        return min(at_risk / UTILIZATION, speed * ranks) / typical.dp
