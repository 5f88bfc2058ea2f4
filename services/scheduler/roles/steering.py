"""Moves workers between the roles as the mix of traffic changes. The caller passes the time in."""

import math
from dataclasses import dataclass, field
from functools import cache

from kvbaton.v1.mesh_pb2 import ROLE_DECODE, ROLE_PREFILL, ROLE_UNIFIED, Role

from ..routing.demand import Demand, Demands
from ..routing.fleet import Fleet, Group, WorkerView
from ..routing.forecast import Forecast
from ..routing.handoff import link_is_slow
from .capacity import capacity

LEAST_REQUESTS = 16  # fewer say nothing about the mix
SERVED = 0.9  # the costliest prompts, beyond this share, decide nothing
UNEVEN = 0.95  # unified workers reach this share of their capacity, since prompts come to each unevenly
GAIN = 1.04  # in capacity, for which the roles change, unless all become unified
PATIENCE_SECONDS = 2.0  # for which another layout must have been better
SETTLE_SECONDS = 5.0  # after a change, before that time begins to count
LAYOUTS = 16  # that are compared in a large group, and as many again around the best
DEFER_SECONDS = 30.0  # after a change that another scheduler replica or an operator has made


@dataclass
class _Layout:
    """What this scheduler knows of one group's roles."""

    seen: dict[WorkerView, Role] = field(default_factory=dict)
    asked: dict[WorkerView, Role] = field(default_factory=dict)
    steady_at: float = -math.inf  # the roles count as right until then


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
        layout.steady_at = max(layout.steady_at, now + SETTLE_SECONDS * bool(changes))
        layout.asked = dict(changes) or layout.asked
        return changes

    def _wanted(self, group: Group, demand: Demand) -> list[tuple[WorkerView, Role]]:
        group.roles_fit = False
        movable = [each for each in group.ready if each.step_costs and not each.member.fixed_role]
        if not movable or demand.requests < LEAST_REQUESTS or group.on_hold:
            return []
        movable.sort(
            key=lambda each: (
                each.member.role != ROLE_PREFILL,
                each.member.deployed_role != ROLE_PREFILL,
                each.incarnation,
            )
        )
        fixed = len(group.prefill.ready) - sum(each.member.role == ROLE_PREFILL for each in movable)
        count = self._prefill_workers(group, movable, demand)
        prefill = max(0, count - fixed)
        others = ROLE_DECODE if prefill or fixed else ROLE_UNIFIED
        return [(worker, ROLE_PREFILL if at < prefill else others) for at, worker in enumerate(movable)]

    def _prefill_workers(self, group: Group, movable: list[WorkerView], demand: Demand) -> int:
        typical, workers, mix = movable[-1], len(group.ready), demand.mix(SERVED)
        assert typical.step_costs
        length = min(typical.max_length, math.ceil(mix.long_prompt / typical.step_costs.token))
        if not mix.tokens or link_is_slow(movable[0], typical, length):
            return 0
        present = min(len(group.prefill.ready), workers - 1)

        @cache
        def served(prefill: int) -> float:
            times = capacity(self._forecast, typical, mix, prefill, workers - prefill)
            return times if prefill else UNEVEN * times

        stride = math.ceil(workers / LAYOUTS)
        rough = max(range(1, workers, stride), key=served, default=0)
        near = range(
            max(0, rough - stride + 1), min(workers, rough + stride), math.ceil(2 * stride / LAYOUTS)
        )
        best = max(0, present, rough, *near, key=served)
        group.roles_fit = best >= present
        return best if not best or served(best) > GAIN * served(present) else present
