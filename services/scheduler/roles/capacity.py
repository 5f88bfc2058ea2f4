"""How much of the present mix of traffic a group could serve with each number of prefill workers.

A worker that mixes prompts into its decode steps uses compute that would idle. But under a tight TPOT target those
steps are small and slow for prompts, and under a tight TTFT target a slow worker cannot be kept busy.
"""

import math

from kvbaton.cluster.step_costs import Streams

from ..routing.demand import Mix
from ..routing.fleet import WorkerView
from ..routing.forecast import Forecast

HEADROOM = 0.5  # a worker keeps this much of a long prompt's cost free, in each TTFT target
USED = 0.3  # of the speed that decode workers have to spare; they keep only the prompts that are better off there
PEAK = 1.1  # a worker's streams come and go
PROMISED = (
    0.7  # of a long prompt's cost: for so long a decode worker keeps time for a stream that has not come yet
)
IDLE = 0.3  # prefill workers, that random arrivals leave without work
FULL = 0.85  # of its pool and its slots, which a worker's streams can take on average
_BISECTIONS, _MOST = 14, 1e5


def capacity(forecast: Forecast, worker: WorkerView, mix: Mix, prefill: int, others: int) -> float:
    """As a multiple of the mix, if all workers are like this one."""
    headroom = min(HEADROOM * mix.long_prompt / forecast.ttft, 0.9)
    used = USED if prefill else 1

    def serves(times: float) -> bool:
        share = times / (others * worker.dp)
        promised = share * mix.requests * PROMISED * mix.long_prompt if prefill else 0
        speed = _speed_beside(forecast, worker, PEAK * share * mix.tokens, promised, mix.context)
        if speed is None:
            return False
        spare = max(0, prefill - IDLE) * (1 - headroom) + others * used * max(0, speed - headroom)
        return worker.dp * spare >= times * mix.prompt_seconds

    low, high = 1 / _MOST, _MOST
    for _ in range(_BISECTIONS):
        middle = math.sqrt(low * high)
        low, high = (middle, high) if serves(middle) else (low, middle)
    return low


def _speed_beside(
    forecast: Forecast, worker: WorkerView, tokens: float, promised: float, context: float
) -> float | None:
    """The prefill speed of a rank that generates so many tokens a second and awaits streams. None if it cannot."""
    costs = worker.step_costs
    assert costs
    most_rows = (
        FULL * min(worker.max_running, worker.capacity / (context + worker.reserve_tokens / 2)) / worker.dp
    )
    step = min(forecast.step_limit(costs), most_rows / tokens)
    running, booked = (
        Streams(math.ceil(rows), round(rows * context)) for rows in (tokens * step, tokens * step + promised)
    )
    return costs.share(running, step).prefill_speed if costs.decode_seconds(booked) <= step else None
