"""Rotary positions and attention of a vision tower, for all of its packed sequences in one launch.

Towers have heads of 72 or 80. Such a head is taken as 64 dims and 16 more, where padding would make it 128.
On Hopper that is half again as fast as torch's flash attention, and about as fast as cuDNN, which takes most of a
second to plan each new size.
"""

import math

import triton
import triton.language as tl
from torch import Tensor

from .bidirectional_ref import Spans
from .launch import is_hopper

# Queries and keys of a tile, warps, and stages. Every load must be pipelined, so keep at least two stages and one
# loop: where a narrow tile reuses the shared memory of a wide one, ptxas 12.8 leaves its descriptor unset.
_HOPPER, _WINDOWS, _OTHER = (128, 64, 4, 3), (64, 64, 4, 2), (64, 32, 4, 2)


def rotate(qkv: Tensor, rotations: Tensor) -> None:
    tokens, _, heads, dim = qkv.shape
    blocks = triton.next_power_of_2(2 * heads), triton.next_power_of_2(dim // 2)
    _rotate[(tokens,)](qkv, rotations, heads, dim // 2, *blocks)


def attend(qkv: Tensor, spans: Spans, queries: range, out: Tensor) -> None:
    _, _, heads, dim = qkv.shape
    tuned = is_hopper(qkv.device) and qkv.itemsize == 2
    rows, columns, warps, stages = (_WINDOWS if spans.are_windows else _HOPPER) if tuned else _OTHER
    main = max(16, 1 << dim.bit_length() - 1)
    rest = max(16, triton.next_power_of_2(dim - main)) if dim > main else 0
    _attend[(triton.cdiv(len(queries), rows), heads, len(spans.sizes))](
        qkv, out, spans.bounds, queries.start, queries.stop, math.log2(math.e) * dim**-0.5,
        heads, dim, main, rest, rows, columns, num_warps=warps, num_stages=stages,
    )  # fmt: skip


@triton.jit
def _rotate(
    qkv: tl.tensor, rotations: tl.tensor,
    HEADS: tl.constexpr, HALF: tl.constexpr, HEADS_BLOCK: tl.constexpr, HALF_BLOCK: tl.constexpr,
) -> None:  # fmt: skip
    token = tl.program_id(0).to(tl.int64)
    head, dims = tl.arange(0, HEADS_BLOCK)[:, None], tl.arange(0, HALF_BLOCK)[None, :]
    cos = tl.load(rotations + token * 2 * HALF + dims, dims < HALF)
    sin = tl.load(rotations + token * 2 * HALF + HALF + dims, dims < HALF)
    lows, real = qkv + (token * 3 * HEADS + head) * 2 * HALF + dims, (head < 2 * HEADS) & (dims < HALF)
    low, high = tl.load(lows, real).to(tl.float32), tl.load(lows + HALF, real).to(tl.float32)
    tl.store(lows, low * cos - high * sin, real)
    tl.store(lows + HALF, high * cos + low * sin, real)


@triton.jit(do_not_specialize=["first", "stop"])
def _attend(
    qkv: tl.tensor, out: tl.tensor, bounds: tl.tensor, first: int, stop: int, scale: float,
    HEADS: tl.constexpr, DIM: tl.constexpr, MAIN: tl.constexpr, REST: tl.constexpr,
    ROWS: tl.constexpr, COLUMNS: tl.constexpr,
) -> None:  # fmt: skip
    WIDTH: tl.constexpr = HEADS * DIM
    start = tl.load(bounds + tl.program_id(2))
    size = tl.load(bounds + tl.program_id(2) + 1) - start
    first += tl.program_id(0) * ROWS
    if first < size:
        rows = (first + tl.arange(0, ROWS)).to(tl.int64)[:, None]
        real = rows < tl.minimum(size, stop)
        head = qkv + start.to(tl.int64) * 3 * WIDTH + tl.program_id(1) * DIM
        dims, more = tl.arange(0, MAIN)[None, :], MAIN + tl.arange(0, max(REST, 16))[None, :]
        query = tl.load(head + rows * 3 * WIDTH + dims, real & (dims < DIM), 0.0)
        query_rest = tl.load(head + rows * 3 * WIDTH + more, real & (more < DIM), 0.0)
        peak, total = tl.full([ROWS], -float("inf"), tl.float32), tl.zeros([ROWS], tl.float32)
        found, found_rest = tl.zeros(query.shape, tl.float32), tl.zeros(query_rest.shape, tl.float32)
        columns, keys = tl.arange(0, COLUMNS), head + WIDTH
        at = columns[:, None] * 3 * WIDTH
        for done in range(0, size, COLUMNS):
            left = size - done
            there = columns[:, None] < left
            key = tl.load(keys + (at + dims), there & (dims < DIM), 0.0)
            scores = tl.dot(query, tl.trans(key), input_precision="ieee")
            if REST > 0:
                key_rest = tl.load(keys + (at + more), there & (more < DIM), 0.0)
                scores = tl.dot(query_rest, tl.trans(key_rest), scores, input_precision="ieee")
            scores = tl.where(columns[None, :] < left, scores, -float("inf"))
            higher = tl.maximum(peak, tl.max(scores, 1) * scale)
            weights, fade = tl.exp2(scores * scale - higher[:, None]), tl.exp2(peak - higher)
            peak, total = higher, total * fade + tl.sum(weights, 1)
            weights = weights.to(key.dtype)
            value = tl.load(keys + (WIDTH + at + dims), there & (dims < DIM), 0.0)
            found = tl.dot(weights, value, found * fade[:, None], input_precision="ieee")
            if REST > 0:
                value_rest = tl.load(keys + (WIDTH + at + more), there & (more < DIM), 0.0)
                found_rest = tl.dot(weights, value_rest, found_rest * fade[:, None], input_precision="ieee")
            keys += COLUMNS * 3 * WIDTH
        target = out + (start + rows) * WIDTH + tl.program_id(1) * DIM
        tl.store(target + dims, found / total[:, None], real & (dims < DIM))
        if REST > 0:
            tl.store(target + more, found_rest / total[:, None], real & (more < DIM))
