"""The norm of each head, rotary positions and the write to the pool, in one pass."""

import triton
import triton.language as tl
from torch import Tensor

from .launch import await_inputs, early_start
from .operands import Batch, Rope

_HEADS_AT_ONCE = 16


def rotate_and_store(qkv: Tensor, rope: Rope, pool: Tensor, layer: int, batch: Batch) -> Tensor:
    _, kv_heads, layers, _, page_size, dim = pool.shape
    all_heads = qkv.shape[1] // dim
    heads = all_heads - 2 * kv_heads
    (query_gain, eps), (key_gain, _) = rope.query_norm or (None, 0.0), rope.key_norm or (None, 0.0)
    _rotate_and_store[(len(qkv), triton.cdiv(all_heads, _HEADS_AT_ONCE))](
        qkv, rope.rotations, query_gain, key_gain, eps, pool,
        batch.positions, batch.slots, batch.page_table, batch.page_table.shape[1], layer,
        heads, kv_heads, layers, page_size, dim, triton.next_power_of_2(dim // 2), _HEADS_AT_ONCE,
        **early_start(qkv.device),
    )  # fmt: skip
    return qkv.as_strided((len(qkv), heads, dim), (qkv.shape[1], dim, 1))


@triton.jit(do_not_specialize=["table_width", "layer"])
def _rotate_and_store(
    qkv: tl.tensor, rotations: tl.tensor, query_gain: tl.tensor, key_gain: tl.tensor, eps: float,
    pool: tl.tensor, positions: tl.tensor, slots: tl.tensor, table: tl.tensor, table_width: int, layer: int,
    HEADS: tl.constexpr, KV_HEADS: tl.constexpr, LAYERS: tl.constexpr, PAGE: tl.constexpr, DIM: tl.constexpr,
    HALF_BLOCK: tl.constexpr, AT_ONCE: tl.constexpr, EARLY: tl.constexpr,
) -> None:  # fmt: skip
    HALF: tl.constexpr = DIM // 2
    token = tl.program_id(0).to(tl.int64)
    head = (tl.program_id(1) * AT_ONCE + tl.arange(0, AT_ONCE))[:, None]
    dims = tl.arange(0, HALF_BLOCK)[None, :]
    real = (head < HEADS + 2 * KV_HEADS) & (dims < HALF)
    is_query, is_value = head < HEADS, head >= HEADS + KV_HEADS

    position = tl.load(positions + token)
    page = tl.load(table + tl.load(slots + token) * table_width + position // PAGE).to(tl.int64)
    cos = tl.load(rotations + position * DIM + dims, dims < HALF)
    sin = tl.load(rotations + position * DIM + HALF + dims, dims < HALF)
    if query_gain is not None:
        low_gain = _gains(query_gain + dims, key_gain + dims, is_query, dims < HALF)
        high_gain = _gains(query_gain + HALF + dims, key_gain + HALF + dims, is_query, dims < HALF)
    await_inputs(EARLY)

    source = qkv + (token * (HEADS + 2 * KV_HEADS) + head) * DIM + dims
    low, high = tl.load(source, real, 0.0).to(tl.float32), tl.load(source + HALF, real, 0.0).to(tl.float32)
    a, b = low, high
    if query_gain is not None:
        scale = tl.rsqrt(tl.sum(low * low + high * high, 1) / DIM + eps)[:, None]
        a, b = low * scale * low_gain, high * scale * high_gain
    low, high = tl.where(is_value, low, a * cos - b * sin), tl.where(is_value, high, b * cos + a * sin)

    tl.store(source, low, real & is_query)
    tl.store(source + HALF, high, real & is_query)
    plane = ((page * KV_HEADS + (head - HEADS) % KV_HEADS) * LAYERS + layer) * 2 + is_value.to(tl.int64)
    target = pool + (plane * PAGE + position % PAGE) * DIM + dims
    tl.store(target, low, real & ~is_query)
    tl.store(target + HALF, high, real & ~is_query)


@triton.jit
def _gains(of_queries: tl.tensor, of_keys: tl.tensor, is_query: tl.tensor, real: tl.tensor) -> tl.tensor:
    return tl.where(is_query, tl.load(of_queries, real), tl.load(of_keys, real)).to(tl.float32)
