"""Runs the logits processors of each sequence in a step.

Some processors read the output so far, whose last token may still be on its way from the device. They wait for it
only after this step's forward pass is queued, so the device is busy while the host works out their masks.
"""

from collections.abc import Sequence
from typing import Any

import numpy as np
import torch
from torch import Tensor

from ..kernels.dispatch import kernels_for
from ..protocol.scheduler_output import Fault, LateMask, NewRequestData
from ..structured_output.masks import Masks
from .logits import Logits, LogitsProcessor, SequenceView, full_mask
from .logits_processors import logits_processors
from .output import SamplerOutput
from .thinking_budget import Decode

# The rows of a step that use a processor, with their sequences.
Processed = Sequence[tuple[int, SequenceView]]


class LogitsPipeline:
    """Keeps the processors' state for each slot, and applies them in their order."""

    def __init__(self, vocabulary: int, device: torch.device, decode: Decode | None) -> None:
        self.grammar_masks = Masks()
        self._processors = logits_processors(vocabulary, self.grammar_masks, decode)
        self._vocabulary, self._device = vocabulary, device
        self._mask_kernel = kernels_for(device.type).mask
        self._sequences: dict[int, SequenceView] = {}  # by slot
        self._unread: tuple[SamplerOutput, Processed] | None = None

    def add_request(self, request: NewRequestData) -> None:
        self._sequences.pop(request.slot, None)
        found = ((processor, processor.add_request(request)) for processor in self._processors)
        if states := {processor: state for processor, state in found if state is not None}:
            length = request.prompt_length
            self._sequences[request.slot] = SequenceView(
                states, request.sampling.stop_token_ids, request.tokens[length:]
            )

    def rows_of(self, slots: np.ndarray) -> Processed:
        """slots: [rows], negative where a row does not sample."""
        if not (sequences := self._sequences):
            return []
        return [(row, sequences[slot]) for row, slot in enumerate(slots.tolist()) if slot in sequences]

    def apply(self, rows: Processed, values: Tensor, is_copy: bool) -> Tensor:
        """values: [rows, vocabulary]. If they are a copy, they are float32 and may be changed in place."""
        logits = Logits(values, is_copy, len(rows))
        for processor in self._processors:
            if processor.reads_output and _users(processor, rows):
                self._read_last_tokens()  # which may end some sequences
            if users := _users(processor, rows):
                processor.apply(logits, users)
        return logits.masked(self._mask_kernel)

    def note_output(self, rows: Processed, output: SamplerOutput) -> None:
        """Remember the step that samples the next token of these rows."""
        if readers := reading_output(rows):
            self._unread = output, readers

    def warm_up(self, dtype: torch.dtype) -> None:
        masks = torch.from_numpy(full_mask(self._vocabulary).copy())[None].to(self._device)
        for kind in (dtype, torch.float32):
            self._mask_kernel(masks.new_zeros(1, self._vocabulary, dtype=kind), masks, masks.new_zeros(1))

    def _read_last_tokens(self) -> None:
        if not self._unread:
            return
        (output, readers), self._unread = self._unread, None
        tokens = output.wait()
        for row, sequence in readers:
            if (token := tokens[row]) in sequence.stop_token_ids:  # any later step only overshoots the end
                sequence.end()
            else:
                sequence.output.append(token)


def reading_output(rows: Processed) -> Processed:
    """The rows that cannot be sampled before their previous token is known on the host."""
    return [(row, each) for row, each in rows if any(processor.reads_output for processor in each.states)]


def faults_of(rows: Processed) -> list[Fault | LateMask]:
    return [sequence.fault._replace(row=row) for row, sequence in rows if sequence.fault]


def _users(processor: LogitsProcessor, rows: Processed) -> list[tuple[int, SequenceView, Any]]:
    return [(row, each, each.states[processor]) for row, each in rows if processor in each.states]
