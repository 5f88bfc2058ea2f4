"""Speculative decoding on the device: three hooks around the forward pass, and the verification of draft tokens.

A draft token is a row of one token that follows a row of the same slot. Every row is sampled with the noise of its own
position, and a draft token is accepted while it equals the sample before it. So the output is the same with or
without speculation.
"""

from collections.abc import Callable

import numpy as np
import torch
from torch import Tensor

from ..forward.input_batch import Inputs, Rows
from ..kernels.device import upload
from ..kernels.operands import Batch, BatchShape
from ..protocol.scheduler_output import Fault, LateMask, NewRequestData, SchedulerOutput
from ..sampling.logprobs import PendingLogprobs
from ..sampling.output import end_step
from ..sampling.sampler import Sampled, Sampler, SamplingMetadata
from .recurrent_state import StateReplay


class Proposer:
    """Verifies draft tokens that arrive with the step, as n-gram drafts do. A draft model overrides the other hooks."""

    writes_pages = False  # whether `after_sampling` does

    def __init__(self, inputs: Inputs, sampler: Sampler, replay: StateReplay | None) -> None:
        self._inputs, self._sampler, self._replay = inputs, sampler, replay

    def add_request(self, request: NewRequestData) -> None:
        """A sequence takes over a slot."""

    def capture(self, shapes: list[BatchShape], pad: Callable[[BatchShape], None]) -> None:
        """Capture the draft model's CUDA graphs."""

    def warm_up(self) -> None:
        """Load the kernels that only a step with draft tokens needs. The last step must have been of one spare row."""
        if self._replay:
            self._replay.warm_up(self._inputs.batch(BatchShape(1, 1, 1, 0)))

    def drop_graphs(self) -> None:
        """Free them."""

    def aux_hidden_states(self, tokens: int) -> Tensor | None:
        """Where the target model writes the hidden states that the draft model reads, [tokens, layers, hidden]."""
        return None

    def before_forward(
        self, step: SchedulerOutput, rows: Rows, shape: BatchShape, metadata: SamplingMetadata
    ) -> None:
        """Write the draft tokens into the uploaded batch."""

    def verify(self, rows: Rows, shape: BatchShape, logits: Tensor, metadata: SamplingMetadata) -> Sampled:
        """Sample a step that has draft tokens. logits: [rows, vocabulary]."""
        batch = self._inputs.batch(shape)
        given = batch.tokens[: len(logits)]
        if self._sampler.depends_on_output(metadata):
            sampled = self._sample_by_position(rows, given, logits, metadata)
        else:
            sampled = self._sampler.sample(logits, metadata)
        misses = (given != sampled.tokens.roll(1)).cumsum(0)
        accepted = misses == misses.index_select(0, upload(rows.sequence_firsts(), given.device))
        if self._replay:
            self._replay.commit(rows, accepted, batch)
        return sampled._replace(accepted=accepted)

    def after_sampling(
        self, rows: Rows, shape: BatchShape, sampled: Sampled | None, own: tuple[Batch, Tensor | None] | None
    ) -> None:
        """Catch up with the target. `own` has the batch and aux hidden states of a step with buffers of its own."""

    def _sample_by_position(
        self, rows: Rows, given: Tensor, logits: Tensor, metadata: SamplingMetadata
    ) -> Sampled:
        """For penalties and logits processors, which must see each accepted token and no other.

        Each round samples one position of every sequence. The rows after a rejected draft token are not sampled.
        """
        is_draft, given_ids = [*rows.is_draft().tolist(), False], given.tolist()
        tokens, faults = torch.zeros_like(given), list[Fault | LateMask]()
        active = [row for row in range(len(given_ids)) if not is_draft[row]]
        while active:
            index = upload(np.array(active), given.device)
            chosen = SamplingMetadata(metadata.host[active], metadata.device[index])
            sampled = self._sampler.sample_locally(logits[index], chosen)
            tokens[index] = sampled.tokens
            faults += [fault._replace(row=active[fault.row]) for fault in sampled.faults]
            output = end_step(given.device, sampled.tokens, PendingLogprobs([]), [])
            self._sampler.processors.note_output(sampled.processed, output)
            results = zip(active, output.wait(), strict=True)
            active = [row + 1 for row, token in results if is_draft[row + 1] and given_ids[row + 1] == token]
        if self._sampler.processors.rows_of(metadata.host["slot"]):
            # Once, as in `sample`: TP ranks may differ in their number of rounds.
            self._sampler.agree_on(tokens)
        return Sampled(tokens, faults)
