"""Side-by-side prefill on the device: a forward pass that keeps to a part of the GPU, while other steps go on."""

from collections import deque
from collections.abc import Sequence
from functools import cached_property
from typing import NamedTuple

import torch
from torch import Tensor

from ..kernels.operands import Batch
from ..kernels.partition import Partition, all_but
from ..protocol.scheduler_output import SchedulerOutput
from ..sampling.logprobs import PendingLogprobs
from ..sampling.output import SamplerOutput
from .model_runner import ModelRunner, PreparedStep

DIVISIONS = (
    24,
    32,
    48,
)  # the SMs that a forward pass aside can leave to decode, which also takes any that idle


class _Aside(NamedTuple):
    """Other steps overwrite the shared buffers meanwhile, so it has copies. It keeps all that its stream reads."""

    prepared: PreparedStep
    batch: Batch
    inputs: Tensor
    states: Tensor
    partition: Partition


class SideBySideRunner(ModelRunner):
    """A model runner that also takes steps aside. See batching/side_by_side.py."""

    @cached_property
    def _partitions(self) -> dict[int, Partition]:
        return {sms: all_but(sms, self.inputs.device) for sms in DIVISIONS}

    @cached_property
    def _aside(self) -> deque[_Aside]:
        return deque()

    def launch(self, step: SchedulerOutput, beside: Sequence[list[int]]) -> SamplerOutput:
        if not step.aside:
            return super().launch(step, beside)
        prepared, partition = self._prepare(step, beside), self._partitions[step.aside]
        prepared.metadata = prepared.metadata._replace(device=prepared.metadata.device.clone())
        batch = self._batch(prepared.shape, prepared.uses_lora, copy=True)
        inputs = self._embed(batch, prepared)
        with partition.entered(after=self._aside[-1].partition if self._aside else None):
            states = self.decoder.forward(inputs, batch, every=prepared.all_positions)
            ended = self._without_tokens(0, PendingLogprobs([]))
        self._aside.append(_Aside(prepared, batch, inputs, states, partition))
        return ended

    def rehearse(self, step: SchedulerOutput) -> None:
        if not step.aside:
            return super().rehearse(step)
        with self._partitions[step.aside]._replace(stream=torch.cuda.current_stream()).entered():
            return super().rehearse(step)

    def _execute(self, step: SchedulerOutput, beside: Sequence[list[int]]) -> SamplerOutput:
        if not step.finishes_aside:
            return super()._execute(step, beside)
        prepared, batch, _, states, _ = self._aside.popleft()
        return self._finish(prepared, states, (batch, None))
