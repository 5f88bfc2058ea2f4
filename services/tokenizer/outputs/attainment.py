"""Counts the requests that meet the latency targets, by the definitions of `kvbaton bench`."""

import math
from collections import deque
from typing import NamedTuple

from kvbaton.config.settings import TargetSettings

from .. import metrics

RECENT = 1000  # requests, over which the gauge takes its share


class Latency(NamedTuple):
    """Of one request, in seconds."""

    ttft: float
    tpot: float  # 0 with fewer than two tokens


FAILED = Latency(math.inf, math.inf)


class Attainment:
    """Judges each request that ends. Without targets it counts nothing."""

    def __init__(self, targets: TargetSettings) -> None:
        given = {"ttft": targets.ttft_ms, "tpot": targets.tpot_ms}
        self._seconds = {name: ms / 1000 for name, ms in given.items() if ms}
        self._recent = {name: deque[bool](maxlen=RECENT) for name in (*self._seconds, "all") if self._seconds}
        for name, seconds in self._seconds.items():
            metrics.TARGET_SECONDS.labels(name).set(seconds)
        for name, recent in self._recent.items():
            metrics.ATTAINMENT.labels(name).set_function(lambda recent=recent: _share(recent))  # type: ignore[misc]
            for outcome in ("met", "missed"):  # so that `rate` sees the first of each
                metrics.TARGET_REQUESTS.labels(name, outcome)

    def judge(self, latency: Latency, *, abandoned: bool = False) -> dict[str, bool]:
        """Whether it met each target, and `all`. One that its client `abandoned` counts only if it had missed."""
        met = {name: getattr(latency, name) <= seconds for name, seconds in self._seconds.items()}
        if not met or (abandoned and all(met.values())):
            return {}
        met["all"] = all(met.values())
        for name, verdict in met.items():
            self._recent[name].append(verdict)
            metrics.TARGET_REQUESTS.labels(name, "met" if verdict else "missed").inc()
        return met


def _share(verdicts: deque[bool]) -> float:
    return verdicts.count(True) / len(verdicts) if verdicts else math.nan
