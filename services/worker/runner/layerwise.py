"""Layer-wise prefill on the device: a step that runs a few layers at a time, with other steps in between."""

from collections.abc import Sequence
from dataclasses import dataclass

import torch
from torch import Tensor

from ..kernels.operands import Batch
from ..models.decoder import Decoder
from ..protocol.scheduler_output import SchedulerOutput
from ..sampling.logprobs import PendingLogprobs
from ..sampling.output import SamplerOutput
from .model_runner import ModelRunner, PreparedStep


@dataclass(slots=True)
class _Paused:
    """A step between two layers. Other steps overwrite the shared buffers meanwhile, so it has copies."""

    prepared: PreparedStep
    x: Tensor
    batch: Batch
    aux: Tensor | None


class LayerwiseModelRunner(ModelRunner):
    """A model runner that also takes steps which name a range of layers."""

    _paused: _Paused | None = None

    def _execute(self, step: SchedulerOutput, beside: Sequence[list[int]]) -> SamplerOutput:
        if not (layers := step.layers):
            return super()._execute(step, beside)
        paused = self._begin(step) if layers.start == 0 else self._paused
        assert paused and isinstance(self.decoder, Decoder)
        paused.x = self.decoder.forward(
            paused.x,
            paused.batch,
            every=paused.prepared.all_positions,
            layers=layers,
            aux_states=paused.aux,
            deepstack=paused.prepared.deepstack,
        )
        self._paused = paused if layers.stop < self.decoder.depth else None
        if self._paused:
            return self._without_tokens(0, PendingLogprobs([]))
        return self._finish(paused.prepared, paused.x, (paused.batch, paused.aux))

    def _begin(self, step: SchedulerOutput) -> _Paused:
        prepared = self._prepare(step, [])
        prepared.metadata = prepared.metadata._replace(device=prepared.metadata.device.clone())
        batch = self._batch(prepared.shape, prepared.uses_lora, self.inputs.words(prepared.shape).clone())
        aux = self.proposer.aux_hidden_states(prepared.shape.tokens)
        aux = None if aux is None else torch.empty_like(aux)
        return _Paused(prepared, self._embed(batch, prepared), batch, aux)
