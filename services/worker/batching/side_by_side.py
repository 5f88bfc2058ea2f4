"""Side-by-side prefill: prompts get steps of their own, whose forward pass runs aside while decode steps go on.

A step aside uploads its inputs in order with all other steps, and a later one samples its tokens. Only its forward
pass is out of that order, and until it is finished no other step touches its sequences.
"""

from dataclasses import replace

from ..kvcache.manager import KVCacheManager
from ..protocol.scheduler_output import SchedulerOutput
from ..protocol.sequence import Sequence
from .batch_builder import Batch, BatchBuilder, Limits, Queues
from .pacing import Pace

MOST_ASIDE = 3072  # tokens in a step aside, for which each division keeps memory
_MOST_QUEUED = 4  # steps aside


class SideBySideBuilder(BatchBuilder):
    """Puts prompts aside whenever pacing finds that quicker than taking them along in the streams' steps."""

    def __init__(self, kv: KVCacheManager, limits: Limits) -> None:
        super().__init__(kv, limits)
        self._prompts = BatchBuilder(kv, replace(limits, chunk_tokens=min(limits.chunk_tokens, MOST_ASIDE)))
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
        unfinished = [len(each.step.tokens) for each in queues.aside if not each.computed]
        if pace.division and not batch.copying and runs_low(unfinished, pace):
            self._prompts.fill_at(pace, batch, prompts, queues)
            if batch.sequences:
                batch.step.aside = pace.division.decode_sms
                return None
        decodes = ready[: -len(prompts)]
        return self.fill_at(pace, batch, decodes if busy or pace.division else ready, queues)


def runs_low(aside: list[int], pace: Pace) -> bool:
    """Whether steps aside with so many tokens need another. It would start only after the decode steps in flight."""
    return len(aside) < _MOST_QUEUED and sum(aside[1:]) < pace.budget / 2
