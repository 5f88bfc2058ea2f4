"""What each group of workers has been asked for lately, and how fast it can compute prompts."""

import math
from itertools import accumulate
from typing import NamedTuple

from kvbaton.v1.mesh_pb2 import ROLE_DECODE

from .candidates import Need
from .fleet import Fleet, Group, WorkerView
from .forecast import LEAST_SPEED, Forecast

SURVEY_SECONDS = 0.5
HORIZON_SECONDS, HORIZON_TARGETS = 5.0, 5  # demand is averaged over the longer of the two
LONG_ANSWER = 2048  # a higher limit on an answer's tokens says nothing more about its length
# Requests are counted in buckets of their prompts' cost in seconds.
_BUCKETS, _PER_DOUBLING, _CHEAPEST = 96, 4, 1e-4


class Mix(NamedTuple):
    """Some of a group's traffic."""

    requests: float  # in a second
    prompt_seconds: float  # of work, in a second
    long_prompt: float  # the cost of the costliest, in seconds
    tokens: float  # to generate, in a second
    context: float  # the mean position of those


class Demand:
    """Refused requests count too. A scheduler sees only its own, and scales them up by its share of all."""

    def __init__(self, horizon: float) -> None:
        self.horizon = horizon
        self.capacity = math.inf  # the seconds of prompts that it computes in a second, beside its streams
        # All of these fade with time.
        self._buckets = [[0.0] * _BUCKETS for _ in range(4)]
        self._requests, self._seconds, self._tokens, self._positions = self._buckets
        self._own_requests = self._all_requests = 1.0  # on the workers
        self._generated = self._allowed = 1.0  # tokens of the answers that have ended

    @property
    def requests(self) -> float:
        """How many the figures rest on."""
        return sum(self._requests)

    def add(self, need: Need, seconds: float) -> None:
        bucket = _bucket(seconds)
        tokens = min(need.max_new_tokens - 1, LONG_ANSWER) * self._generated / self._allowed
        self._requests[bucket] += 1
        self._seconds[bucket] += seconds
        self._tokens[bucket] += tokens
        self._positions[bucket] += tokens * (need.length + tokens / 2)

    def add_answer(self, need: Need, generated: int) -> None:
        """Answers are expected to use as much of their limits as the latest ones have."""
        self._generated += generated
        self._allowed += min(need.max_new_tokens, LONG_ANSWER)

    def rate(self, below: float = math.inf) -> float:
        """The seconds of work that arrive in a second, of the prompts that cost less than this."""
        return self._per_second(self._seconds[: _bucket(below)] if below < math.inf else self._seconds)

    def mix(self, share: float) -> Mix:
        """Of this share of the requests, those with the cheapest prompts."""
        wanted = share * self.requests
        end = 1 + sum(each < wanted for each in accumulate(self._requests))
        requests, seconds, tokens, positions = (self._per_second(each[:end]) for each in self._buckets)
        longest = _CHEAPEST * 2 ** (end / _PER_DOUBLING)
        return Mix(requests, seconds, longest, tokens, positions / tokens if tokens else 0)

    def advance(self, seconds: float, workers: list[WorkerView]) -> None:
        kept = math.exp(-seconds / self.horizon)
        for buckets in self._buckets:
            buckets[:] = [kept * each for each in buckets]
        self._generated, self._allowed = kept * self._generated + 1, kept * self._allowed + 1
        self._own_requests, self._all_requests = kept * self._own_requests + 1, kept * self._all_requests + 1
        for worker in workers:
            self._own_requests += worker.own.requests
            self._all_requests += worker.member.load.running + worker.member.load.waiting

    def _per_second(self, buckets: list[float]) -> float:
        return sum(buckets) / self.horizon * max(1.0, self._all_requests / self._own_requests)


class Demands:
    """The demand on each group."""

    def __init__(self, fleet: Fleet, forecast: Forecast, *, always_hand_off: bool) -> None:
        ttft = forecast.ttft if forecast.ttft < math.inf else 0
        self.horizon = max(HORIZON_SECONDS, HORIZON_TARGETS * ttft)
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
        seconds, self._surveyed = now - self._surveyed if self._surveyed > -math.inf else 0.0, now
        self._demands = {group: self.of(group) for group in self._fleet.groups({})}
        for group, demand in self._demands.items():
            demand.advance(seconds, workers := group.ready)
            if self._always_hand_off and group.prefill.ready:
                workers = [each for each in workers if each.member.role != ROLE_DECODE]
            speeds = (
                each.dp * max(self._forecast.sharing(each).prefill_speed, LEAST_SPEED) for each in workers
            )
            demand.capacity = sum(speeds) or math.inf
        return True


def _bucket(seconds: float) -> int:
    return min(int(_PER_DOUBLING * math.log2(max(seconds / _CHEAPEST, 1))), _BUCKETS - 1)
