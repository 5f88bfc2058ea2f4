"""Advances recurrent state by the tokens that a speculative step has accepted, in torch."""

import torch
from torch import Tensor

from .convolution_ref import keep_last, read_past
from .operands import Batch, StateRows
from .recurrent_operands import DraftLog, Sizes


def replay(
    log: DraftLog,
    sizes: Sizes,
    state: StateRows,
    firsts: Tensor,
    runs: Tensor,
    accepted: Tensor,
    batch: Batch,
) -> None:
    """Apply the accepted rows of each run to the state of every layer.

    log: with a leading dimension for the layers. state: of any of them, which differ only in their first row.
    firsts: [layers, 2], int32, the first row of each layer's past inputs and of its matrices.
    runs: [sequences with draft tokens, 2], int32, the first row of each and its number of rows.
    accepted: [rows], bool; in a run, the first and then any number of those that follow it.
    """
    members, taps = sizes.heads // sizes.groups, sizes.taps - 1
    for first, size in runs.tolist():
        slot, rows = batch.slots[first : first + 1], range(first, first + int(accepted[first:][:size].sum()))
        for layer, (past_at, matrices_at) in enumerate(firsts.tolist()):
            inputs, keys, writes, decays = (each[layer, rows].float() for each in log)
            past = state._replace(first=past_at, rows=taps * sizes.channel_rows)
            keep_last(torch.cat([read_past(past, slot, sizes), inputs]), past, slot, sizes)
            matrices = state._replace(first=matrices_at, rows=sizes.values)
            held = matrices.read(slot).view(sizes.groups, members, sizes.value_dim, sizes.key_dim)
            for key, write, decay in zip(keys, writes, decays, strict=True):
                held.mul_(decay.view(-1, members, 1, 1))
                held.addcmul_(write.view(*held.shape[:3], 1), key.view(sizes.groups, 1, 1, -1))
            matrices.write(slot, held.view(1, -1, sizes.key_dim))
