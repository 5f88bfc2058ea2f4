"""One step of a recurrence for decode rows, and the gated norm after it."""

import math

import torch
import triton
import triton.language as tl
from torch import Tensor

from . import invariance
from .hopper import recurrence as hopper
from .launch import await_inputs, early_start
from .operands import Batch, Norm, StateRows
from .recurrent_chunks import recur_chunks
from .recurrent_common import (
    STEP_ROWS,
    advanced,
    columns_of,
    logged_rows,
    rate_and_log_decay,
    run_around,
    state_arguments,
    state_rows,
)
from .recurrent_operands import Recurrence

_NORM_VALUES = 1024  # a program takes as many runs as fit


def recur(mixed: Tensor, projected: Tensor, layer: Recurrence, matrices: StateRows, batch: Batch) -> Tensor:
    sizes, columns = layer.sizes, layer.columns
    out = mixed.new_empty(len(mixed), sizes.values)
    if invariance.enabled():
        hopper.recur_by_token(mixed, projected, layer, matrices, batch, out)
        return out
    if decodes := len(batch.lengths):
        rows, log = math.gcd(sizes.value_dim, STEP_ROWS), layer.log[1:] if layer.log else [None] * 3
        _step[(sizes.values // rows, decodes)](
            mixed, projected, out, columns.steps, columns.rates, layer.log_decay, layer.step_bias, layer.skip,
            batch.lengths, batch.slots, *log, logged_rows(layer.log, batch), *state_arguments(matrices),
            projected.stride(0), sizes.channels, *sizes.starts,
            sizes.heads, sizes.groups, sizes.key_dim, sizes.value_dim, rows,
            **early_start(mixed.device),
        )  # fmt: skip
    if batch.has_prefill:
        recur_chunks(mixed, projected, layer, matrices, batch, out)
    return out


def gated_norm(found: Tensor, projected: Tensor, layer: Recurrence, norm: Norm, width: int) -> Tensor:
    sizes, out = layer.sizes, torch.empty_like(found)
    run = triton.next_power_of_2(width)
    runs = math.gcd(sizes.values // width, max(1, _NORM_VALUES // run))
    _gated_norm[(len(found), sizes.values // (runs * width))](
        found, projected, layer.columns.gates, norm.weight, norm.eps, out,
        projected.stride(0), sizes.values, len(norm.weight), width, run, runs, sizes.delta,
        num_warps=min(max(runs * run // 256, 1), 16), **early_start(found.device),
    )  # fmt: skip
    return out


@triton.jit(do_not_specialize=["logged", "table_width", "first_row"])
def _step(
    mixed: tl.tensor, projected: tl.tensor, out: tl.tensor, step_columns: tl.tensor, rate_columns: tl.tensor,
    log_decay: tl.tensor, step_bias: tl.tensor, skip: tl.tensor, lengths: tl.tensor, slots: tl.tensor,
    log_keys: tl.tensor, log_writes: tl.tensor, log_decays: tl.tensor, logged: int,
    pool: tl.tensor, table: tl.tensor, table_width: int, first_row: int,
    PAGE_STRIDE: tl.constexpr, PAGE_ROWS: tl.constexpr, STRIDE: tl.constexpr, CHANNELS: tl.constexpr,
    QUERIES_AT: tl.constexpr, KEYS_AT: tl.constexpr, VALUES_AT: tl.constexpr, HEADS: tl.constexpr,
    GROUPS: tl.constexpr, KEY_DIM: tl.constexpr, VALUE_DIM: tl.constexpr, ROWS: tl.constexpr,
    EARLY: tl.constexpr,
) -> None:  # fmt: skip
    """Each row of a matrix changes by itself, so a program reads its rows once, for one token or for a run."""
    VALUES: tl.constexpr = HEADS * VALUE_DIM
    first, head = tl.program_id(1), tl.program_id(0) // (VALUE_DIM // ROWS)
    rows = tl.program_id(0) * ROWS + tl.arange(0, ROWS)
    length = tl.load(lengths + first)
    before, after = run_around(first, slots, lengths, logged, log_keys is not None)
    pages = table + tl.load(slots + first) * table_width
    where = state_rows(pool, pages, first_row + rows, PAGE_STRIDE, PAGE_ROWS, KEY_DIM)
    await_inputs(EARLY)
    # Padding may overlap a prefill row's tokens, and so have a live slot.
    if (length == 0) | (before > 0):
        return
    state = tl.where(length > 1, tl.load(where, eviction_policy="evict_first"), 0.0)
    dims = head // (HEADS // GROUPS) * KEY_DIM + tl.arange(0, KEY_DIM)
    for ahead in range(after + 1):
        token = first + ahead
        channels = mixed + token * CHANNELS
        query = tl.load(channels + QUERIES_AT + dims).to(tl.float32)
        key = tl.load(channels + KEYS_AT + dims).to(tl.float32)
        value = tl.load(channels + VALUES_AT + rows).to(tl.float32)
        rate, log_step_decay = rate_and_log_decay(
            projected + token * STRIDE, length > 0, head, step_columns, rate_columns, log_decay, step_bias
        )
        decay = tl.exp(log_step_decay)
        state *= decay
        write = value
        if rate_columns is not None:
            write -= tl.sum(state * key[None, :], 1)
        write *= rate
        state = advanced(state, write, key)
        if after == 0:
            tl.debug_barrier()  # a small block is loaded by several warps, and stored by one
            tl.store(where, state)
        elif log_keys is not None:  # programs that share a key or a decay store the same values
            tl.store(log_keys + token * (GROUPS * KEY_DIM) + dims, key)
            tl.store(log_writes + token * VALUES + rows, write)
            tl.store(log_decays + token * HEADS + head, decay)
        found = tl.sum(state * query[None, :], 1)
        if skip is not None:
            found += tl.load(skip + head).to(tl.float32) * value
        tl.store(out + token * VALUES + rows, found)


@triton.jit
def _gated_norm(
    found: tl.tensor, projected: tl.tensor, gate_columns: tl.tensor, weight: tl.tensor, eps: float,
    out: tl.tensor, STRIDE: tl.constexpr, VALUES: tl.constexpr, GAINS: tl.constexpr, WIDTH: tl.constexpr,
    RUN: tl.constexpr, RUNS: tl.constexpr, GATE_LAST: tl.constexpr, EARLY: tl.constexpr,
) -> None:  # fmt: skip
    token, flat = tl.program_id(0).to(tl.int64), tl.arange(0, RUNS * RUN)
    real = flat % RUN < WIDTH
    values = (tl.program_id(1) * RUNS + flat // RUN) * WIDTH + flat % RUN
    gain = tl.load(weight + values % GAINS, real, 0.0).to(tl.float32)
    columns = columns_of(gate_columns, values, VALUES)
    await_inputs(EARLY)
    gate = tl.load(projected + token * STRIDE + columns, real, 0.0).to(tl.float32)
    gate *= tl.sigmoid(gate)
    x = tl.load(found + token * VALUES + values, real, 0.0).to(tl.float32)
    runs = tl.reshape(x if GATE_LAST else x * gate, RUNS, RUN)
    x = tl.reshape(runs * tl.rsqrt(tl.sum(runs * runs, 1) / WIDTH + eps)[:, None], RUNS * RUN) * gain
    tl.store(out + token * VALUES + values, x * gate if GATE_LAST else x, real)
