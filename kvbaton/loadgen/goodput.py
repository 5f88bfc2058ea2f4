"""Searches for the goodput: the highest rate at which 90% of requests meet the latency targets."""

import math
from collections.abc import Awaitable, Callable, Iterator
from dataclasses import dataclass, replace
from typing import Generic, TypeVar

from .report import Report, Run, percentile
from .run import seeded, send
from .workload import Workload

PERCENT = 90
PRECISION = 1.1  # a search ends once the rates that passed and missed are within this ratio
_FIRST_RATE = 4.0
_FEWEST_REQUESTS = 20
_IDLE = 0.5  # with fewer requests in flight on average, a lower rate would be no quicker


@dataclass(frozen=True)
class Targets:
    ttft_ms: float | None = None
    tpot_ms: float | None = None


@dataclass(frozen=True)
class Score:
    """A run at one rate, against the targets. Failed requests miss them."""

    rate: float
    attainment: float  # the share of requests that met the targets
    # The 90th percentile of each request's worse ratio of latency to target. None if failures reach it.
    latency_ratio: float | None
    ttft_p90_ms: float | None
    tpot_p90_ms: float | None

    @property
    def passed(self) -> bool:
        return self.latency_ratio is not None and self.latency_ratio <= 1


def score(rate: float, latencies: list[tuple[float, float | None]], failed: int, targets: Targets) -> Score:
    """`latencies` has the TTFT and TPOT of each request that completed, in seconds."""

    def p90(values: list[float]) -> float | None:
        return value if values and (value := percentile(values, PERCENT)) < math.inf else None

    def ratio(seconds: float | None, target_ms: float | None) -> float:
        return 1000 * seconds / target_ms if seconds and target_ms else 0

    ratios = [max(ratio(ttft, targets.ttft_ms), ratio(tpot, targets.tpot_ms)) for ttft, tpot in latencies]
    ratios += [math.inf] * failed
    return Score(
        rate=rate,
        attainment=sum(each <= 1 for each in ratios) / len(ratios),
        latency_ratio=p90(ratios),
        ttft_p90_ms=p90([1000 * ttft for ttft, _ in latencies]),
        tpot_p90_ms=p90([1000 * tpot for _, tpot in latencies if tpot is not None]),
    )


@dataclass(frozen=True)
class Trial(Score):
    """A run against an endpoint. Its TTFT includes any wait at the client."""

    report: Report

    @staticmethod
    def of(run: Run, targets: Targets) -> "Trial":
        latencies = [(each.ttft, each.tpot) for each in run.answers]
        scored = score(run.rate or 0, latencies, run.errors.total(), targets)
        return Trial(**vars(scored), report=Report.of(run))


S = TypeVar("S", bound=Score)


@dataclass(frozen=True)
class Goodput(Generic[S]):
    requests_per_second: float  # 0 if no trial passed
    bracketed: bool  # whether one trial passed and another missed; if all passed, this is a lower bound
    targets: Targets
    trials: list[S]  # by rate


class Search(Generic[S]):
    """Starts at the workload's rate, moves by factors of `step` until the goodput is bracketed, then closes in.

    Trials have the same lengths and pattern of arrivals, but new prompts. Each has `seconds` of arrivals,
    unless the workload has a trace or a number of requests.
    """

    def __init__(
        self,
        workload: Workload,
        targets: Targets,
        trials: int,
        seconds: float,
        step: float,
        precision: float = PRECISION,
    ) -> None:
        self._workload, self._targets = seeded(workload), targets
        self._most, self._seconds, self._step, self._precision = trials, seconds, step, precision
        self._rate, self._ended = workload.rate or _FIRST_RATE, False
        self._done: list[S] = []
        self._passed: tuple[float, S] | None = None  # each with the rate that was asked for
        self._missed: tuple[float, S] | None = None

    def __iter__(self) -> Iterator[Workload]:
        """Each is to be run and recorded before the next."""
        workload = self._workload
        while not self._ended and (index := len(self._done)) < self._most:
            requests = workload.requests
            if not requests and workload.trace is None:
                requests = max(_FEWEST_REQUESTS, round(self._rate * self._seconds))
            yield replace(workload, rate=self._rate, requests=requests, salt=f"{workload.salt}/{index}")

    def record(self, trial: S, in_flight: float) -> None:
        """`in_flight` is the mean number of requests that were open."""
        self._done.append(trial)
        if len(self._done) > 2:  # it started far from the goodput, unless that is bracketed by now
            self._step = max(self._step, min(self._step**2, 2))
        if trial.passed:
            self._passed = self._rate, trial
        else:
            self._missed = self._rate, trial
        if self._passed and self._missed:
            (low, passed), (high, missed) = self._passed, self._missed
            self._ended = high / low <= self._precision
            # A trial near either end of the bracket would hardly narrow it.
            way = _crossing(passed, missed) if missed.latency_ratio else attainment_crossing(passed, missed)
            self._rate = low + (high - low) * min(max(way, 0.3), 0.7)
        elif self._passed:
            # Sessions wait for their answers, and may be unable to go faster.
            self._ended = trial.rate < self._rate / self._step
            self._rate *= self._step
        else:
            self._ended = in_flight < _IDLE
            self._rate /= self._step

    def result(self) -> Goodput[S]:
        goodput = max((each.rate for each in self._done if each.passed), default=0.0)
        if self._passed and self._missed:
            low, high = self._passed[1], self._missed[1]
            goodput = max(goodput, low.rate + (high.rate - low.rate) * _crossing(low, high))
        trials = sorted(self._done, key=lambda each: each.rate)
        return Goodput(goodput, bool(self._passed and self._missed), self._targets, trials)


async def find_goodput(
    workload: Workload,
    targets: Targets,
    *,
    trials: int = 8,
    seconds: float = 30.0,
    step: float = 2.0,
    on_trial: Callable[[Trial], object] = lambda _: None,
    sender: Callable[[Workload], Awaitable[Run]] = send,
) -> Goodput[Trial]:
    """A `Search` against an endpoint."""
    search = Search[Trial](workload, targets, trials, seconds, step)
    for load in search:
        run = await sender(load)
        on_trial(trial := Trial.of(run, targets))
        search.record(trial, sum(each.arrivals[-1][0] for each in run.answers if each.arrivals) / run.seconds)
    return search.result()


def _crossing(passed: Score, missed: Score) -> float:
    """How far from one trial to the other latency reaches its target, if it grows exponentially with the rate."""
    if not passed.latency_ratio or not missed.latency_ratio:
        return 0
    return math.log(passed.latency_ratio) / math.log(passed.latency_ratio / missed.latency_ratio)


def attainment_crossing(passed: Score, missed: Score) -> float:
    """The same for the share of requests that meet the targets, if it falls linearly."""
    return max(0, passed.attainment - PERCENT / 100) / (passed.attainment - missed.attainment)
