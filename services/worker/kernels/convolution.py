"""The causal convolution before a recurrence.

One kernel runs along a step's tokens as if they were one sequence. A second then redoes the start of
each row from its state, and renews that state; for decode rows, it is the only one.
"""

import triton
import triton.language as tl
from torch import Tensor

from .elementwise import pairwise_sum
from .launch import await_inputs, early_start
from .operands import Batch, StateRows
from .recurrent_common import columns_of, inputs_at, logged_rows, run_around, state_arguments, state_rows
from .recurrent_operands import UNIT_EPS, Recurrence

_TOKENS = 16  # of a program that runs along them
_UNIT_EPS = tl.constexpr(UNIT_EPS)


def convolve(projected: Tensor, layer: Recurrence, past: StateRows, batch: Batch) -> Tensor:
    # Either kernel may compute a token, so the compiler must not fuse operations in one that it leaves in the other.
    sizes, tokens = layer.sizes, len(projected)
    options = early_start(projected.device) | {"enable_fp_fusion": False}
    out = projected.new_empty(tokens, sizes.channels)
    shared = (
        projected, layer.columns.channels, layer.filters, layer.filter_bias, out, projected.stride(0),
        sizes.channels, sizes.key_dim, sizes.taps, sizes.groups if sizes.delta else 0,
    )  # fmt: skip
    if batch.has_prefill:
        _along[(sizes.channel_rows, triton.cdiv(tokens, _TOKENS))](*shared, tokens, _TOKENS, **options)
    _row_starts[(sizes.channel_rows, len(batch.last))](
        *shared, batch.row_firsts, batch.row_sizes, batch.row_slots, batch.row_starts,
        layer.log.inputs if layer.log else None, batch.lengths, logged_rows(layer.log, batch),
        *state_arguments(past), triton.next_power_of_2(sizes.taps - 1), num_warps=2, **options,
    )  # fmt: skip
    return out


@triton.jit
def _activated(
    total: tl.tensor, bias: tl.tensor, channels: tl.tensor, CHANNELS: tl.constexpr, UNIT_HEADS: tl.constexpr
) -> tl.tensor:
    """total: [tokens, key dim], which in a delta net's first programs is one head of queries or keys."""
    if bias is not None:
        total += tl.load(bias + channels, channels < CHANNELS, 0.0).to(tl.float32)
    total *= tl.sigmoid(total)
    if UNIT_HEADS > 0:
        head = tl.program_id(0)
        squares = (pairwise_sum(total * total) + _UNIT_EPS) * tl.where(head < UNIT_HEADS, total.shape[1], 1)
        total *= tl.where(head < 2 * UNIT_HEADS, tl.rsqrt(squares), 1.0)
    return total


@triton.jit(do_not_specialize=["tokens"])
def _along(
    projected: tl.tensor, columns: tl.tensor, filters: tl.tensor, bias: tl.tensor, out: tl.tensor,
    STRIDE: tl.constexpr, CHANNELS: tl.constexpr, WIDTH: tl.constexpr, TAPS: tl.constexpr,
    UNIT_HEADS: tl.constexpr, tokens: int, TOKENS: tl.constexpr, EARLY: tl.constexpr,
) -> None:  # fmt: skip
    across = tl.program_id(0) * WIDTH + tl.arange(0, WIDTH)
    source, channels = projected + columns_of(columns, across, CHANNELS)[None, :], across[None, :]
    token = (tl.program_id(1) * TOKENS + tl.arange(0, TOKENS)).to(tl.int64)[:, None]
    real = (token < tokens) & (channels < CHANNELS)
    await_inputs(EARLY)
    total = tl.zeros([TOKENS, WIDTH], tl.float32)
    for tap in tl.static_range(TAPS):
        at = token + (tap + 1 - TAPS)
        weights = tl.load(filters + channels * TAPS + tap, channels < CHANNELS, 0.0).to(tl.float32)
        total = tl.fma(weights, tl.load(source + at * STRIDE, real & (at >= 0), 0.0).to(tl.float32), total)
    tl.store(out + token * CHANNELS + channels, _activated(total, bias, channels, CHANNELS, UNIT_HEADS), real)


@triton.jit(do_not_specialize=["logged", "table_width", "first_row"])
def _row_starts(
    projected: tl.tensor, columns: tl.tensor, filters: tl.tensor, bias: tl.tensor, out: tl.tensor,
    STRIDE: tl.constexpr, CHANNELS: tl.constexpr, WIDTH: tl.constexpr, TAPS: tl.constexpr,
    UNIT_HEADS: tl.constexpr, firsts: tl.tensor, counts: tl.tensor, slots: tl.tensor, starts: tl.tensor,
    log: tl.tensor, lengths: tl.tensor, logged: int,
    pool: tl.tensor, table: tl.tensor, table_width: int, first_row: int,
    PAGE_STRIDE: tl.constexpr, PAGE_ROWS: tl.constexpr, TOKENS: tl.constexpr, EARLY: tl.constexpr,
) -> None:  # fmt: skip
    """One program: one row of the batch, for the channels of one row of the state."""
    PAST: tl.constexpr = TAPS - 1
    across = tl.program_id(0) * WIDTH + tl.arange(0, WIDTH)
    row = tl.program_id(1)
    first, count = tl.load(firsts + row).to(tl.int64), tl.load(counts + row)
    before, after = run_around(row, slots, lengths, logged, log is not None)
    source = projected + (first - before) * STRIDE + columns_of(columns, across, CHANNELS)[None, :]
    channels, token = across[None, :], tl.arange(0, TOKENS)[:, None]
    pages = table + tl.load(slots + row) * table_width
    resumes = tl.load(starts + row) > before
    rows = first_row + tl.program_id(0) + tl.minimum(tl.arange(0, TOKENS), PAST - 1) * tl.num_programs(0)
    state = state_rows(pool, pages, rows, PAGE_STRIDE, PAGE_ROWS, WIDTH)
    await_inputs(EARLY)
    if count == 0:
        return
    kept = (token < PAST) & (channels < CHANNELS)
    past = tl.where(resumes, tl.load(state, kept, 0.0), 0.0)
    total = tl.zeros([TOKENS, WIDTH], tl.float32)
    for tap in tl.static_range(TAPS):
        weights = tl.load(filters + channels * TAPS + tap, channels < CHANNELS, 0.0).to(tl.float32)
        at = token + (before + tap - PAST)
        total = tl.fma(weights, inputs_at(source, past, at, kept & (token < count), STRIDE, PAST), total)
    renewed = inputs_at(source, past, token + (before + count - PAST), kept, STRIDE, PAST)
    activated = _activated(total, bias, channels, CHANNELS, UNIT_HEADS)
    tl.store(out + (first + token) * CHANNELS + channels, activated, kept & (token < count))
    tl.debug_barrier()  # a small block is loaded by several warps, and stored by one
    if before + after == 0:
        tl.store(state, renewed, token < PAST)
    elif log is not None:  # the newest of the inputs is the row's own
        tl.store(log + (row + token - (PAST - 1)) * CHANNELS + channels, renewed, kept & (token == PAST - 1))
