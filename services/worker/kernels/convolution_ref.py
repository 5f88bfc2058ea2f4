"""The causal convolution before a recurrence, in torch."""

from typing import NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor

from .operands import Batch, StateRows
from .recurrent_operands import UNIT_EPS, Recurrence


class Span(NamedTuple):
    """One row's tokens, and whether it resumes from a saved state."""

    tokens: slice
    slot: Tensor  # [1]
    resumes: bool


def convolve(projected: Tensor, layer: Recurrence, past: StateRows, batch: Batch) -> Tensor:
    """The causal convolution of each channel, then SiLU. Keeps each row's last inputs in `past`.

    A delta net's keys come out with a length of 1, and its queries with one of key_dim ** -0.5.
    projected: [tokens, columns]. Returns [tokens, channels].
    """
    sizes = layer.sizes
    inputs = projected.index_select(1, layer.columns.channels).float()
    filters = layer.filters[:, 0].T.float().contiguous()
    out = inputs.new_zeros(len(inputs), sizes.channels)
    for span in batch.shared(spans):
        before = past.read(span.slot).view(sizes.taps - 1, -1)[:, : sizes.channels]
        line = torch.cat([before if span.resumes else torch.zeros_like(before), inputs[span.tokens]])
        renewed = F.pad(line[-len(before) :], (0, -sizes.channels % sizes.key_dim))
        past.write(span.slot, renewed.view(1, -1, sizes.key_dim))
        for tap, weights in enumerate(filters):
            out[span.tokens].addcmul_(line[tap : tap + len(line) - len(before)], weights)
    out = F.silu(out if layer.filter_bias is None else out + layer.filter_bias)
    if sizes.delta:
        heads = out[:, : sizes.starts[2]].unflatten(1, (2, sizes.groups, sizes.key_dim))
        heads *= (heads.square().sum(-1, keepdim=True) + UNIT_EPS).rsqrt()
        heads[:, 0] *= sizes.key_dim**-0.5
    return out.to(projected.dtype)


def spans(batch: Batch) -> list[Span]:
    """The rows that are not padding."""
    rows = zip(batch.row_firsts.tolist(), batch.row_sizes.tolist(), batch.row_starts.tolist(), strict=True)
    return [
        Span(slice(first, first + size), batch.row_slots[row : row + 1], start > 0)
        for row, (first, size, start) in enumerate(rows)
        if size
    ]
