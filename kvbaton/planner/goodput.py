"""The goodput of a simulated deployment, by the search, requests and scoring of `kvbaton bench`."""

from dataclasses import dataclass, replace
from itertools import pairwise

from kvbaton.loadgen.goodput import PRECISION, Goodput, Score, Search, attainment_crossing, score
from kvbaton.loadgen.plan import plan
from kvbaton.loadgen.workload import Workload

from .deployment import Deployment
from .mesh import simulate


@dataclass(frozen=True)
class Simulated(Score):
    requests: int
    refused: int
    in_flight: float  # the mean number of open requests
    handed_off: float  # a share of the requests
    cached: float  # a share of the prompts' tokens
    role_changes: int
    roles: dict[str, int]  # when the last request was sent


def run_trial(deployment: Deployment, workload: Workload) -> Simulated:
    requests = plan(workload, workload.context_length or deployment.worker.context_length).requests
    outcome, rate = simulate(deployment, requests, workload.seed or 0), workload.rate or 0
    if workload.trace is not None and outcome.last_sent:
        rate = (len(requests) - 1) / outcome.last_sent
    return Simulated(
        **vars(score(rate, list(outcome.latencies.values()), outcome.refused, deployment.targets)),
        requests=len(requests),
        refused=outcome.refused,
        in_flight=outcome.open_seconds / (outcome.seconds or 1),
        handed_off=outcome.handoffs / len(requests),
        cached=outcome.cached_tokens / (outcome.prompt_tokens or 1),
        role_changes=outcome.role_changes,
        roles=dict(outcome.roles),
    )


def find_goodput(
    deployment: Deployment,
    workload: Workload,
    *,
    trials: int = 8,
    seconds: float = 30.0,
    step: float = 2.0,
    precision: float = PRECISION,
) -> Goodput[Simulated]:
    """The search starts at the workload's rate."""
    search = Search[Simulated](workload, deployment.targets, trials, seconds, step, precision)
    for load in search:
        trial = run_trial(deployment, load)
        search.record(trial, trial.in_flight)
    found = search.result()
    for passed, missed in pairwise(found.trials):
        # `bench` stops at the rate that passed, since real failures may have any cause. These are all refusals.
        if passed.passed and missed.latency_ratio is None:
            rate = passed.rate + (missed.rate - passed.rate) * attainment_crossing(passed, missed)
            return replace(found, requests_per_second=rate)
    return found
