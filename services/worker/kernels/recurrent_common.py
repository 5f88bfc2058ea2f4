"""What the Triton kernels of Mamba and linear attention layers share."""

import triton
import triton.language as tl
from torch import Tensor

from .operands import Batch, StateRows
from .recurrent_operands import COLUMN_RUN, DraftLog

STEP_ROWS = 32  # of a head's matrix, in a program that advances it by single tokens
LONGEST_RUN = tl.constexpr(16)  # a token and the most that --speculate-tokens allows
_RUN = tl.constexpr(COLUMN_RUN)


def state_arguments(state: StateRows) -> tuple[Tensor, Tensor, int, int, int, int]:
    """A kernel's `pool, table, table_width, first_row, PAGE_STRIDE, PAGE_ROWS`."""
    return (
        state.pool,
        state.table,
        state.table.stride(0),
        state.first,
        state.pool.stride(0),
        state.pool.shape[1],
    )


def logged_rows(log: DraftLog | None, batch: Batch) -> int:
    """The leading rows among which there may be runs."""
    return min(len(batch.lengths), len(log.inputs)) if log else 0


@triton.jit
def run_around(
    row: tl.tensor, slots: tl.tensor, lengths: tl.tensor, logged: tl.tensor, HAS_LOG: tl.constexpr
) -> tl.tuple:
    """How many rows of the same run come before this one, and how many after it."""
    before, after = 0 * row, 0 * row
    if HAS_LOG:
        apart = tl.arange(0, 2 * LONGEST_RUN) - LONGEST_RUN
        real = (row + apart >= 0) & (row + tl.maximum(apart, 0) < logged)
        same_slot = tl.load(slots + row + apart, real) == tl.load(slots + row, row < logged)
        in_step = tl.load(lengths + row + apart, real) == tl.load(lengths + row, row < logged) + apart
        members = (real & same_slot & in_step).to(tl.int32)
        before, after = tl.sum(tl.where(apart < 0, members, 0)), tl.sum(tl.where(apart > 0, members, 0))
    return before, after


@triton.jit
def advanced(decayed: tl.tensor, write: tl.tensor, key: tl.tensor) -> tl.tensor:
    """One explicit operation, so that a replayed token rounds as a decoded one does."""
    return tl.fma(write[:, None], key[None, :], decayed)


@triton.jit
def inputs_at(
    source: tl.tensor, past: tl.tensor, at: tl.tensor, real: tl.tensor, STRIDE: tl.constexpr, PAST: tl.constexpr
) -> tl.tensor:  # fmt: skip
    """The convolution's inputs at these offsets [tokens, 1] from `source`. Those before it come from `past`."""
    found = tl.load(source + at.to(tl.int64) * STRIDE, real & (at >= 0), 0.0).to(tl.float32)
    index = tl.arange(0, past.shape[0])[:, None]
    for each in tl.static_range(PAST):
        found = tl.where(at == each - PAST, tl.sum(tl.where(index == each, past, 0.0), 0)[None, :], found)
    return found


@triton.jit
def state_rows(
    pool: tl.tensor, pages: tl.tensor, rows: tl.tensor,
    PAGE_STRIDE: tl.constexpr, PAGE_ROWS: tl.constexpr, WIDTH: tl.constexpr,
) -> tl.tensor:  # fmt: skip
    """Pointers [rows, WIDTH] to these rows of the state whose line of the table is at `pages`."""
    page = tl.load(pages + rows // PAGE_ROWS).to(tl.int64)
    return pool + (page * PAGE_STRIDE + rows % PAGE_ROWS * WIDTH)[:, None] + tl.arange(0, WIDTH)[None, :]


@triton.jit
def columns_of(columns: tl.tensor, wanted: tl.tensor, COUNT: tl.constexpr) -> tl.tensor:
    """Look up whole runs, so that the compiler sees neighbours and loads them together."""
    starts = tl.load(columns + wanted // _RUN * _RUN, wanted < COUNT, 0)
    return tl.max_contiguous(tl.multiple_of(starts + wanted % _RUN, _RUN), _RUN)


@triton.jit
def rate_and_log_decay(
    inputs: tl.tensor, real: tl.tensor, head: tl.tensor,
    step_columns: tl.tensor, rate_columns: tl.tensor, log_decay: tl.tensor, step_bias: tl.tensor,
) -> tl.tuple:  # fmt: skip
    """A head's rate and the logarithm of its decay, for the tokens whose projections are at `inputs`."""
    step = tl.load(inputs + tl.load(step_columns + head), real, 0.0).to(tl.float32)
    step += tl.load(step_bias + head).to(tl.float32)
    small = tl.exp(-tl.abs(step))
    # Slow heads live on tiny steps, whose digits 1 + small would round away.
    step = tl.maximum(step, 0.0) + tl.where(
        small < 0.01, small * (1 - small * (0.5 - small / 3)), tl.log(1 + small)
    )
    rate = step
    if rate_columns is not None:
        rate = tl.sigmoid(tl.load(inputs + tl.load(rate_columns + head), real, 0.0).to(tl.float32))
    log_step_decay = -tl.exp(tl.load(log_decay + head).to(tl.float32)) * step
    return tl.where(real, rate, 0.0), tl.where(real, log_step_decay, 0.0)
