"""Runs an EAGLE-3 draft around the target's steps, on the same batch and the same pages.

Before a step with guesses, `guess` fills them in. After every step, `follow` gives the draft's KV the
target's true states, over whatever guessing left there.
"""

from collections.abc import Callable

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor

from ..forward.cuda_graphs import CudaGraphs
from ..forward.input_batch import BatchShape, Inputs, Rows
from ..kernels.device import staged, upload
from ..kernels.operands import Batch
from ..kvcache.allocator import SPARE_PAGE
from ..models.decoder import Decoder
from ..models.eagle import Eagle
from ..protocol.scheduler_output import NewRequestData
from .policy import MOST_ROWS


class EagleProposer:
    def __init__(self, target: Decoder, draft: Eagle, inputs: Inputs, guesses: int, most_tokens: int) -> None:
        self._target, self._draft, self._inputs, self.guesses = target, draft, inputs, guesses
        self._ranks, storage = target.parts.ranks, target.parts.storage
        self._page_size, shape = storage.page_size, (most_tokens, len(draft.taps), target.hidden)
        self.tapped = torch.zeros(shape, dtype=storage.dtype, device=inputs.device)
        # By row: the token after its last, and whether the row is its sequence's latest.
        self._after, self._latest = torch.zeros(2, most_tokens, dtype=torch.int32, device=inputs.device)
        # By slot: the position that its next step starts at, and the token there.
        self._next = torch.zeros(2, inputs.spare_slot + 1, dtype=torch.int32, device=inputs.device)
        self._known: dict[int, list[int]] = {}  # by slot
        self._guessing, self._following = CudaGraphs(), CudaGraphs()

    def add_request(self, new_request: NewRequestData) -> None:
        self._known[new_request.slot] = new_request.tokens

    def capture(self, shapes: list[BatchShape], pad: Callable[[BatchShape], None]) -> None:
        if self._ranks.sizes.pp == 1:
            short = [shape for shape in shapes if not shape.tiles and 1 < shape.rows <= MOST_ROWS]
            self._guessing.capture(short, False, pad, lambda shape, _: self._guess(self._inputs.batch(shape)))
        if self._ranks.last_stage:
            self._following.capture(shapes, False, pad, lambda shape, _: self._follow(*self._shared(shape)))

    def drop_graphs(self) -> None:
        self._guessing.drop()
        self._following.drop()

    def catch_up(self, rows: Rows, shape: BatchShape) -> Tensor:
        """Move the rows of a chained step to where the step before has really ended. Returns how far, [rows]."""
        batch, count = self._inputs.batch(shape), len(rows.slots)
        starts, tokens = self._next.index_select(1, batch.slots[:count])
        lags = upload(rows.starts[rows.run_firsts()], starts.device) - starts
        for each in (batch.positions, batch.lengths, batch.row_starts):
            each[:count].sub_(lags)
        batch.tokens[:count] = tokens
        return lags

    def guess(self, shape: BatchShape) -> None:
        if self._guessing.replay(shape, False) is None:
            self._guess(self._inputs.batch(shape))

    def follow(
        self,
        rows: Rows,
        shape: BatchShape,
        sampled: Tensor | None,
        kept: Tensor | None,
        own: tuple[Batch, Tensor] | None,
    ) -> None:
        """`own` is the batch and the tapped states of a step that does not use the shared buffers."""
        count, device = len(rows.slots), self._inputs.device
        after, latest = self._after[:count], self._latest[:count]
        if sampled is not None:
            after.copy_(sampled)
        if len(chunks := np.flatnonzero(rows.samples == 0)):
            known = [self._known[rows.slots[row]][rows.starts[row] + rows.sizes[row]] for row in chunks]
            after[upload(chunks, device)] = upload(np.array(known, np.int32), device)
        if kept is None:
            latest.fill_(1)
        else:
            latest.copy_(staged(np.roll(rows.guessed(), -1).astype(np.int32), device), non_blocking=True)
            latest.copy_(kept & ~(latest.bool() & kept.roll(-1)))
        if own or self._following.replay(shape, False) is None:
            self._follow(*own or self._shared(shape))

    def _shared(self, shape: BatchShape) -> tuple[Batch, Tensor]:
        return self._inputs.batch(shape), self.tapped[: shape.tokens]

    def _guess(self, batch: Batch) -> Tensor:
        """Each round runs on all rows and settles one more guess of each run. The later rows compute garbage."""
        draft = self._draft
        guessed = (batch.slots == batch.slots.roll(1)) & (batch.positions == batch.positions.roll(1) + 1)
        before = (batch.positions - 1).clamp(min=0) // self._page_size
        stored = draft.latest.view[batch.page_table[batch.slots, before], 0]
        outputs, tokens = stored, draft.predict(stored)
        for _ in range(self.guesses - 1):
            found = draft.forward(outputs.clone(), self._embed(tokens), batch, every=True)
            outputs = torch.where(guessed[:, None], found.roll(1, 0), stored)
            tokens = draft.predict(outputs)
        batch.tokens.copy_(torch.where(guessed, tokens.roll(1), batch.tokens))
        return tokens

    def _follow(self, batch: Batch, tapped: Tensor) -> Tensor:
        draft, count, real = self._draft, len(batch.last), batch.row_sizes > 0
        following = F.pad(batch.tokens[1:], (0, 2)).clamp_(min=0)  # padding rows write to the last
        following[torch.where(real, batch.last, len(batch.tokens))] = self._after[:count]
        outputs = draft.forward(draft.fuse(tapped), self._embed(following[: len(batch.tokens)]), batch)
        ends, latest = batch.row_starts + batch.row_sizes, real & (self._latest[:count] > 0)
        blocks = (ends - 1).clamp(min=0) // self._page_size
        draft.latest.view[torch.where(latest, batch.page_table[batch.row_slots, blocks], SPARE_PAGE), 0] = (
            outputs
        )
        slots = torch.where(latest, batch.row_slots, self._inputs.spare_slot)
        self._next[:, slots] = torch.stack([ends, self._after[:count]])
        return outputs

    def _embed(self, tokens: Tensor) -> Tensor:
        table = self._draft.embedding
        return self._target.embed(tokens) if table is None else table.index_select(0, tokens)
