"""Speculation over Mamba and linear attention layers, whose state cannot take a rejected token back.

So a sequence with draft tokens reads its state in the forward pass, but does not write it. The layers log what each
of its rows would add, which is a few vectors where the state is matrices. Once the step knows which tokens it
accepts, one kernel replays those. Between steps the pages then hold the true state, as without speculation, and a
handoff, a swap or a migration need know nothing of this.
"""

import numpy as np
import torch
from torch import Tensor

from ..forward.input_batch import Rows
from ..kernels.device import upload
from ..kernels.operands import Batch
from ..kernels.recurrent_operands import DraftLog
from ..layers.linear_attention import LinearAttention
from ..models.decoder import Decoder
from .policy import MOST_ROWS


class StateReplay:
    """Gives each recurrent layer of a decoder its log, and replays the accepted rows."""

    def __init__(self, decoder: Decoder) -> None:
        attentions = (layer.attention for layer in decoder.layers)
        blocks = [each for each in attentions if isinstance(each, LinearAttention)]
        ctx, self._sizes, self._state = decoder.ctx, blocks[0].recurrence.sizes, blocks[0].ssm_state
        self._replay = ctx.pair("replay").replay
        self._log = DraftLog.zeros((len(blocks), MOST_ROWS), self._sizes, ctx.kv_layout.dtype, ctx.device)
        for block, *own in zip(blocks, *self._log, strict=True):
            block.recurrence = block.recurrence._replace(log=DraftLog(*own))
        firsts = [(block.conv_state.first, block.ssm_state.first) for block in blocks]
        self._firsts = torch.tensor(firsts, dtype=torch.int32, device=ctx.device)

    def commit(self, rows: Rows, accepted: Tensor, batch: Batch) -> None:
        """accepted: [rows], bool, of a step with draft tokens."""
        runs = np.stack(np.unique(rows.sequence_firsts(), return_counts=True), 1).astype(np.int32)
        self._launch(runs[runs[:, 1] > 1], accepted, batch)

    def warm_up(self, batch: Batch) -> None:
        """Compile and load the kernel. The batch's first row must have the spare slot."""
        self._launch(np.array([[0, 1]], np.int32), batch.slots[:1] < 0, batch)

    def _launch(self, runs: np.ndarray, accepted: Tensor, batch: Batch) -> None:
        state, on_device = self._state.operands(batch), upload(runs, accepted.device)
        self._replay(self._log, self._sizes, state, self._firsts, on_device, accepted, batch)
