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
PEAK = 1.25  # a worker's streams come and go, and it also keeps time for those whose prompts are not done
IDLE = 0.3  # prefill workers, that random arrivals leave without work
FULL = 0.85  # of its pool and its slots, which a worker's streams can take on average
_BISECTIONS, _MOST = 14, 1e5


def capacity(forecast: Forecast, worker: WorkerView, mix: Mix, prefill: int, others: int) -> float:
    """As a multiple of the mix, if all workers are like this one."""
    headroom = min(HEADROOM * mix.long_prompt / forecast.ttft, 0.9)

    def serves(times: float) -> bool:
        speed = _speed_beside(forecast, worker, PEAK * times * mix.tokens / (others * worker.dp), mix.context)
        if speed is None:
            return False
        spare = max(0, prefill - IDLE) * (1 - headroom) + others * (USED if prefill else 1) * max(
            0, speed - headroom
        )
        return worker.dp * spare >= times * mix.prompt_seconds

    low, high = 1 / _MOST, _MOST
    for _ in range(_BISECTIONS):
        middle = math.sqrt(low * high)
        low, high = (middle, high) if serves(middle) else (low, middle)
    return low


def _speed_beside(forecast: Forecast, worker: WorkerView, tokens: float, context: float) -> float | None:
    """The prefill speed of a rank that generates so many tokens a second. None if it cannot."""
    costs = worker.step_costs
    assert costs
    most_rows = (
        FULL * min(worker.max_running, worker.capacity / (context + worker.reserve_tokens / 2)) / worker.dp
    )
    step = min(forecast.step_limit(costs), most_rows / tokens)
    streams = Streams(math.ceil(tokens * step), round(tokens * step * context))
    return costs.share(streams, step).prefill_speed if costs.decode_seconds(streams) <= step else None
