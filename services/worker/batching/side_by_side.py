"""Side-by-side prefill: prompts get steps of their own, whose forward pass runs aside while decode steps go on.

A step aside uploads its inputs in order with all other steps, and a later one samples its tokens. Only its forward
pass is out of that order, and until it is finished no other step touches its sequences.
"""

from ..kvcache.manager import KVCacheManager
from ..protocol.scheduler_output import SchedulerOutput
from ..protocol.sequence import Sequence
from .batch_builder import Batch, BatchBuilder, Limits, Queues
from .pacing import Pace, Pacing

MOST_TILES = 3  # in a step aside


class SideBySideBuilder(BatchBuilder):
    """Puts prompts aside whenever pacing finds that quicker than taking them along in the streams' steps."""

    def __init__(self, kv: KVCacheManager, limits: Limits) -> None:
        super().__init__(kv, limits)
        self._finishing: Batch | None = None

    def follow_up(self, queues: Queues) -> Batch | None:
        if not (queues.aside and queues.aside[0].computed):
            return None
        self._finishing = queues.aside.popleft()
        return Batch()

    def dispatch(self, batch: Batch) -> tuple[Batch, SchedulerOutput]:
        finishing, self._finishing = self._finishing, None
        return (finishing, SchedulerOutput(finishes_aside=True)) if finishing else (batch, batch.step)

    def fill(self, batch: Batch, ready: list[Sequence], queues: Queues) -> None:
        if busy := {sequence for each in queues.aside for sequence in each.sequences}:
            ready = [each for each in ready if each.num_unscheduled_tokens > 1 or each not in busy]
        if not (prompts := [each for each in ready if each.num_unscheduled_tokens > 1]):
            return super().fill(batch, ready, queues)
        pace = self.pace(ready, queues)
        queued = [len(each.step.tokens) for each in queues.aside if not each.computed]
        if (
            pace.division
            and not batch.copying
            and (tokens := tokens_aside(prompts, self.limits.pacing, pace, queued))
        ):
            BatchBuilder(self.kv, Limits(min(tokens, self.limits.chunk_tokens))).fill(batch, prompts, queues)
            if batch.sequences:
                batch.step.aside = pace.division.decode_sms
                return None
        decodes = ready[: -len(prompts)]
        return self.fill_at(pace, batch, decodes if busy or pace.division else ready, queues)


def tokens_aside(prompts: list[Sequence], pacing: Pacing, pace: Pace, queued: list[int]) -> int:
    """The tokens of a new step aside, behind steps that have so many. They are whole tiles, where that can wait."""
    assert pace.division
    tile, waiting = pace.division.tile, sum(each.num_unscheduled_tokens for each in prompts)
    affordable = min(pacing.affordable(prompts[0].num_scheduled_tokens, pace.budget), MOST_TILES * tile)
    # A new step starts only after the decode steps in flight, so the queue must last until then.
    if sum(queued[1:]) >= min(affordable, 2 * tile) or (waiting < tile and queued[1:]):
        return 0
    return max(1, min(affordable, waiting) // tile) * tile
