"""Advances recurrent state by the tokens that a speculative step has accepted, in all layers at once."""

import math

import triton
import triton.language as tl
from torch import Tensor

from .operands import Batch, StateRows
from .recurrent_common import LONGEST_RUN, STEP_ROWS, advanced, inputs_at, state_rows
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
    (layers, log_rows, _), rows = log.writes.shape, math.gcd(sizes.value_dim, STEP_ROWS)
    _replay[(sizes.values // rows + sizes.channel_rows, len(runs), layers)](
        *log, firsts, runs, accepted, batch.slots, state.pool, state.table, state.table.stride(0),
        state.pool.stride(0), state.pool.shape[1], log_rows, sizes.channels, sizes.channel_rows,
        sizes.taps - 1, triton.next_power_of_2(sizes.taps - 1),
        sizes.heads, sizes.groups, sizes.key_dim, sizes.value_dim, rows,
    )  # fmt: skip


@triton.jit(do_not_specialize=["table_width"])
def _replay(
    inputs: tl.tensor, keys: tl.tensor, writes: tl.tensor, decays: tl.tensor, firsts: tl.tensor, runs: tl.tensor,
    accepted: tl.tensor, slots: tl.tensor, pool: tl.tensor, table: tl.tensor, table_width: int,
    PAGE_STRIDE: tl.constexpr, PAGE_ROWS: tl.constexpr, LOG_ROWS: tl.constexpr, CHANNELS: tl.constexpr,
    CHANNEL_ROWS: tl.constexpr, PAST: tl.constexpr, PAST_BLOCK: tl.constexpr, HEADS: tl.constexpr,
    GROUPS: tl.constexpr, KEY_DIM: tl.constexpr, VALUE_DIM: tl.constexpr, ROWS: tl.constexpr,
) -> None:  # fmt: skip
    """One program: one sequence in one layer, for some rows of a matrix, or for one row of the past inputs."""
    VALUES: tl.constexpr = HEADS * VALUE_DIM
    part, run, layer = tl.program_id(0), runs + 2 * tl.program_id(1), tl.program_id(2)
    first, within = tl.load(run), tl.arange(0, LONGEST_RUN)
    count = tl.sum(tl.load(accepted + first + within, within < tl.load(run + 1), 0).to(tl.int32))
    pages, entry = table + tl.load(slots + first) * table_width, layer * LOG_ROWS + first
    across = tl.arange(0, KEY_DIM)
    if part < VALUES // ROWS:
        head, rows = part // (VALUE_DIM // ROWS), part * ROWS + tl.arange(0, ROWS)
        where = state_rows(
            pool, pages, tl.load(firsts + 2 * layer + 1) + rows, PAGE_STRIDE, PAGE_ROWS, KEY_DIM
        )
        state = tl.load(where, eviction_policy="evict_first")
        for at in range(entry, entry + count):
            key = tl.load(keys + (at * GROUPS + head // (HEADS // GROUPS)) * KEY_DIM + across).to(tl.float32)
            state = advanced(
                state * tl.load(decays + at * HEADS + head), tl.load(writes + at * VALUES + rows), key
            )
        tl.debug_barrier()  # a small block is loaded by several warps, and stored by one
        tl.store(where, state)
    else:
        line, tap = part - VALUES // ROWS, tl.arange(0, PAST_BLOCK)
        lines = tl.load(firsts + 2 * layer) + line + tl.minimum(tap, PAST - 1) * CHANNEL_ROWS
        held = state_rows(pool, pages, lines, PAGE_STRIDE, PAGE_ROWS, KEY_DIM)
        channels = line * KEY_DIM + across[None, :]
        kept = (tap[:, None] < PAST) & (channels < CHANNELS)
        source = inputs + entry * CHANNELS + channels
        renewed = inputs_at(
            source, tl.load(held, kept, 0.0), tap[:, None] + (count - PAST), kept, CHANNELS, PAST
        )
        tl.debug_barrier()
        tl.store(held, renewed, tap[:, None] < PAST)
