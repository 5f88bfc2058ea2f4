"""What each tier has done and how quick it is, from which a worker decides whether to load or to compute."""

import time
from collections.abc import Callable

from kvbaton.v1.admin_pb2 import CacheTier

from .. import metrics
from ..protocol.sequence import Sequence, TierRead

_WEIGHT = 0.25  # of the latest read in a tier's speed
_LEAST_BYTES = 16 << 20  # a smaller read shows the latency, and not the speed
_FORGIVEN = 0.9  # each time that a tier is passed over, so that one which has recovered is tried again
_LATENCY = 0.003  # seconds that any read from outside the worker takes
_GRACE, _UNMEASURED = 1.0, 3.0  # seconds


class Account:
    """One tier's counts, in the metrics and in the worker's status."""

    def __init__(self, tier: str, token_bytes: float, token_seconds: Callable[[], float]) -> None:
        """`token_seconds` gives the time to compute a token of a prompt, or 0 while that is not known."""
        self.tier, self.status = tier, CacheTier(name=tier)
        self.least_byte_seconds = 0.0  # what it takes at best, where that is known before any read
        self._token_bytes, self._token_seconds = token_bytes, token_seconds
        self._byte_seconds = 0.0
        for counter in (metrics.CACHE_HITS, metrics.CACHE_FAILURES):  # so that `rate` sees the first
            counter.labels(tier)

    def describe(self, pages: int = 0, used: int = 0) -> CacheTier:
        if (pages, used) != (self.status.pages, self.status.pages_used):
            self.status.pages, self.status.pages_used = pages, used
            metrics.CACHE_PAGES.labels(self.tier, "capacity").set(pages)
            metrics.CACHE_PAGES.labels(self.tier, "used").set(used)
        compute = self._token_seconds()
        self.status.cost = round(self._load_seconds(self._token_bytes) / compute, 2) if compute else 0
        return self.status

    def hit(self, tokens: int) -> None:
        self.status.hit_tokens += tokens
        metrics.CACHE_HITS.labels(self.tier).inc(tokens)

    def failed(self) -> None:
        self.status.failures += 1
        metrics.CACHE_FAILURES.labels(self.tier).inc()

    def read(
        self, sequence: Sequence, tokens: int, nbytes: int, began: float, *, typical: bool = True
    ) -> None:
        """A read that began at this monotonic time has ended. Only a typical one counts towards the speed."""
        seconds, now = self._note("read", nbytes, began), time.time_ns()
        self.status.bytes_read += nbytes
        self.status.read_seconds += seconds
        sequence.tiers.reads.append(TierRead(self.tier, tokens, nbytes, now - int(1e9 * seconds), now))
        if typical and nbytes >= _LEAST_BYTES:
            self.note_speed(nbytes, seconds)

    def note_speed(self, nbytes: int, seconds: float) -> None:
        """A read of this size has taken so long, or was given up then."""
        self._byte_seconds += (seconds / nbytes - self._byte_seconds) * (_WEIGHT if self._byte_seconds else 1)

    def wrote(self, nbytes: int, began: float) -> None:
        self._note("write", nbytes, began)
        self.status.bytes_written += nbytes

    def patience(self, tokens: int, nbytes: int, worth: float = 1.0) -> float:
        """The seconds after which a read is given up; 0 if it would take over `worth` times as long as computing."""
        if not (compute := worth * tokens * self._token_seconds()):
            return _UNMEASURED
        if _LATENCY + self._load_seconds(nbytes) > compute:
            self._byte_seconds *= _FORGIVEN
            return 0.0
        return _GRACE + 2 * compute

    def _load_seconds(self, nbytes: float) -> float:
        return nbytes * max(self._byte_seconds, self.least_byte_seconds)

    def _note(self, direction: str, nbytes: int, began: float) -> float:
        metrics.CACHE_BYTES.labels(self.tier, direction).inc(nbytes)
        metrics.CACHE_SECONDS.labels(self.tier, direction).observe(seconds := time.monotonic() - began)
        return seconds
