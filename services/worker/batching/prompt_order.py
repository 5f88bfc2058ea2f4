"""Which prompt a step serves first: short ones overtake long ones, and none starves. Plain policy, with no clock.

Time is measured in the prefill that the worker has done. A prompt is due when, since its arrival, the worker has done
_PATIENCE times what is left of it. Once that much is done, no later prompt of its priority overtakes it.
"""

from ..protocol.sequence import Sequence
from .pacing import Pacing

_PATIENCE = 8
_COST_PER_PRIORITY = 1 << 19  # about the 10 s that a level is worth in the scheduler's queue, for an 8B model


class PromptOrder:
    """Sorts one scheduler's prompts."""

    def __init__(self, pacing: Pacing) -> None:
        self._pacing, self.done = pacing, 0.0

    def on_chunk(self, start: int, size: int) -> None:
        self.done += self._pacing.cost(start, size)

    def due(self, sequence: Sequence) -> float:
        left = self._pacing.cost(sequence.num_scheduled_tokens, sequence.num_unscheduled_tokens)
        return sequence.prefill_done_before + _PATIENCE * left - _COST_PER_PRIORITY * sequence.request.priority
