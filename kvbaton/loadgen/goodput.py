"""Searches for the goodput: the highest rate at which 90% of requests meet the latency targets."""

import math
from collections.abc import Awaitable, Callable
from dataclasses import dataclass, replace

from .report import Report, Run, percentile
from .run import seeded, send
from .workload import Workload

PERCENT = 90
_FIRST_RATE = 4.0
_FEWEST_REQUESTS = 20
_PRECISION = 1.1  # the search ends once the rates that passed and missed are within this ratio
_IDLE = 0.5  # with fewer requests in flight on average, a lower rate would be no quicker


@dataclass(frozen=True)
class Targets:
    ttft_ms: float | None = None
    tpot_ms: float | None = None


@dataclass(frozen=True)
class Trial:
    """A run at one rate. Its TTFT includes any wait at the client. Failed requests miss the targets."""

    rate: float
    attainment: float  # the share of requests that met the targets
    # The 90th percentile of each request's worse ratio of latency to target. None if failures reach it.
    latency_ratio: float | None
    ttft_p90_ms: float | None
    tpot_p90_ms: float | None
    report: Report

    @property
    def passed(self) -> bool:
        return self.latency_ratio is not None and self.latency_ratio <= 1

    @staticmethod
    def of(run: Run, targets: Targets) -> "Trial":
        def p90(values: list[float]) -> float | None:
            return value if values and (value := percentile(values, PERCENT)) < math.inf else None

        def ratio(seconds: float | None, target_ms: float | None) -> float:
            return 1000 * seconds / target_ms if seconds and target_ms else 0

        answers = run.answers
        ratios = [
            max(ratio(each.ttft, targets.ttft_ms), ratio(each.tpot, targets.tpot_ms)) for each in answers
        ]
        ratios += [math.inf] * run.errors.total()
        return Trial(
            rate=run.rate or 0,
            attainment=sum(each <= 1 for each in ratios) / len(ratios),
            latency_ratio=p90(ratios),
            ttft_p90_ms=p90([1000 * each.ttft for each in answers]),
            tpot_p90_ms=p90([1000 * each.tpot for each in answers if each.tpot is not None]),
            report=Report.of(run),
        )


@dataclass(frozen=True)
class Goodput:
    requests_per_second: float  # 0 if no trial passed
    bracketed: bool  # whether one trial passed and another missed; if all passed, this is a lower bound
    targets: Targets
    trials: list[Trial]  # by rate


async def find_goodput(
    workload: Workload,
    targets: Targets,
    *,
    trials: int = 8,
    seconds: float = 30.0,
    step: float = 2.0,
    on_trial: Callable[[Trial], object] = lambda _: None,
    sender: Callable[[Workload], Awaitable[Run]] = send,
) -> Goodput:
    """Start at the workload's rate, move by factors of `step` until the goodput is bracketed, then close in.

    Trials have the same lengths and pattern of arrivals, but new prompts. Each sends `seconds` of arrivals,
    unless the workload has a trace or a number of requests.
    """
    workload = seeded(workload)
    rate = workload.rate or _FIRST_RATE
    done: list[Trial] = []
    passed: tuple[float, Trial] | None = None  # each with the rate that was asked for
    missed: tuple[float, Trial] | None = None
    for index in range(trials):
        requests = workload.requests
        if not requests and workload.trace is None:
            requests = max(_FEWEST_REQUESTS, round(rate * seconds))
        run = await sender(replace(workload, rate=rate, requests=requests, salt=f"{workload.salt}/{index}"))
        done.append(trial := Trial.of(run, targets))
        on_trial(trial)
        if trial.passed:
            passed = rate, trial
        else:
            missed = rate, trial
        if passed and missed:
            if missed[0] / passed[0] <= _PRECISION:
                break
            # A trial near either end of the bracket would hardly narrow it.
            rate = passed[0] + (missed[0] - passed[0]) * min(max(_crossing(passed[1], missed[1]), 0.3), 0.7)
        elif passed:
            if trial.rate < rate / step:  # sessions wait for their answers, and can go no faster
                break
            rate *= step
        elif sum(each.arrivals[-1][0] for each in run.answers if each.arrivals) < _IDLE * run.seconds:
            break
        else:
            rate /= step
    goodput = max((each.rate for each in done if each.passed), default=0.0)
    if passed and missed:
        low, high = passed[1], missed[1]
        goodput = max(goodput, low.rate + (high.rate - low.rate) * _crossing(low, high))
    return Goodput(goodput, bool(passed and missed), targets, sorted(done, key=lambda each: each.rate))


def _crossing(passed: Trial, missed: Trial) -> float:
    """How far from one trial to the other latency reaches its target, if it grows exponentially with the rate."""
    if not passed.latency_ratio or not missed.latency_ratio:
        return 0
    return math.log(passed.latency_ratio) / math.log(passed.latency_ratio / missed.latency_ratio)
