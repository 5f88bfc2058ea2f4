"""The causal convolution before a recurrence, in torch."""

from typing import NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor

from .operands import Batch, StateRows
from .recurrent_operands import UNIT_EPS, Recurrence, Sizes


class Span(NamedTuple):
    """The tokens of one row or one run, and whether it resumes from a saved state."""

    tokens: slice
    slot: Tensor  # [1]
    resumes: bool
    is_run: bool = False


def convolve(projected: Tensor, layer: Recurrence, past: StateRows, batch: Batch) -> Tensor:
    """The causal convolution of each channel, then SiLU. Keeps each row's last inputs in `past`.

    A delta net's keys come out with a length of 1, and its queries with one of key_dim ** -0.5.
    projected: [tokens, columns]. Returns [tokens, channels].
    """
    sizes = layer.sizes
    inputs = projected.index_select(1, layer.columns.channels).float()
    filters = layer.filters[:, 0].T.float().contiguous()
    out = inputs.new_zeros(len(inputs), sizes.channels)
    for span in spans(batch, layer):
        before = read_past(past, span.slot, sizes)
        line = torch.cat([before if span.resumes else torch.zeros_like(before), inputs[span.tokens]])
        if span.is_run and layer.log:
            layer.log.inputs[span.tokens] = inputs[span.tokens]
        else:
            keep_last(line, past, span.slot, sizes)
        for tap, weights in enumerate(filters):
            out[span.tokens].addcmul_(line[tap : tap + len(line) - len(before)], weights)
    out = F.silu(out if layer.filter_bias is None else out + layer.filter_bias)
    if sizes.delta:
        heads = out[:, : sizes.starts[2]].unflatten(1, (2, sizes.groups, sizes.key_dim))
        heads *= (heads.square().sum(-1, keepdim=True) + UNIT_EPS).rsqrt()
        heads[:, 0] *= sizes.key_dim**-0.5
    return out.to(projected.dtype)


def read_past(past: StateRows, slot: Tensor, sizes: Sizes) -> Tensor:
    """A sequence's last inputs, [taps - 1, channels]."""
    return past.read(slot).view(sizes.taps - 1, -1)[:, : sizes.channels]


def keep_last(inputs: Tensor, past: StateRows, slot: Tensor, sizes: Sizes) -> None:
    last = F.pad(inputs[1 - sizes.taps :], (0, -sizes.channels % sizes.key_dim))
    past.write(slot, last.view(1, -1, sizes.key_dim))


def spans(batch: Batch, layer: Recurrence) -> list[Span]:
    """The rows that are not padding. With a log, the rows of a run make one span."""
    return batch.shared(_spans, len(layer.log.inputs) if layer.log else 0)


def _spans(batch: Batch, logged: int) -> list[Span]:
    found, following = list[Span](), None
    columns = batch.row_firsts, batch.row_sizes, batch.row_starts, batch.row_slots, batch.row_chunks
    for row, (first, size, start, slot, chunk) in enumerate(torch.stack(columns, 1).tolist()):
        if size and not chunk and row < logged and (slot, start) == following:
            found[-1] = found[-1]._replace(tokens=slice(found[-1].tokens.start, first + 1), is_run=True)
        elif size:
            found.append(Span(slice(first, first + size), batch.row_slots[row : row + 1], start > 0))
        following = slot, start + size
    return found
