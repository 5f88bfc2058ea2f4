"""Layer-wise prefill: a step of prompts runs a few layers at a time, with a decode step between the slices."""

from collections import deque
from dataclasses import replace
from itertools import pairwise

from ..kvcache.manager import KVCacheManager
from ..protocol.scheduler_output import SchedulerOutput
from ..protocol.sequence import Sequence, SequenceState
from .batch_builder import Batch, BatchBuilder, Limits, Queues


class LayerwiseBuilder(BatchBuilder):
    """Cuts a step of prompts into slices of layers, each about as costly as `slice_tokens` through all layers."""

    def __init__(self, kv: KVCacheManager, limits: Limits, num_layers: int, slice_tokens: int) -> None:
        super().__init__(kv, limits)
        self.sliced: Batch | None = None  # the prompts whose last slice has not been launched
        self._num_layers, self._slice_tokens = num_layers, slice_tokens
        self._slices: deque[range] = deque()
        self._decode_next = False

    def follow_up(self, queues: Queues) -> Batch | None:
        """Between slices nothing may move pages, so only the decodes that have theirs continue."""
        decode, self._decode_next = self._decode_next, False
        if decode and not (queues.must_copy or queues.choose_victim()):
            super().fill(batch := Batch(), self._decoding(queues.ready()), queues)
            if batch.sequences:
                return batch
        return Batch() if self.sliced else None  # `dispatch` makes the next slice of an empty batch

    def fill(self, batch: Batch, ready: list[Sequence], queues: Queues) -> None:
        prompt_tokens = sum(size for each in ready if (size := each.num_unscheduled_tokens) > 1)
        is_long = min(prompt_tokens, self.limits.chunk_tokens) > self._slice_tokens
        if is_long and not batch.copying and (decoding := set(self._decoding(ready))):
            super().fill(batch, [each for each in ready if each not in decoding], queues)
            if batch.sequences:
                layers = self._num_layers
                count = min(layers, -(-len(batch.step.tokens) // self._slice_tokens))
                self._slices += (
                    range(*pair) for pair in pairwise(layers * at // count for at in range(count + 1))
                )
                self.sliced = batch
                return
        super().fill(batch, ready, queues)

    def dispatch(self, batch: Batch) -> tuple[Batch, SchedulerOutput]:
        """The first slice carries the step's inputs, and the last one has its output."""
        sliced = self.sliced
        if not sliced or (batch.sequences and batch is not sliced):
            return batch, batch.step
        layers, self._decode_next = self._slices.popleft(), True
        step = replace(sliced.step, layers=layers) if layers.start == 0 else SchedulerOutput(layers=layers)
        if self._slices:
            return Batch(), step
        self.sliced = None
        return sliced, step

    def _decoding(self, ready: list[Sequence]) -> list[Sequence]:
        prompts = self.sliced.sequences if self.sliced else ()
        running = (each for each in ready if each.state is SequenceState.RUNNING)
        return [each for each in running if each.num_unscheduled_tokens == 1 and each not in prompts]
