"""Side-by-side prefill on the device: a forward pass on one part of the GPU, while decode steps go on on the other."""

from collections import deque
from collections.abc import Sequence
from functools import cached_property
from typing import NamedTuple

import torch
from torch import Tensor

from ..batching.side_by_side import MOST_TILES
from ..forward.cuda_graphs import CudaGraphs
from ..kernels.operands import Batch, BatchShape
from ..kernels.partition import divide
from ..models.decoder import Decoder
from ..protocol.scheduler_output import SchedulerOutput
from ..sampling.logprobs import PendingLogprobs
from ..sampling.output import SamplerOutput
from .model_runner import ModelRunner, PreparedStep

_DECODE_SMS = 32, 48, 64  # of each division
_MOST_DECODES, _MOST_PROMPTS = 160, 32  # in a division's graphs


class _Division:
    """Two partitions, each with graphs of its own."""

    def __init__(self, decode_sms: int, device: torch.device, hidden: int, chunk_tokens: int) -> None:
        self.decode, self.prefill = divide(device, decode_sms)
        self.decode_graphs, self.prefill_graphs = (
            CudaGraphs(self.decode.stream),
            CudaGraphs(self.prefill.stream),
        )
        # The tokens for which the narrowest matmul, in tiles of 128 by 256, has one for each multiprocessor.
        height = self.prefill.multiprocessors // -(-hidden // 256)
        self.tile = min(128 * max(2, height // -(-height // 6)), chunk_tokens)
        sizes = range(self.tile, min(MOST_TILES * self.tile, chunk_tokens) + 1, self.tile)
        self.shapes = [
            BatchShape(size, min(size, _MOST_PROMPTS), 0, min(size, _MOST_PROMPTS)) for size in sizes
        ]


class _Aside(NamedTuple):
    """Other steps overwrite the shared buffers meanwhile, so it has copies. It keeps all that its stream reads."""

    prepared: PreparedStep
    batch: Batch
    inputs: Tensor | None
    states: Tensor
    division: _Division
    ended: SamplerOutput


class SideBySideRunner(ModelRunner):
    """A model runner that also takes steps aside. See batching/side_by_side.py."""

    @cached_property
    def divisions(self) -> dict[int, _Division]:
        assert isinstance(self.decoder, Decoder)
        sizes = self.inputs.device, self.decoder.hidden, self.chunk_tokens
        return {sms: _Division(sms, *sizes) for sms in _DECODE_SMS}

    @cached_property
    def _aside(self) -> deque[_Aside]:
        return deque()

    @cached_property
    def _words(self) -> Tensor:
        """The batch that the graphs of prefill read."""
        return max((self.inputs.words(each.shapes[-1]) for each in self.divisions.values()), key=len).clone()

    def launch(self, step: SchedulerOutput, beside: Sequence[list[int]]) -> SamplerOutput:
        if not step.aside:
            return super().launch(step, beside)
        prepared, division = self._prepare(step, beside), self.divisions[step.aside]
        prepared.metadata = prepared.metadata._replace(device=prepared.metadata.device.clone())
        shape, plain = (
            prepared.shape,
            not (prepared.uses_lora or prepared.placeholders or prepared.all_positions),
        )
        batch = self._batch(shape, prepared.uses_lora, words := self.inputs.words(shape).clone())
        x = None if plain and shape in division.prefill_graphs.shapes else self._embed(batch, prepared)
        with division.prefill.entered(after=self._aside[-1].division.prefill if self._aside else None):
            if x is None:
                self._words[: len(words)].copy_(words)
                states = division.prefill_graphs.replay(shape, False)
                assert states is not None
                states = states.clone()
            else:
                states = self.decoder.forward(x, batch, every=prepared.all_positions)
            ended = self._without_tokens(0, PendingLogprobs([]))
        self._aside.append(_Aside(prepared, batch, x, states, division, ended))
        return ended

    def rehearse(self, step: SchedulerOutput) -> None:
        if not step.aside:
            return super().rehearse(step)
        with self.divisions[step.aside].prefill.entered(awaited=True):
            return super().rehearse(step)

    def capture(self, shapes: list[BatchShape], uses_lora: bool) -> None:
        super().capture(shapes, uses_lora)
        decodes = [each for each in shapes if not each.prefills and each.rows <= _MOST_DECODES]
        for each in self.divisions.values():
            with each.decode.entered(awaited=True):
                each.decode_graphs.capture(decodes, uses_lora, self._pad, self._forward)
            with each.prefill.entered(awaited=True):
                each.prefill_graphs.capture(each.shapes, False, self._pad_aside, self._forward_aside)

    def drop_graphs(self) -> None:
        super().drop_graphs()
        for each in self.divisions.values():
            each.decode_graphs.drop()
            each.prefill_graphs.drop()

    def _shapes_for(self, step: SchedulerOutput) -> list[BatchShape]:
        return self.divisions[step.aside].shapes if step.aside else self.graphs.shapes

    def _execute(self, step: SchedulerOutput, beside: Sequence[list[int]]) -> SamplerOutput:
        if not step.finishes_aside:
            return super()._execute(step, beside)
        aside = self._aside.popleft()
        return self._finish(aside.prepared, aside.states, (aside.batch, None))

    def _replay(self, shape: BatchShape, uses_lora: bool) -> Tensor | None:
        """Decode keeps to its part while a forward pass runs aside, and otherwise has the whole GPU."""
        division = next((each.division for each in self._aside if not each.ended.has_ended()), None)
        if not (division and shape in division.decode_graphs.shapes):
            return super()._replay(shape, uses_lora)
        with division.decode.entered(awaited=True):
            return division.decode_graphs.replay(shape, uses_lora)

    def _pad_aside(self, shape: BatchShape) -> None:
        self._pad(shape)
        self._words[: len(words := self.inputs.words(shape))].copy_(words)

    def _forward_aside(self, shape: BatchShape, uses_lora: bool) -> Tensor:
        batch = self.inputs.batch(shape, words=self._words)
        return self.decoder.forward(self.decoder.embed(batch.tokens), batch)
