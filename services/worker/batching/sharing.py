"""How often a decode worker steps while a prefill worker on the same card has a queue.

The driver gives each process half of the card, however few requests it serves. A step reads all weights for
any size of batch, so in a burst that half goes to a few streams while most requests wait for their prompt.
"""

from collections.abc import Collection

from .sequence import Sequence, State

_WEIGHT = 2  # of a request that queues, against one that runs
LONGEST_PAUSE = 0.1  # seconds; about as long as a unified worker's streams wait for a chunk


def pause_between_steps(admitted: Collection[Sequence], step_seconds: float) -> float:
    """A lone prompt is no queue, and leaves the streams their even rate."""
    queued = sum(each.state is State.TRANSFER for each in admitted) - 1
    if queued < 1:
        return 0.0
    running = max(1, sum(each.resident for each in admitted))
    return min(_WEIGHT * step_seconds * queued / running, LONGEST_PAUSE)
