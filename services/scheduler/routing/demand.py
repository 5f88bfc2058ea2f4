"""The prompts that each group of workers has been asked for lately, and how fast it can compute them."""

import math
from itertools import accumulate

from kvbaton.v1.mesh_pb2 import ROLE_DECODE

from .fleet import Fleet, Group
from .forecast import Forecast

SURVEY_SECONDS = 0.5
HORIZON_SECONDS, HORIZON_TARGETS = 5.0, 5  # demand is averaged over the longer of the two
# Prompts are counted in buckets of their cost.
_BUCKETS, _PER_DOUBLING, _CHEAPEST = 96, 4, 1e-4


class Demand:
    """Refused prompts count too. A scheduler sees only its own, and scales them up by its share of the requests."""

    def __init__(self, horizon: float) -> None:
        self.horizon = horizon
        self.capacity = (
            math.inf
        )  # the seconds of prompts that the group computes in a second, beside its streams
        # All of these fade with time.
        self._seconds = [0.0] * _BUCKETS
        self._prompts = [0.0] * _BUCKETS
        self._own_requests = self._all_requests = 1.0

    @property
    def prompts(self) -> float:
        """How many the figures rest on."""
        return sum(self._prompts)

    def add(self, seconds: float) -> None:
        bucket = _bucket(seconds)
        self._seconds[bucket] += seconds
        self._prompts[bucket] += 1

    def rate(self, least: float = 0.0, below: float = math.inf) -> float:
        """The seconds of work that arrive in a second, of the prompts whose cost is in this range."""
        seconds = sum(self._seconds[_bucket(least) : _bucket(below) if below < math.inf else None])
        return seconds / self.horizon * max(1.0, self._all_requests / self._own_requests)

    def quantile(self, share: float) -> float:
        """A cost that this share of the prompts is below."""
        wanted = share * self.prompts
        buckets = 1 + sum(each < wanted for each in accumulate(self._prompts))
        return _CHEAPEST * 2 ** ((buckets + 0.5) / _PER_DOUBLING)

    def advance(self, seconds: float, own_requests: int, all_requests: int) -> None:
        kept = math.exp(-seconds / self.horizon)
        self._seconds = [each * kept for each in self._seconds]
        self._prompts = [each * kept for each in self._prompts]
        self._own_requests = self._own_requests * kept + own_requests + 1
        self._all_requests = self._all_requests * kept + all_requests + 1


class Demands:
    """The demand on each group."""

    def __init__(self, fleet: Fleet, forecast: Forecast, *, always_hand_off: bool = False) -> None:
        self.horizon = max(
            HORIZON_SECONDS, HORIZON_TARGETS * forecast.ttft if forecast.ttft < math.inf else 0
        )
        self._fleet, self._forecast, self._always_hand_off = fleet, forecast, always_hand_off
        self._demands: dict[Group, Demand] = {}
        self._surveyed = -math.inf

    def of(self, group: Group) -> Demand:
        if group not in self._demands:
            self._demands[group] = Demand(self.horizon)
        return self._demands[group]

    def survey(self, now: float) -> bool:
        """Returns False if the last survey is recent. Each visits every worker."""
        if now - self._surveyed < SURVEY_SECONDS:
            return False
        self._demands = {group: self.of(group) for group in self._fleet.groups({})}
        for group, demand in self._demands.items():
            workers = group.ready
            demand.advance(
                now - self._surveyed,
                sum(each.own.requests for each in workers),
                sum(each.member.load.running + each.member.load.waiting for each in workers),
            )
            if self._always_hand_off and group.prefill.ready:
                workers = [each for each in workers if each.member.role != ROLE_DECODE]
            speeds = (each.dp * self._forecast.sharing(each).prefill_speed for each in workers)
            demand.capacity = sum(speeds) or math.inf
        self._surveyed = now
        return True


def _bucket(seconds: float) -> int:
    return min(int(_PER_DOUBLING * math.log2(max(seconds / _CHEAPEST, 1))), _BUCKETS - 1)
