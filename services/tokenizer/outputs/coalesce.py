"""Makes streams send fewer, larger deltas while the event loop is overloaded."""

import asyncio
import time

_BUSY = 0.004  # seconds; a shorter loop iteration keeps up with any engine's steps
_LONGEST_PAUSE = 0.05


class Coalescer:
    """Paces streams by the duration of the event loop's iterations.

    Each engine step wakes every stream. If serving them takes longer than a step, steps queue up unread. So after a
    long iteration, streams sleep a little longer than it took, and the steps that arrive meanwhile go out as one
    delta. A sleep that ends before the next step adds no latency.
    """

    def __init__(self) -> None:
        self._iteration = self._iteration_end = 0.0
        self._timing = False

    def pause(self) -> float:
        """Seconds that a stream should let pass before it takes more tokens."""
        if not self._timing:
            self._timing, now = True, time.perf_counter()
            asyncio.get_running_loop().call_soon(self._end_iteration, now)
            if now - self._iteration_end > 2 * _LONGEST_PAUSE:  # the last measurement is stale
                self._iteration = 0.0
        return min(1.5 * self._iteration, _LONGEST_PAUSE) if self._iteration > _BUSY else 0.0

    def _end_iteration(self, start: float) -> None:
        self._iteration_end = time.perf_counter()
        self._iteration = self._iteration_end - start
        self._timing = False
