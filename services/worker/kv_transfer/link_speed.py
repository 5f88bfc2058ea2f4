"""How fast this worker reads its peers' pages. The scheduler decides by that whether a handoff pays."""

import asyncio
import math
from collections.abc import Awaitable, Callable
from time import monotonic

_KEPT = 0.9  # of the earlier reads' weight, with each new one
_LATENCY = 0.01  # seconds of a read that may be the wait for a busy worker, and not for the link
# A probe reads ever more pages, until their time dwarfs the latency.
_PROBE_PAGES, _PROBE_SECONDS = (1, 4, 16, 64, 256), 0.05
_IDLE_SECONDS, _BACKOFF = 20.0, 4


class LinkSpeed:
    """The bytes a second of one kind of link while it is in use. Reads that overlap share that time."""

    def __init__(self) -> None:
        self._bytes = self._seconds = 0.0
        self._reads = 0  # under way
        self._counted = 0.0  # the time up to which those are accounted for
        self._probes = 0  # since the last handoff
        self._probe_at = -math.inf

    @property
    def value(self) -> float:
        """0 until it is measured."""
        return self._bytes / self._seconds if self._seconds else 0.0

    @property
    def probe_is_due(self) -> bool:
        """A link that seems slow gets no handoffs, so only a probe can show that it is not."""
        return not self._reads and monotonic() >= self._probe_at

    def track(self, read: "asyncio.Future[None]", nbytes: int) -> None:
        def on_done(_: object) -> None:
            now = monotonic()
            if not read.cancelled() and read.exception() is None:
                seconds = now - self._counted
                expected = nbytes / self.value if self.value else seconds
                self._bytes = _KEPT * self._bytes + nbytes
                self._seconds = _KEPT * self._seconds + min(seconds, max(expected, seconds - _LATENCY))
            self._reads -= 1
            self._counted, self._probes, self._probe_at = now, 0, now + _IDLE_SECONDS

        if not self._reads:
            self._counted = monotonic()
        self._reads += 1
        read.add_done_callback(on_done)

    async def probe(self, read_pages: Callable[[int], Awaitable[int]]) -> None:
        """`read_pages` reads so many pages and returns their bytes. A probe can only raise the speed."""
        self._probe_at = monotonic() + _IDLE_SECONDS * _BACKOFF**self._probes
        for pages in _PROBE_PAGES:
            began = monotonic()
            nbytes = await read_pages(pages)
            if (seconds := monotonic() - began) > _PROBE_SECONDS and pages > 1:
                break
        if nbytes / seconds > self.value:
            self._bytes, self._seconds = nbytes, seconds
        self._probes += 1
