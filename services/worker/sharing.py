"""How a decode worker gives way to a prefill worker on the same card or cores.

A GPU's driver gives each process half of the card, however few requests it serves. A step reads all weights for
any size of batch, so in a burst that half goes to a few streams while most requests wait for their prompt.
"""

import asyncio
import time
from collections.abc import Callable, Collection

from .batching.sequence import Sequence, State

_WEIGHT = 2  # of a request that queues, against one that runs
LONGEST_PAUSE = 0.1  # seconds; about as long as a unified worker's streams wait for a chunk


def awaits_prefill(sequence: Sequence) -> bool:
    """One that has output is being migrated."""
    return sequence.state is State.TRANSFER and len(sequence.tokens) == sequence.prompt_length


def pause_between_steps(admitted: Collection[Sequence], step_seconds: float) -> float:
    """A lone prompt is no queue, and leaves the streams their even rate."""
    queued = sum(map(awaits_prefill, admitted)) - 1
    if queued < 1:
        return 0.0
    running = max(1, sum(each.resident for each in admitted))
    return min(_WEIGHT * step_seconds * queued / running, LONGEST_PAUSE)


class Pacer:
    def __init__(self, wake: Callable[[], object]) -> None:
        self.started = self.step_seconds = 0.0  # of the latest step
        self._wake = wake
        self._timer: asyncio.TimerHandle | None = None

    def pauses(self, admitted: Collection[Sequence]) -> bool:
        """Whether to leave the card to the prefill worker for now. If so, `wake` is called afterwards."""
        if self._timer:
            self._timer.cancel()
        pause = pause_between_steps(admitted, self.step_seconds)
        if not pause or (left := self.started + self.step_seconds + pause - time.monotonic()) <= 0:
            return False
        self._timer = asyncio.get_running_loop().call_later(left, self._wake)
        return True
