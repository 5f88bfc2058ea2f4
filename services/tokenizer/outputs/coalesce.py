"""Makes streams send fewer, larger pieces while the event loop is short of time."""

import asyncio
import time

_BUSY = 0.004  # seconds; a shorter turn of the loop keeps up with any engine's steps
_LONGEST_PAUSE = 0.05


class Coalescer:
    """Each engine step wakes every stream. If serving them takes longer than a step, steps queue up unread.

    So after a long turn of the loop, streams rest for a little longer than it took. The steps that came
    meanwhile are read, and go out as one piece. A rest that ends before the next step delays nothing.
    """

    def __init__(self) -> None:
        self._turn = self._turn_end = 0.0
        self._timing = False

    def pause(self) -> float:
        """Seconds that a stream should let pass before it takes more tokens."""
        if not self._timing:
            self._timing, now = True, time.perf_counter()
            asyncio.get_running_loop().call_soon(self._end_turn, now)
            if now - self._turn_end > 2 * _LONGEST_PAUSE:  # the rush is over
                self._turn = 0.0
        return min(1.5 * self._turn, _LONGEST_PAUSE) if self._turn > _BUSY else 0.0

    def _end_turn(self, start: float) -> None:
        self._turn_end = time.perf_counter()
        self._turn = self._turn_end - start
        self._timing = False
