"""A recurrence over rows of many tokens, as matmuls over chunks of them.

What does not depend on the state is computed for all chunks at once. A second kernel then carries
each state through its row's chunks, in registers. These Triton kernels serve the GPUs and sizes that those in
hopper/ do not.
"""

import math

import torch
import triton
import triton.language as tl
from torch import Tensor

from .hopper import recurrence as hopper
from .launch import await_inputs, early_start, is_hopper
from .operands import Batch, StateRows
from .recurrent_common import rate_and_log_decay, state_arguments, state_rows
from .recurrent_operands import Recurrence
from .tiles import TILE_TOKENS

_ROWS = 32  # of a head's matrix, in one program
_ROWS_OF_BATCH = 8  # side by side; a program for every row that might be a chunk would mostly be idle


def recur_chunks(
    mixed: Tensor, projected: Tensor, layer: Recurrence, matrices: StateRows, batch: Batch, out: Tensor
) -> None:
    sizes, columns, tokens, early = layer.sizes, layer.columns, len(mixed), early_start(mixed.device)
    fits = mixed.itemsize * sizes.key_dim <= 256
    chunk = 64 if fits and mixed.itemsize == 2 else 32 if fits else 16
    reads = mixed.new_empty(tokens, sizes.heads, chunk)
    # No entry is above 1, so float16 has the range; and with repeated keys, bfloat16 has too few digits.
    solved_type = torch.float16 if mixed.itemsize == 2 else mixed.dtype
    solved = torch.empty_like(reads, dtype=solved_type) if sizes.delta else None
    decays = mixed.new_empty(sizes.heads, 2, tokens, dtype=torch.float32)
    if hopper.suits(mixed, sizes):
        hopper.recur_chunks(mixed, projected, (reads, solved, decays), layer, matrices, batch, out)
        return
    shared = (
        mixed, reads, solved, decays, tokens,
        sizes.channels, *sizes.starts[:2], sizes.heads, sizes.groups, sizes.key_dim, chunk,
    )  # fmt: skip
    _within_chunks[(sizes.heads, len(batch.metadata.tiles), TILE_TOKENS // chunk)](
        *shared, batch.metadata.tiles, projected, columns.steps, columns.rates, layer.log_decay, layer.step_bias,
        projected.stride(0), num_stages=1, **early,
    )  # fmt: skip
    rows = math.gcd(sizes.value_dim, _ROWS)
    _across_chunks[(sizes.values // rows, min(len(batch.metadata.tiles), len(batch.last), _ROWS_OF_BATCH))](
        *shared, out, layer.skip, batch.row_firsts, batch.row_chunks, batch.row_slots, batch.row_starts,
        len(batch.last), *state_arguments(matrices), sizes.starts[2], sizes.value_dim, rows,
        num_warps=8, num_stages=3 if is_hopper(mixed.device) else 2, **early,
    )  # fmt: skip


@triton.jit(do_not_specialize=["tokens"])
def _within_chunks(
    mixed: tl.tensor, reads: tl.tensor, solved: tl.tensor, decays: tl.tensor, tokens: int,
    CHANNELS: tl.constexpr, QUERIES_AT: tl.constexpr, KEYS_AT: tl.constexpr, HEADS: tl.constexpr,
    GROUPS: tl.constexpr, KEY_DIM: tl.constexpr, CHUNK: tl.constexpr,
    tiles: tl.tensor, projected: tl.tensor, step_columns: tl.tensor, rate_columns: tl.tensor,
    log_decay: tl.tensor, step_bias: tl.tensor, STRIDE: tl.constexpr, EARLY: tl.constexpr,
) -> None:  # fmt: skip
    """One program: one head, in one chunk.

    reads[i, j]: how much of token j's write token i reads.
    solved[i, j]: how much token i writes of what the state at the chunk's start lacks of j's value.
    decays: what is left at each token of that state, and at the chunk's end of each token's write.
    Mamba2 writes values as they are, so its rates are in `reads` and `decays`.
    """
    head, tile, skipped = tl.program_id(0), tl.program_id(1), tl.program_id(2) * CHUNK
    members = tl.arange(0, CHUNK)
    token = (tl.load(tiles + 2 * tile) + skipped + members).to(tl.int64)
    count = tl.load(tiles + 2 * tile + 1) - skipped
    await_inputs(EARLY)
    if count <= 0:
        return
    real, down, across = members < count, members[:, None], members[None, :]
    rate, log_step_decay = rate_and_log_decay(
        projected + token * STRIDE, real, head, step_columns, rate_columns, log_decay, step_bias
    )
    log_cumulative = tl.cumsum(log_step_decay, 0)
    between = tl.exp(
        tl.where(across <= down, log_cumulative[:, None] - log_cumulative[None, :], -float("inf"))
    )
    onward = tl.exp(tl.sum(tl.where(members == CHUNK - 1, log_cumulative, 0.0)) - log_cumulative)
    group = head // (HEADS // GROUPS)
    shared = mixed + token[:, None] * CHANNELS + group * KEY_DIM + tl.arange(0, KEY_DIM)[None, :]
    queries, keys = (
        tl.load(shared + QUERIES_AT, down < count, 0.0),
        tl.load(shared + KEYS_AT, down < count, 0.0),
    )
    read = tl.dot(queries, tl.trans(keys), input_precision="ieee") * between
    square = (token[:, None] * HEADS + head) * CHUNK + across
    if solved is None:
        read, onward = read * rate[None, :], onward * rate
    tl.store(reads + square, read, down < count)
    tl.store(decays + 2 * head * tokens + token, tl.exp(log_cumulative), real)
    tl.store(decays + (2 * head + 1) * tokens + token, onward, real)
    if solved is not None:
        overlaps = tl.dot(keys, tl.trans(keys), input_precision="ieee") * between * rate[:, None]
        inverse = _invert(overlaps.to(solved.dtype.element_ty), CHUNK)
        tl.store(solved + square, inverse * rate[None, :], down < count)


@triton.jit
def _invert(lower: tl.tensor, SIZE: tl.constexpr) -> tl.tensor:
    """The inverse of the identity plus what is below the diagonal, by blocks that double.

    A power series would take as many matmuls, but its terms explode when keys repeat.
    """
    down, across = tl.arange(0, SIZE)[:, None], tl.arange(0, SIZE)[None, :]
    apart = tl.where(across < down, down ^ across, 0)
    inverse = tl.where(down == across, 1.0, tl.where(apart == 1, -lower.to(tl.float32), 0.0))
    for level in tl.static_range(1, 6):
        if (1 << level) < SIZE:
            known, corners = (
                inverse.to(lower.dtype),
                tl.where(apart >> level == 1, lower, tl.zeros_like(lower)),
            )
            half = tl.dot(known, corners, input_precision="ieee").to(lower.dtype)
            inverse -= tl.dot(half, known, input_precision="ieee")
    return inverse


@triton.jit(do_not_specialize=["tokens", "batch_rows", "table_width", "first_row"])
def _across_chunks(
    mixed: tl.tensor, reads: tl.tensor, solved: tl.tensor, decays: tl.tensor, tokens: int,
    CHANNELS: tl.constexpr, QUERIES_AT: tl.constexpr, KEYS_AT: tl.constexpr, HEADS: tl.constexpr,
    GROUPS: tl.constexpr, KEY_DIM: tl.constexpr, CHUNK: tl.constexpr,
    out: tl.tensor, skip: tl.tensor, firsts: tl.tensor, counts: tl.tensor, slots: tl.tensor,
    starts: tl.tensor, batch_rows: int, pool: tl.tensor, table: tl.tensor, table_width: int, first_row: int,
    PAGE_STRIDE: tl.constexpr, PAGE_ROWS: tl.constexpr, VALUES_AT: tl.constexpr, VALUE_DIM: tl.constexpr,
    ROWS: tl.constexpr, EARLY: tl.constexpr,
) -> None:  # fmt: skip
    """One program: some rows of one head's matrix. Tokens run along the columns of every matmul."""
    head = tl.program_id(0) // (VALUE_DIM // ROWS)
    own_rows, members = tl.program_id(0) * ROWS + tl.arange(0, ROWS), tl.arange(0, CHUNK)
    rows = own_rows[:, None]
    shared = mixed + head // (HEADS // GROUPS) * KEY_DIM + tl.arange(0, KEY_DIM)[None, :]
    kept_at = decays + 2 * head * tokens
    first_chunk = _first_chunk(counts, batch_rows)
    await_inputs(EARLY)
    for row in range(first_chunk + tl.program_id(1), batch_rows, tl.num_programs(1)):
        first, count = tl.load(firsts + row).to(tl.int64), tl.load(counts + row)
        if count > 0:
            pages = table + tl.load(slots + row) * table_width
            where = state_rows(pool, pages, first_row + own_rows, PAGE_STRIDE, PAGE_ROWS, KEY_DIM)
            state = tl.where(tl.load(starts + row) > 0, tl.load(where), 0.0)
            for start in range(0, count, CHUNK):
                token, real = first + start + members, start + members < count
                down, across = token[:, None], token[None, :]
                square = (down * HEADS + head) * CHUNK + members[None, :]
                keys = tl.load(shared + KEYS_AT + down * CHANNELS, real[:, None], 0.0)
                queries = tl.load(shared + QUERIES_AT + down * CHANNELS, real[:, None], 0.0)
                values = tl.load(mixed + VALUES_AT + across * CHANNELS + rows, real[None, :], 0.0)
                kept = tl.load(kept_at + across, real[None, :], 0.0)
                before, writes = state.to(keys.dtype), values.to(tl.float32)
                if solved is not None:
                    lacking = writes - kept * tl.dot(before, tl.trans(keys), input_precision="ieee")
                    mixing = tl.load(solved + square, real[:, None], 0.0)
                    writes = tl.dot(lacking.to(mixing.dtype), tl.trans(mixing), input_precision="ieee")
                found = kept * tl.dot(before, tl.trans(queries), input_precision="ieee")
                read = tl.load(reads + square, real[:, None], 0.0)
                found = tl.dot(writes.to(keys.dtype), tl.trans(read), found, input_precision="ieee")
                if skip is not None:
                    found += tl.load(skip + head).to(tl.float32) * writes
                tl.store(out + across * (HEADS * VALUE_DIM) + rows, found, real[None, :])
                writes *= tl.load(kept_at + tokens + across, real[None, :], 0.0)
                state *= tl.load(kept_at + first + tl.minimum(start + CHUNK, count) - 1)
                state = tl.dot(writes.to(keys.dtype), keys, state, input_precision="ieee")
            tl.store(where, state)


@triton.jit
def _first_chunk(counts: tl.tensor, rows: tl.tensor) -> tl.tensor:
    """Looking at the decode rows one by one would take longer than a short chunk does."""
    found = tl.zeros([256], tl.int32) + rows
    for start in range(0, rows, 256):
        at = start + tl.arange(0, 256)
        found = tl.minimum(found, tl.where(tl.load(counts + at, at < rows, 0) > 0, at, rows))
    return tl.min(found)
