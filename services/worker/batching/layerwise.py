"""Layer-wise prefill: a step of prompts runs a few layers at a time, and running streams get a step in between."""

from collections import deque
from dataclasses import replace
from itertools import pairwise

from ..kvcache.allocator import pages_for
from ..protocol.scheduler_output import SchedulerOutput
from ..protocol.sequence import Sequence, SequenceState
from .batch_builder import Limits, Plan


class LayerwisePrefill:
    def __init__(self, limits: Limits) -> None:
        self.halted: Plan | None = None
        self.streams_next = False
        self._limits = limits
        self._left: deque[range] = deque()

    def streams(self, ready: list[Sequence]) -> list[Sequence]:
        """Those that decode."""
        prompts = self.halted.sequences if self.halted else ()
        decoding = (
            each for each in ready if each.state is SequenceState.RUNNING and each.known - each.planned == 1
        )
        return [each for each in decoding if each not in prompts]

    def worth_it(self, ready: list[Sequence]) -> bool:
        if not self._limits.layerwise_tokens or not self.streams(ready):
            return False
        waiting = sum(each.known - each.planned for each in ready if each.known - each.planned > 1)
        return min(waiting, self._limits.chunk_tokens) > self._limits.layerwise_tokens

    def begin(self, plan: Plan) -> None:
        depth = self._limits.layers
        count = min(depth, pages_for(len(plan.step.tokens), self._limits.layerwise_tokens))
        self.halted = plan
        self._left += (range(*pair) for pair in pairwise(depth * at // count for at in range(count + 1)))

    def next(self) -> tuple[Plan, SchedulerOutput]:
        """The prompts' next turn, and what to commit when it ends. Only the last has a result."""
        assert self.halted
        plan, layers, self.streams_next = self.halted, self._left.popleft(), True
        step = replace(plan.step, layers=layers) if layers.start == 0 else SchedulerOutput(layers=layers)
        if self._left:
            return Plan(), step
        self.halted = None
        return plan, step
