"""How decode attention divides its work: each row's context is cut into *splits*, whose results are then merged.

The cuts lie at multiples of a size that depends on the row's own length alone. So a long row is read by the whole GPU
in any batch, and its sums have the same order beside any other rows. Kernels find the splits from the lengths on the
device, so one CUDA graph serves all lengths.
"""

import math
from typing import NamedTuple

import torch
import triton
import triton.language as tl
from torch import Tensor

from .launch import await_inputs, early_start, multiprocessors

LOG2_E = tl.constexpr(math.log2(math.e))
_LEAST = tl.constexpr(64)  # positions in a split


class Splitting(NamedTuple):
    """A split has `size` positions, unless its row would then have much fewer than `few` splits, or over `most`.

    All three are powers of two. A window of 0 is none.
    """

    size: int
    few: int
    most: int
    window: int = 0

    @property
    def capacity(self) -> int:
        """The most splits of a row. A window may start inside one."""
        return self.most + bool(self.window)


class Partials(NamedTuple):
    """The results of each row's splits."""

    values: Tensor  # [rows, heads, capacity, dim]
    weights: Tensor  # [rows, heads, capacity], float32 logarithms in base 2

    @classmethod
    def empty(
        cls, lengths: Tensor, heads: int, dim: int, splitting: Splitting, dtype: torch.dtype = torch.float32
    ) -> "Partials":
        values = lengths.new_empty(len(lengths), heads, splitting.capacity, dim, dtype=dtype)
        return cls(values, values.new_empty(values.shape[:3], dtype=torch.float32))


def padded_rows(lengths: Tensor) -> int:
    """The ROWS of `list_splits`. All usual batches share one, so that a kernel is compiled once."""
    return max(256, triton.next_power_of_2(len(lengths)))


def decode_grid(lengths: Tensor, splitting: Splitting, head_groups: int, programs: int) -> tuple[int, int]:
    """Groups of heads, by programs that share the splits. A multiprocessor gets up to `programs` of them."""
    enough = triton.cdiv(programs * multiprocessors(lengths.device), head_groups)
    return head_groups, min(len(lengths) * splitting.capacity, enough)


def merge_splits(
    partials: Partials, lengths: Tensor, splitting: Splitting, out: Tensor, sinks: Tensor | None = None
) -> None:
    """Write the first rows of `out`. Those of padding become zeros."""
    rows, heads, capacity, dim = partials.values.shape
    width = min(128, max(16, triton.next_power_of_2(dim)))
    _merge[(rows * heads, triton.cdiv(dim, width))](
        *partials,
        lengths,
        out,
        sinks,
        heads,
        capacity,
        dim,
        width,
        *splitting,
        num_warps=1,
        **early_start(out.device),
    )


@triton.jit
def cut(
    length: tl.tensor, SIZE: tl.constexpr, FEW: tl.constexpr, MOST: tl.constexpr, WINDOW: tl.constexpr
) -> tl.tuple:
    """The lowest position that a row sees, the size of its splits, and their number."""
    lowest = tl.maximum(length - WINDOW, 0) if WINDOW > 0 else length * 0
    below = length - lowest - 1  # becomes one less than the next power of two
    for shift in tl.static_range(5):
        below |= below >> (1 << shift)
    size = tl.maximum(tl.minimum((below + 1) // FEW, SIZE), tl.maximum((below + 1) // MOST, _LEAST))
    return lowest, size, (length + size - 1) // size - lowest // size


@triton.jit
def list_splits(
    lengths: tl.tensor, rows: int, ROWS: tl.constexpr,
    SIZE: tl.constexpr, FEW: tl.constexpr, MOST: tl.constexpr, WINDOW: tl.constexpr,
) -> tl.tensor:  # fmt: skip
    """Numbers the splits of all rows, and returns the running total after each row: [ROWS]."""
    each = tl.arange(0, ROWS)
    return tl.cumsum(cut(tl.load(lengths + each, each < rows, 0), SIZE, FEW, MOST, WINDOW)[2], 0)


@triton.jit
def find_split(
    number: tl.tensor, ends: tl.tensor, lengths: tl.tensor,
    SIZE: tl.constexpr, FEW: tl.constexpr, MOST: tl.constexpr, WINDOW: tl.constexpr,
) -> tl.tuple:  # fmt: skip
    """The row of the split with this number, its index in the row, and the range of its positions."""
    row = tl.sum((ends <= number).to(tl.int32))
    length, split = tl.load(lengths + row), number - tl.max(tl.where(ends <= number, ends, 0))
    lowest, size, _ = cut(length, SIZE, FEW, MOST, WINDOW)
    first = (lowest // size + split) * size
    return row, split, tl.maximum(first, lowest), tl.minimum(first + size, length)


@triton.jit
def _merge(
    values: tl.tensor, weights: tl.tensor, lengths: tl.tensor, out: tl.tensor, sinks: tl.tensor,
    HEADS: tl.constexpr, CAPACITY: tl.constexpr, DIM: tl.constexpr, WIDTH: tl.constexpr,
    SIZE: tl.constexpr, FEW: tl.constexpr, MOST: tl.constexpr, WINDOW: tl.constexpr, EARLY: tl.constexpr,
) -> None:  # fmt: skip
    """One program: the weighted mean of one head's splits, for WIDTH of its dims."""
    AT_ONCE: tl.constexpr = 16
    head, dims = tl.program_id(0).to(tl.int64), tl.program_id(1) * WIDTH + tl.arange(0, WIDTH)
    _, _, count = cut(tl.load(lengths + head // HEADS), SIZE, FEW, MOST, WINDOW)
    acc, highest, total = tl.zeros([WIDTH], tl.float32), -1e30, 0.0
    if sinks is not None:
        highest, total = tl.load(sinks + head % HEADS) * LOG2_E, 1.0
    await_inputs(EARLY)
    for first in range(0, count, AT_ONCE):
        split = first + tl.arange(0, AT_ONCE)[:, None]
        logs = tl.load(weights + head * CAPACITY + split, split < count, -float("inf"))
        parts = tl.load(values + (head * CAPACITY + split) * DIM + dims, (split < count) & (dims < DIM), 0.0)
        higher = tl.maximum(highest, tl.max(logs))
        shares, rescale = tl.exp2(logs - higher), tl.exp2(highest - higher)
        acc = acc * rescale + tl.sum(parts * shares, 0)
        total, highest = total * rescale + tl.sum(shares), higher
    tl.store(out + head * DIM + dims, acc / tl.maximum(total, 1e-30), dims < DIM)
