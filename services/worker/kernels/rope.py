"""The norm of each head, rotary positions and the write to the pool, in one pass."""

import triton
import triton.language as tl
from torch import Tensor

from .fp8 import saturate
from .launch import await_inputs, early_start
from .operands import Batch, Rope

_HEADS_AT_ONCE = 16


def rotate_and_store(qkv: Tensor, rope: Rope, pool: Tensor, layer: int, batch: Batch) -> Tensor:
    _, kv_heads, layers, _, page_size, dim = pool.shape
    step = 1 + rope.gated
    heads = (qkv.shape[1] // dim - rope.projections * kv_heads) // step
    written = heads + 2 * kv_heads * bool(rope.projections)
    absent = None, 0.0, 0.0
    (query_gain, eps, offset), (key_gain, _, _) = rope.query_norm or absent, rope.key_norm or absent
    pairs = 0 if rope.rotations is None else rope.rotations.shape[2]
    mrope = (None, None) if rope.axes is None else (batch.rope_offsets, rope.axes)
    _rotate_and_store[(len(qkv), triton.cdiv(written, _HEADS_AT_ONCE))](
        qkv, rope.rotations, *mrope, query_gain, key_gain, eps, pool, *(1 / scale for scale in rope.kv_scales),
        batch.positions, batch.slots, batch.page_table, batch.page_table.shape[1], layer,
        heads, kv_heads, layers, page_size, dim, triton.next_power_of_2(dim // 2), _HEADS_AT_ONCE,
        pool.stride(0), pairs, offset, rope.gated, rope.normed_values, rope.projections, **early_start(qkv.device),
    )  # fmt: skip
    return qkv.as_strided((len(qkv), heads, dim), (qkv.shape[1], step * dim, 1))


@triton.jit(do_not_specialize=["table_width", "layer"])
def _rotate_and_store(
    qkv: tl.tensor, rotations: tl.tensor, offsets: tl.tensor, axes: tl.tensor,
    query_gain: tl.tensor, key_gain: tl.tensor, eps: float,
    pool: tl.tensor, key_factor: float, value_factor: float,
    positions: tl.tensor, slots: tl.tensor, table: tl.tensor, table_width: int, layer: int,
    HEADS: tl.constexpr, KV_HEADS: tl.constexpr, LAYERS: tl.constexpr, PAGE: tl.constexpr, DIM: tl.constexpr,
    HALF_BLOCK: tl.constexpr, AT_ONCE: tl.constexpr, PAGE_STRIDE: tl.constexpr, PAIRS: tl.constexpr,
    OFFSET: tl.constexpr, GATED: tl.constexpr, NORMED_VALUES: tl.constexpr, PROJECTIONS: tl.constexpr,
    EARLY: tl.constexpr,
) -> None:  # fmt: skip
    HALF: tl.constexpr = DIM // 2
    token = tl.program_id(0).to(tl.int64)
    head = (tl.program_id(1) * AT_ONCE + tl.arange(0, AT_ONCE))[:, None]
    dims = tl.arange(0, HALF_BLOCK)[None, :]
    real = (head < HEADS + 2 * KV_HEADS * (PROJECTIONS > 0)) & (dims < HALF)
    is_query, is_value = head < HEADS, head >= HEADS + KV_HEADS

    position = tl.load(positions + token)
    page = tl.load(table + tl.load(slots + token) * table_width + position // PAGE).to(tl.int64)
    lows, highs = dims, dims + HALF
    if PAIRS > 0 and PAIRS < HALF:  # the dims that are not rotated make pairs too, with an angle of 0
        lows, highs = tl.where(dims < PAIRS, dims, dims + PAIRS), tl.where(dims < PAIRS, dims + PAIRS, highs)
    if offsets is not None:
        cos, sin = _mrope_cos_sin(rotations, position, offsets + 3 * token, axes, dims, PAIRS)
    elif PAIRS > 0:
        cos, sin = _cos_sin(rotations, position, dims, PAIRS)
    if query_gain is not None:
        low_gain = _gains(query_gain + lows, key_gain + lows, is_query, dims < HALF, OFFSET)
        high_gain = _gains(query_gain + highs, key_gain + highs, is_query, dims < HALF, OFFSET)
    await_inputs(EARLY)

    if GATED:
        source = qkv + (token * (2 * HEADS + 2 * KV_HEADS) + head + tl.minimum(head, HEADS)) * DIM
    elif PROJECTIONS == 1:
        source = qkv + (token * (HEADS + KV_HEADS) + tl.where(is_value, head - KV_HEADS, head)) * DIM
    else:
        source = qkv + (token * (HEADS + PROJECTIONS * KV_HEADS) + head) * DIM
    low = tl.load(source + lows, real, 0.0).to(tl.float32)
    high = tl.load(source + highs, real, 0.0).to(tl.float32)
    a, b = low, high
    if query_gain is not None:
        scale = tl.rsqrt(tl.sum(low * low + high * high, 1) / DIM + eps)[:, None]
        a, b = low * scale * low_gain, high * scale * high_gain
        if NORMED_VALUES:
            low, high = low * scale, high * scale
    if PAIRS > 0:
        a, b = a * cos - b * sin, b * cos + a * sin
    low, high = tl.where(is_value, low, a), tl.where(is_value, high, b)

    tl.store(source + lows, low, real & is_query)
    tl.store(source + highs, high, real & is_query)
    plane = ((head - HEADS) % KV_HEADS * LAYERS + layer) * 2 + is_value.to(tl.int32)
    target = pool + page * PAGE_STRIDE + (plane * PAGE + position % PAGE) * DIM
    if pool.dtype.element_ty.is_fp8():
        factor = tl.where(is_value, value_factor, key_factor)
        low, high = saturate(low * factor), saturate(high * factor)
    tl.store(target + lows, low, real & ~is_query)
    tl.store(target + highs, high, real & ~is_query)


@triton.jit
def _cos_sin(
    rotations: tl.tensor, position: tl.tensor, dims: tl.tensor, PAIRS: tl.constexpr
) -> tuple[tl.tensor, tl.tensor]:
    row = rotations + position * 2 * PAIRS + dims
    return tl.load(row, dims < PAIRS, 1.0), tl.load(row + PAIRS, dims < PAIRS, 0.0)


@triton.jit
def _mrope_cos_sin(
    rotations: tl.tensor, position: tl.tensor, offsets: tl.tensor, axes: tl.tensor, dims: tl.tensor,
    PAIRS: tl.constexpr,
) -> tuple[tl.tensor, tl.tensor]:  # fmt: skip
    time, row, column = tl.load(offsets), tl.load(offsets + 1), tl.load(offsets + 2)
    cos, sin = _cos_sin(rotations, position + time, dims, PAIRS)
    if (row != time) | (column != time):  # only within an image
        axis = tl.load(axes + dims, dims < PAIRS, 0)
        row_cos, row_sin = _cos_sin(rotations, position + row, dims, PAIRS)
        column_cos, column_sin = _cos_sin(rotations, position + column, dims, PAIRS)
        cos = tl.where(axis == 1, row_cos, tl.where(axis == 2, column_cos, cos))
        sin = tl.where(axis == 1, row_sin, tl.where(axis == 2, column_sin, sin))
    return cos, sin


@triton.jit
def _gains(
    of_queries: tl.tensor, of_keys: tl.tensor, is_query: tl.tensor, real: tl.tensor, OFFSET: tl.constexpr
) -> tl.tensor:
    gains = tl.where(is_query, tl.load(of_queries, real), tl.load(of_keys, real)).to(tl.float32)
    return gains + OFFSET if OFFSET != 0 else gains
