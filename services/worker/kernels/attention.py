"""Causal attention over the paged KV cache: one kernel for decode rows (see splits.py), and one for tiles (tiles.py).

These Triton kernels serve the GPUs and shapes that those in hopper/ do not.
"""

import math
from typing import NamedTuple

import triton
import triton.language as tl
from torch import Tensor

from .hopper import attention as hopper
from .launch import await_inputs, early_start, is_hopper
from .operands import Batch
from .splits import (
    LOG2_E,
    Partials,
    Splitting,
    decode_grid,
    find_split,
    list_splits,
    merge_splits,
    padded_rows,
)
from .tiles import TILE_TOKENS


class Blocks(NamedTuple):
    """A config of an attention kernel: the queries and keys of a program's block."""

    queries: int  # at least
    keys: int
    warps: int
    stages: int
    programs: int = 24  # of a decode kernel, for each multiprocessor


# Measured on an H200 with 16-bit heads of 128. The fallback fits any GPU and dtype.
_TUNED = {"decode": Blocks(16, 32, 1, 3), "prefill": Blocks(128, 64, 4, 3)}
_FALLBACK = {"decode": Blocks(16, 32, 4, 2), "prefill": Blocks(32, 32, 4, 2)}
# For heads of 512, whose sums take most of the registers, and whose keys most of the shared memory.
_WIDE = {"decode": Blocks(16, 32, 4, 2), "prefill": Blocks(32, 32, 8, 2)}
_WIDE_FALLBACK = {"decode": Blocks(16, 16, 4, 1), "prefill": Blocks(16, 16, 4, 1)}
SPLITTING = Splitting(256, 8, 64)


