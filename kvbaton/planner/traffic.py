"""The load of a plan: what its requests are like, and enough of them for a fleet of some size."""

import math
from collections.abc import Sequence
from dataclasses import replace
from statistics import fmean
from typing import NamedTuple

from kvbaton.cluster.step_costs import TPOT_SHARE, Streams
from kvbaton.loadgen.goodput import Targets
from kvbaton.loadgen.plan import Plan, plan
from kvbaton.loadgen.workload import Request, Workload

from .deployment import WorkerSpec

_SAMPLE = 1200


class Demand(NamedTuple):
    """A rough mean of what a request takes, from which searches start. In seconds."""

    prefill: float  # of a worker's time, as is the next
    decode: float
    lifetime: float

    @property
    def rate(self) -> float:
        return 1 / (self.prefill + self.decode)


def sample(workload: Workload, context_length: int) -> Plan:
    return plan(replace(workload, rate=None, requests=workload.requests or _SAMPLE), context_length)


def demand(requests: Sequence[Request], worker: WorkerSpec, targets: Targets) -> Demand:
    costs, seen, prefill = worker.costs, set[int](), 0.0
    for each in requests:
        cached = min(each.input_tokens - 1, each.block_tokens * len(seen.intersection(each.blocks)))
        prefill += costs.prompt_seconds(cached, each.input_tokens - cached) / len(requests)
        seen.update(each.blocks)
    output = fmean(each.output_tokens for each in requests)
    length = (
        fmean((each.input_tokens + each.output_tokens / 2) * each.output_tokens for each in requests) / output
    )
    rows = max(1, min(worker.max_running, int(worker.kv_tokens / length)))
    longest = TPOT_SHARE * (targets.tpot_ms or math.inf) / 1000
    while (step := costs.decode_seconds(Streams(rows, round(rows * length)))) > longest and rows > 1:
        rows -= 1
    return Demand(prefill, output * step / rows, prefill + output * step)


def overlay(trace: Sequence[Request], copies: int, size: int) -> list[Request]:
    """So many parts of a trace at once, of `size` requests each. They share no block and no session."""
    merged, stride = [], 1 + max(max(each.blocks, default=0) for each in trace)
    for copy in range(copies):
        start = (len(trace) - size) * copy // max(1, copies - 1)
        part = trace[start : start + size]
        span = part[-1].at - part[0].at or 1
        for each in part:
            # Some traces have coarse times, and their parts would arrive in step.
            at = (each.at - part[0].at) / span + copy / copies / size
            blocks = [block + copy * stride for block in each.blocks]
            merged.append(
                replace(each, at=at, blocks=blocks, session=each.session and f"{each.session}/{copy}")
            )
    return sorted(merged, key=lambda each: each.at)
