"""What the kernels of Mamba and linear attention layers take.

A gated delta net and Mamba2 are one computation. Each head has a matrix S [value dim, key dim], and
for each token S = decay * S + outer(u, key), then out = S query. In a delta net, u is
rate * (value - decay * S key). In Mamba2 it is rate * value, and the output gains skip * value; there
the value, key, query and rate are called x, B, C and dt.
"""

from typing import NamedTuple

import torch
from torch import Tensor

COLUMN_RUN = 16  # key and value dims are multiples of this, so a projection's columns come in such runs
UNIT_EPS = 1e-6  # of a delta net's unit queries and keys


class Sizes(NamedTuple):
    """The sizes of a gated delta net or, without `delta`, of a Mamba2 block."""

    delta: bool
    heads: int
    groups: int  # of neighbouring heads, which share a query and a key
    key_dim: int  # a power of two
    value_dim: int
    taps: int  # of the convolution

    @property
    def values(self) -> int:
        return self.heads * self.value_dim

    @property
    def channels(self) -> int:
        return self.values + 2 * self.groups * self.key_dim

    @property
    def starts(self) -> tuple[int, int, int]:
        """The first channel of the queries, of the keys and of the values."""
        keys = self.groups * self.key_dim
        return (0, keys, 2 * keys) if self.delta else (self.values + keys, self.values, 0)

    @property
    def channel_rows(self) -> int:
        """State is float32 rows of `key_dim`: `values` of them for the matrices, and these for each past input."""
        return -(-self.channels // self.key_dim)


class Columns(NamedTuple):
    """Where each input is in a token's projection, as int32. Checkpoints differ in this order."""

    channels: Tensor  # [channels]
    gates: Tensor  # [values]
    steps: Tensor  # [heads]
    rates: Tensor | None  # [heads], in a delta net


class DraftLog(NamedTuple):
    """What each row of a sequence with draft tokens would do to the state. See speculative/recurrent_state.py."""

    inputs: Tensor  # [rows, channels], of the convolution
    keys: Tensor  # [rows, groups * key dim]
    writes: Tensor  # [rows, values], float32; u above
    decays: Tensor  # [rows, heads], float32

    @classmethod
    def zeros(
        cls, rows: tuple[int, ...], sizes: Sizes, dtype: torch.dtype, device: torch.device
    ) -> "DraftLog":
        widths = sizes.channels, sizes.groups * sizes.key_dim, sizes.values, sizes.heads
        types = zip(widths, (dtype, dtype, torch.float32, torch.float32), strict=True)
        return cls(*(torch.zeros(*rows, width, dtype=kind, device=device) for width, kind in types))


class Recurrence(NamedTuple):
    """A block's sizes, and its weights besides the projections."""

    sizes: Sizes
    columns: Columns
    filters: Tensor  # [channels, 1, taps]
    filter_bias: Tensor | None  # [channels]
    log_decay: Tensor  # [heads]; decay = exp(-exp(log_decay) * softplus(step + step_bias))
    step_bias: Tensor  # [heads]
    skip: Tensor | None  # [heads], in Mamba2
    # With a log, decode rows that continue each other form a *run*, which fills the log and leaves the state alone.
    log: DraftLog | None = None