def attend(
    queries: Tensor,
    pool: Tensor,
    layer: int,
    batch: Batch,
    scale: float | None = None,
    window: int = 0,
    sinks: Tensor | None = None,
) -> Tensor:
    tokens, heads, dim = queries.shape
    _, kv_heads, layers, _, page_size, _ = pool.shape
    scale = math.log2(math.e) * (dim**-0.5 if scale is None else scale)
    if hopper.suits(queries, pool):
        return hopper.attend(queries, pool, layer, batch, scale, window, sinks)
    out = queries.new_empty(tokens, heads * dim)
    width, early = max(16, triton.next_power_of_2(dim)), early_start(pool.device)
    blocks = _blocks(queries)
    shared = (
        queries, pool, batch.slots, batch.page_table, batch.page_table.shape[1], layer, scale,
        queries.stride(0), queries.stride(1), heads, kv_heads, layers, page_size, dim, width, pool.stride(0), window,
    )  # fmt: skip
    if rows := len(batch.lengths):
        block, splitting = blocks["decode"], SPLITTING._replace(window=window)
        partials = Partials.empty(batch.lengths, heads, dim, splitting)
        _decode[decode_grid(batch.lengths, splitting, kv_heads, block.programs)](
            *shared, batch.lengths, rows, *partials, padded_rows(batch.lengths), *splitting[:3],
            splitting.capacity, max(block.queries, triton.next_power_of_2(heads // kv_heads)), block.keys,
            num_warps=block.warps, num_stages=block.stages, **early,
        )  # fmt: skip
        merge_splits(partials, batch.lengths, splitting, out, sinks)
    # Prefill runs second, because padded decode rows may write over its first tokens.
    if tiles := len(batch.metadata.tiles):
        block = blocks["prefill"]
        _prefill[(heads, tiles, TILE_TOKENS // block.queries)](
            *shared, batch.positions, batch.metadata.tiles, out, sinks, block.queries, block.keys,
            num_warps=block.warps, num_stages=block.stages, **early,
        )  # fmt: skip
    return out


def _blocks(queries: Tensor) -> dict[str, Blocks]:
    tuned, dim = is_hopper(queries.device) and queries.itemsize == 2, queries.shape[2]
    if dim > 256:
        return _WIDE if tuned else _WIDE_FALLBACK
    return _TUNED if tuned and dim <= 128 else _FALLBACK


@triton.jit
def _scan(
    query: tl.tensor, own: tl.tensor, state: tl.tuple, keys: tl.tensor, pages: tl.tensor,
    first: tl.tensor, stop: tl.tensor, scale: float,
    PAGE_STRIDE: tl.constexpr, PAGE: tl.constexpr, DIM: tl.constexpr, KEYS: tl.constexpr, MASKED: tl.constexpr,
    WINDOW: tl.constexpr = 0,
) -> tl.tuple:  # fmt: skip
    """Fold the positions from `first` to `stop` into an online softmax, in base 2.

    query: [queries, width], at positions `own`, which broadcasts to [queries, 1].
    state: the weighted values [queries, width], the highest score and the sum of weights [queries].
    keys: points at this head and layer in page 0. pages: points at the sequence's row of the table.
    """
    acc, row_max, total = state
    dims = tl.arange(0, query.shape[1])[None, :]
    if keys.dtype.element_ty.is_fp8() and query.dtype.is_bf16():
        query = query.to(tl.float16)  # FP8 converts to this in one instruction
    for start in range(first, stop, KEYS):
        at = start + tl.arange(0, KEYS)
        # Stale bytes may be NaN, which a weight of 0 would not hide: read the last position again.
        read = tl.minimum(at, stop - 1) if MASKED else at
        page = tl.load(pages + read // PAGE).to(tl.int64)
        where = keys + (page * PAGE_STRIDE + read % PAGE * DIM)[:, None] + dims
        scores = tl.dot(query, tl.trans(load_heads(where, dims, DIM).to(query.dtype)), input_precision="ieee")
        if MASKED:
            scores = tl.where(at[None, :] <= own, scores, -float("inf"))
        if WINDOW > 0:
            scores = tl.where(at[None, :] > own - WINDOW, scores, -float("inf"))
        new_max = tl.maximum(row_max, tl.max(scores, 1) * scale)
        weights, rescale = tl.exp2(scores * scale - new_max[:, None]), tl.exp2(row_max - new_max)
        values = load_heads(where + PAGE * DIM, dims, DIM).to(query.dtype)
        acc = tl.dot(weights.to(values.dtype), values, acc * rescale[:, None], input_precision="ieee")
        row_max, total = new_max, total * rescale + tl.sum(weights, 1)
    return acc, row_max, total


@triton.jit
def load_heads(where: tl.tensor, dims: tl.tensor, DIM: tl.constexpr) -> tl.tensor:
    return tl.load(where) if dims.shape[1] == DIM else tl.load(where, dims < DIM, 0.0)


@triton.jit
def empty_state(QUERIES: tl.constexpr, WIDTH: tl.constexpr) -> tl.tuple:
    row_max = tl.full([QUERIES], -float("inf"), tl.float32)
    return tl.zeros([QUERIES, WIDTH], tl.float32), row_max, tl.zeros([QUERIES], tl.float32)


@triton.jit(do_not_specialize=["table_width", "layer", "rows"])
def _decode(
    queries: tl.tensor, pool: tl.tensor, slots: tl.tensor, table: tl.tensor,
    table_width: int, layer: int, scale: float, STRIDE: tl.constexpr, HEAD_STRIDE: tl.constexpr,
    HEADS: tl.constexpr, KV_HEADS: tl.constexpr, LAYERS: tl.constexpr, PAGE: tl.constexpr, DIM: tl.constexpr,
    WIDTH: tl.constexpr, PAGE_STRIDE: tl.constexpr, WINDOW: tl.constexpr,
    lengths: tl.tensor, rows: int, partials: tl.tensor, weights: tl.tensor, ROWS: tl.constexpr,
    SIZE: tl.constexpr, FEW: tl.constexpr, MOST: tl.constexpr, CAPACITY: tl.constexpr,
    QUERIES: tl.constexpr, KEYS: tl.constexpr, EARLY: tl.constexpr,
) -> None:  # fmt: skip
    """One program: the query heads of one KV head, over every n-th of the batch's splits."""
    GROUP: tl.constexpr = HEADS // KV_HEADS
    PLANE: tl.constexpr = 2 * PAGE * DIM
    kv_head, members, dims = tl.program_id(0), tl.arange(0, QUERIES), tl.arange(0, WIDTH)[None, :]
    head = kv_head * GROUP + members
    real = (members < GROUP)[:, None] & (dims < DIM)
    keys = pool + (kv_head * LAYERS + layer) * PLANE
    ends = list_splits(lengths, rows, ROWS, SIZE, FEW, MOST, WINDOW)
    count = tl.max(ends)
    for number in range(tl.program_id(1), count, tl.num_programs(1)):
        row, split, first, stop = find_split(number, ends, lengths, SIZE, FEW, MOST, WINDOW)
        pages = table + tl.load(slots + row) * table_width
        await_inputs(EARLY)
        query = tl.load(queries + row * STRIDE + head[:, None] * HEAD_STRIDE + dims, real, 0.0)
        acc, row_max, total = _scan(
            query, stop - 1, empty_state(QUERIES, WIDTH), keys, pages, first, stop, scale,
            PAGE_STRIDE, PAGE, DIM, KEYS, True,
        )  # fmt: skip
        part = (row.to(tl.int64) * HEADS + head) * CAPACITY + split
        tl.store(partials + part[:, None] * DIM + dims, acc / total[:, None], real)
        tl.store(weights + part, row_max + tl.log2(total), members < GROUP)
    await_inputs(EARLY)


@triton.jit(do_not_specialize=["table_width", "layer"])
def _prefill(
    queries: tl.tensor, pool: tl.tensor, slots: tl.tensor, table: tl.tensor,
    table_width: int, layer: int, scale: float, STRIDE: tl.constexpr, HEAD_STRIDE: tl.constexpr,
    HEADS: tl.constexpr, KV_HEADS: tl.constexpr, LAYERS: tl.constexpr, PAGE: tl.constexpr, DIM: tl.constexpr,
    WIDTH: tl.constexpr, PAGE_STRIDE: tl.constexpr, WINDOW: tl.constexpr,
    positions: tl.tensor, tiles: tl.tensor, out: tl.tensor, sinks: tl.tensor,
    QUERIES: tl.constexpr, KEYS: tl.constexpr, EARLY: tl.constexpr,
) -> None:  # fmt: skip
    """One program: one head, for a run of tokens within one tile."""
    PLANE: tl.constexpr = 2 * PAGE * DIM
    head, tile, skipped = tl.program_id(0), tl.program_id(1), tl.program_id(2) * QUERIES
    token = tl.load(tiles + 2 * tile) + skipped
    count = tl.minimum(tl.load(tiles + 2 * tile + 1) - skipped, QUERIES)
    await_inputs(EARLY)
    if count <= 0:
        return
    start = tl.load(positions + token)
    pages = table + tl.load(slots + token) * table_width
    members, dims = tl.arange(0, QUERIES)[:, None], tl.arange(0, WIDTH)[None, :]
    tokens, real = (token + members).to(tl.int64), (members < count) & (dims < DIM)
    query = tl.load(queries + tokens * STRIDE + head * HEAD_STRIDE + dims, real, 0.0)
    keys = pool + (head // (HEADS // KV_HEADS) * LAYERS + layer) * PLANE
    own, past = start + members, start // KEYS * KEYS  # every query sees all before `past`, with no mask
    state = empty_state(QUERIES, WIDTH)
    if WINDOW > 0:
        # A query may see nothing of the first keys, and -inf as its highest score would give NaN.
        state = state[0], tl.full([QUERIES], -1e30, tl.float32), state[2]
        lowest = tl.maximum(start - WINDOW + 1, 0)
        edge = lowest + tl.cdiv(tl.maximum(start + count - WINDOW - lowest, 0), KEYS) * KEYS
        past = edge + tl.maximum(start - edge, 0) // KEYS * KEYS
        state = _scan(
            query, own, state, keys, pages, lowest, tl.minimum(edge, start + count), scale,
            PAGE_STRIDE, PAGE, DIM, KEYS, True, WINDOW,
        )  # fmt: skip
        state = _scan(query, own, state, keys, pages, edge, past, scale, PAGE_STRIDE, PAGE, DIM, KEYS, False)
    else:
        state = _scan(query, own, state, keys, pages, 0, past, scale, PAGE_STRIDE, PAGE, DIM, KEYS, False)
    state = _scan(
        query, own, state, keys, pages, past, start + count, scale, PAGE_STRIDE, PAGE, DIM, KEYS, True
    )
    acc, row_max, total = state
    if sinks is not None:
        total += tl.exp2(tl.load(sinks + head) * LOG2_E - row_max)
    tl.store(out + (tokens * HEADS + head) * DIM + dims, acc / total[:, None], real)
