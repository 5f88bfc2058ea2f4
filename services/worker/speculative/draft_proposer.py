"""Runs a draft model around the target's steps, on the same batch and the same pages.

Before a step with draft tokens, it proposes them. After every step, it computes its own KV again from the target's
true hidden states, over whatever proposing left there.
"""

from collections.abc import Callable

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor

from ..forward.cuda_graphs import CudaGraphs
from ..forward.input_batch import Inputs, Rows
from ..kernels.device import staged, upload
from ..kernels.operands import Batch, BatchShape
from ..kvcache.allocator import SPARE_PAGE
from ..models.decoder import Decoder
from ..models.draft import Draft
from ..protocol.scheduler_output import NewRequestData, SchedulerOutput
from ..sampling.sampler import Sampled, Sampler, SamplingMetadata
from .policy import MOST_ROWS
from .proposer import Proposer
from .recurrent_state import StateReplay


class DraftProposer(Proposer):
    """Proposes up to `draft_length` tokens for each sequence, without a wait for the host."""

    writes_pages = True

    def __init__(
        self,
        inputs: Inputs,
        sampler: Sampler,
        replay: StateReplay | None,
        target: Decoder,
        draft: Draft,
        draft_length: int,
        most_tokens: int,
    ) -> None:
        super().__init__(inputs, sampler, replay)
        self._draft, self._draft_length = draft, draft_length
        self._ranks, kv_layout = target.ctx.ranks, target.ctx.kv_layout
        self._page_size, shape = kv_layout.page_size, (most_tokens, len(draft.aux_layers), target.hidden)
        self._aux = torch.zeros(shape, dtype=kv_layout.dtype, device=inputs.device)
        if self._ranks.last_stage:
            # By row, from one round of proposing to the next: the output that predicts a token, and that token.
            self._outputs = self._aux.new_zeros(most_tokens, draft.latest.unit[1])
            self._tokens = torch.zeros(most_tokens, dtype=torch.int32, device=inputs.device)
        # By row: the token after its last, and whether it is the last accepted row of its sequence.
        self._after, self._latest = torch.zeros(2, most_tokens, dtype=torch.int32, device=inputs.device)
        # By slot: the position at which its next step starts, and the token there.
        self._next = torch.zeros(2, inputs.spare_slot + 1, dtype=torch.int32, device=inputs.device)
        self._token_ids: dict[int, list[int]] = {}  # by slot
        self._propose_graphs, self._extend_graphs = CudaGraphs(), CudaGraphs()

    def add_request(self, request: NewRequestData) -> None:
        self._token_ids[request.slot] = request.tokens

    def capture(self, shapes: list[BatchShape], pad: Callable[[BatchShape], None]) -> None:
        if self._ranks.sizes.pp == 1:
            short = [shape for shape in shapes if not shape.prefills and 1 < shape.rows <= MOST_ROWS]
            self._propose_graphs.capture(short, self._draft_length > 1, pad, self._propose)
        if self._ranks.last_stage:
            self._extend_graphs.capture(shapes, False, pad, lambda shape, _: self._extend_shared(shape))

    def drop_graphs(self) -> None:
        self._propose_graphs.drop()
        self._extend_graphs.drop()

    def aux_hidden_states(self, tokens: int) -> Tensor:
        return self._aux[:tokens]

    def before_forward(
        self, step: SchedulerOutput, rows: Rows, shape: BatchShape, metadata: SamplingMetadata
    ) -> None:
        if step.chained:
            self._sampler.shift_noise(rows, metadata, self.move_back(rows, shape), self._draft_length)
        for at in range(np.bincount(rows.sequence_firsts()).max() - 1 if step.num_draft_tokens else 0):
            if self._propose_graphs.replay(shape, at > 0) is None:
                self._propose(shape, at > 0)

    def move_back(self, rows: Rows, shape: BatchShape) -> Tensor:
        """Move each row to where its sequence really stands, and return by how many positions, [rows].

        A chained step was scheduled as if all draft tokens of the step before had been accepted.
        """
        batch, count = self._inputs.batch(shape), len(rows.slots)
        starts, tokens = self._next.index_select(1, batch.slots[:count])
        lags = upload(rows.starts[rows.sequence_firsts()], starts.device) - starts
        for each in (batch.positions, batch.lengths, batch.row_starts):
            each[:count].sub_(lags)
        batch.tokens[:count] = tokens
        return lags

    def after_sampling(
        self, rows: Rows, shape: BatchShape, sampled: Sampled | None, own: tuple[Batch, Tensor | None] | None
    ) -> None:
        count, device = len(rows.slots), self._inputs.device
        after, latest = self._after[:count], self._latest[:count]
        if sampled:
            after.copy_(sampled.tokens)
        if len(chunks := np.flatnonzero(rows.samples == 0)):
            ids = [self._token_ids[rows.slots[row]][rows.starts[row] + rows.sizes[row]] for row in chunks]
            after[upload(chunks, device)] = upload(np.array(ids, np.int32), device)
        if not sampled or (accepted := sampled.accepted) is None:
            latest.fill_(1)
        else:
            latest.copy_(staged(np.roll(rows.is_draft(), -1).astype(np.int32), device), non_blocking=True)
            latest.copy_(accepted & ~(latest.bool() & accepted.roll(-1)))
        if own and own[1] is not None:
            self._extend(own[0], own[1])
        elif self._extend_graphs.replay(shape, False) is None:
            self._extend_shared(shape)

    def _propose(self, shape: BatchShape, continues: bool) -> Tensor:
        """One round, which settles one more draft token of each sequence. Its later rows compute garbage."""
        batch, draft = self._inputs.batch(shape), self._draft
        outputs, tokens = self._outputs[: shape.tokens], self._tokens[: shape.tokens]
        is_draft = (batch.slots == batch.slots.roll(1)) & (batch.positions == batch.positions.roll(1) + 1)
        if continues:
            found = draft.forward(outputs.clone(), draft.embed(tokens), batch, every=True)
            torch.where(is_draft[:, None], found.roll(1, 0), outputs, out=outputs)
        else:
            before = (batch.positions - 1).clamp(min=0) // self._page_size
            outputs.copy_(draft.latest.view[batch.page_table[batch.slots, before], 0])
        tokens.copy_(draft.predict(outputs))
        return torch.where(is_draft, tokens.roll(1), batch.tokens, out=batch.tokens)

    def _extend_shared(self, shape: BatchShape) -> Tensor:
        return self._extend(self._inputs.batch(shape), self._aux[: shape.tokens])

    def _extend(self, batch: Batch, aux: Tensor) -> Tensor:
        """Run the draft model over the step's tokens, and keep each sequence's last output for the next proposal."""
        draft, count, real = self._draft, len(batch.last), batch.row_sizes > 0
        if batch.has_prefill:
            following = F.pad(batch.tokens[1:], (0, 2)).clamp_(min=0)  # padding rows write to the last
            following[torch.where(real, batch.last, len(batch.tokens))] = self._after[:count]
            embedded = draft.embed_following(following[: len(batch.tokens)], aux, batch)
        else:
            embedded = draft.embed(self._after[:count])
        outputs = draft.forward(draft.fuse(aux), embedded, batch)
        ends, latest = batch.row_starts + batch.row_sizes, real & (self._latest[:count] > 0)
        blocks = (ends - 1).clamp(min=0) // self._page_size
        pages = torch.where(latest, batch.page_table[batch.row_slots, blocks], SPARE_PAGE)
        draft.latest.view[pages, 0] = outputs
        slots = torch.where(latest, batch.row_slots, self._inputs.spare_slot)
        self._next[:, slots] = torch.stack([ends, self._after[:count]])
        return outputs
