"""InfLLM-v2 sparse attention: compressing keys, and attending to the blocks that sparse_choice.py lists.

In a prompt, neighbouring queries go through the union of their blocks together, each masked to its own. Alone,
a query would use each key that it loads for only one group of heads.
"""

import math
from typing import NamedTuple

import torch
import triton
import triton.language as tl
from torch import Tensor

from . import sparse_choice
from .launch import is_hopper
from .operands import Batch
from .sparse_choice import BIT_SHIFT, BLOCK_MASK, find_run, load_queries
from .sparse_ref import Sparsity
from .splits import Partials, Splitting, cut, merge_splits
from .tiles import TILE_TOKENS

# A decode row has as many splits as this gives for its length. They take the blocks of its list in turn.
SPLITTING = Splitting(256, 4, 32)


class SparseConfig(NamedTuple):
    """A config of the sparse attention kernels."""

    run: int  # queries of a program
    windows: int  # scored at a time
    warps: int
    stages: int


CONFIGS = {
    "decode": SparseConfig(1, 64, 4, 3),
    "prefill": SparseConfig(4, 64, 4, 3),
    "fallback": SparseConfig(2, 32, 4, 2),
}


def compress(pool: Tensor, layer: int, batch: Batch, means: Tensor, sparsity: Sparsity) -> None:
    _, kv_heads, layers, _, page_size, dim = pool.shape
    _compress[(len(batch.positions), kv_heads)](
        pool, means, batch.positions, batch.slots, batch.page_table, batch.page_table.shape[1], layer,
        layers, page_size, dim, pool.stride(0), means.stride(0), *sparsity.slots(page_size), sparsity.stride,
    )  # fmt: skip


def attend(
    queries: Tensor, pool: Tensor, layer: int, batch: Batch, means: Tensor, sparsity: Sparsity, scale: float
) -> Tensor:
    out = queries.new_empty(len(queries), queries.shape[1] * queries.shape[2])
    tuned = is_hopper(pool.device) and pool.itemsize * pool.shape[-1] <= 256
    operands = queries, pool, layer, batch, means, sparsity, scale, out
    if len(batch.lengths):
        _pass(*operands, CONFIGS["decode"] if tuned else CONFIGS["fallback"]._replace(run=1))
    if batch.has_prefill:  # second, because padded decode rows may write over its first tokens
        _pass(*operands, CONFIGS["prefill" if tuned else "fallback"])
    return out


def _pass(
    queries: Tensor, pool: Tensor, layer: int, batch: Batch, means: Tensor, sparsity: Sparsity, scale: float,
    out: Tensor, config: SparseConfig,
) -> None:  # fmt: skip
    (_, heads, dim), (_, kv_heads, layers, _, page_size, _) = queries.shape, pool.shape
    if config.run == 1:
        spans, runs, tokens = batch.lengths, len(batch.lengths), len(batch.lengths)
        splits = SPLITTING.capacity
    else:
        spans, runs, tokens, splits = (
            batch.metadata.tiles,
            len(batch.metadata.tiles) * TILE_TOKENS // config.run,
            len(queries),
            1,
        )
    blocks = max(
        16, triton.next_power_of_2(triton.cdiv(batch.page_table.shape[1] * page_size, sparsity.block))
    )
    sparse_from = max(sparsity.dense_below, sparsity.kept_blocks * sparsity.block + 1)
    total_splits, group = 8 if config.run == 1 else 1, heads // kv_heads
    totals = out.new_empty(tokens, heads, total_splits, dtype=torch.float32)
    shares = totals.new_empty(tokens, kv_heads, 2, blocks)
    lists = spans.new_empty(tokens, kv_heads, 1 + blocks)
    q = (
        queries, spans, batch.positions, batch.slots, batch.page_table, batch.page_table.shape[1],
        math.log2(math.e) * scale, queries.stride(0), queries.stride(1), kv_heads, group, page_size, dim,
        config.run, max(16, triton.next_power_of_2(group)), TILE_TOKENS,
    )  # fmt: skip
    sizes, launch = (
        (sparse_from, means.stride(0), means.shape[2]),
        {"num_warps": config.warps, "num_stages": config.stages},
    )
    coarse = means[:, :, sparsity.slots(page_size)[0] :]
    sparse_choice.weigh[(runs, kv_heads, total_splits)](
        *q, coarse, totals, *sizes, sparsity.block, config.windows, **launch
    )
    sparse_choice.score[(runs, kv_heads, splits)](
        *q, means, totals, shares, *sizes, sparsity.stride, config.windows, total_splits, blocks,
        sparsity.local_blocks, **launch,
    )  # fmt: skip
    sparse_choice.select[(runs, kv_heads)](
        spans, batch.positions, shares, lists, sparse_from, kv_heads, config.run, TILE_TOKENS, sparsity.block, blocks,
        sparsity.first_blocks, sparsity.local_blocks, sparsity.kept_blocks,
        num_warps=min(16, max(1, config.run * blocks // 1024)),
    )  # fmt: skip
    partials = Partials.empty(spans, heads, dim, SPLITTING) if config.run == 1 else None
    _attend[(runs, kv_heads, splits)](
        *q, pool, layer, lists, *(partials or (out, None)), layers, pool.stride(0), sparsity.block, blocks,
        *SPLITTING[:3], **launch,
    )  # fmt: skip
    if partials:
        merge_splits(partials, spans, SPLITTING, out)


@triton.jit(do_not_specialize=["table_width", "layer"])
def _compress(
    pool: tl.tensor, means: tl.tensor, positions: tl.tensor, slots: tl.tensor, table: tl.tensor, table_width: int,
    layer: int, LAYERS: tl.constexpr, PAGE: tl.constexpr, DIM: tl.constexpr, PAGE_STRIDE: tl.constexpr,
    MEANS_STRIDE: tl.constexpr, FINE_SLOTS: tl.constexpr, COARSE_SLOTS: tl.constexpr, STEP: tl.constexpr,
) -> None:  # fmt: skip
    token, kv_head, dims = tl.program_id(0), tl.program_id(1), tl.arange(0, DIM)
    end = tl.load(positions + token)
    if ((end + 1) % STEP != 0) | (end + 1 < 2 * STEP):
        return
    pages = table + tl.load(slots + token) * table_width
    keys = pool + (kv_head * LAYERS + layer) * 2 * PAGE * DIM
    means += (
        tl.load(pages + end // PAGE).to(tl.int64) * MEANS_STRIDE + kv_head * (FINE_SLOTS + COARSE_SLOTS) * DIM
    )
    total = _sum_keys(keys, pages, end, PAGE_STRIDE, PAGE, DIM, 2 * STEP)
    tl.store(means + end % PAGE // STEP * DIM + dims, total / (2 * STEP))
    if ((end + 1) % (4 * STEP) == 0) & (end + 1 >= 8 * STEP):
        for back in tl.static_range(1, 4):
            total += _sum_keys(keys, pages, end - back * 2 * STEP, PAGE_STRIDE, PAGE, DIM, 2 * STEP)
        tl.store(means + (FINE_SLOTS + end % PAGE // (4 * STEP)) * DIM + dims, total / (8 * STEP))


@triton.jit
def _sum_keys(
    keys: tl.tensor, pages: tl.tensor, end: tl.tensor, PAGE_STRIDE: tl.constexpr, PAGE: tl.constexpr,
    DIM: tl.constexpr, COUNT: tl.constexpr,
) -> tl.tensor:  # fmt: skip
    at = end - tl.arange(0, COUNT)
    rows = tl.load(pages + at // PAGE).to(tl.int64) * PAGE_STRIDE + at % PAGE * DIM
    return tl.sum(tl.load(keys + rows[:, None] + tl.arange(0, DIM)[None, :]).to(tl.float32), 0)


@triton.jit(do_not_specialize=["table_width", "layer"])
def _attend(
    queries: tl.tensor, spans: tl.tensor, positions: tl.tensor, slots: tl.tensor, table: tl.tensor, table_width: int,
    scale: float, STRIDE: tl.constexpr, HEAD_STRIDE: tl.constexpr, KV_HEADS: tl.constexpr, GROUP: tl.constexpr,
    PAGE: tl.constexpr, DIM: tl.constexpr, RUN: tl.constexpr, MEMBERS: tl.constexpr, TILE: tl.constexpr,
    pool: tl.tensor, layer: int, lists: tl.tensor, partials: tl.tensor, weights: tl.tensor,
    LAYERS: tl.constexpr, PAGE_STRIDE: tl.constexpr, BLOCK: tl.constexpr, BLOCKS: tl.constexpr,
    SIZE: tl.constexpr, FEW: tl.constexpr, MOST: tl.constexpr,
) -> None:  # fmt: skip
    token, count, start = find_run(spans, positions, RUN, TILE)
    kv_head, split, dims = tl.program_id(1), tl.program_id(2), tl.arange(0, DIM)[None, :]
    splits = cut(start + 1, SIZE, FEW, MOST, 0)[2] if RUN == 1 else 1
    if (count <= 0) | (split >= splits):
        return
    q, query, head, real = load_queries(queries, token, count, STRIDE, HEAD_STRIDE, GROUP, DIM, RUN, MEMBERS)
    pages, keys = (
        table + tl.load(slots + token) * table_width,
        pool + (kv_head * LAYERS + layer) * 2 * PAGE * DIM,
    )
    lists += (token.to(tl.int64) * KV_HEADS + kv_head) * (1 + BLOCKS)
    acc, total = tl.zeros([RUN * MEMBERS, DIM], tl.float32), tl.zeros([RUN * MEMBERS], tl.float32)
    row_max = tl.full([RUN * MEMBERS], -1e30, tl.float32)
    own_bit = tl.full([RUN * MEMBERS], 1, tl.int32) << (query + BIT_SHIFT)
    for index in range(split, tl.load(lists), splits):
        entry = tl.load(lists + 1 + index)
        at = (entry & BLOCK_MASK) * BLOCK + tl.arange(0, BLOCK)
        read = tl.minimum(at, start + count - 1)  # stale bytes may be NaN, which a weight of 0 would not hide
        where = (
            keys
            + (tl.load(pages + read // PAGE).to(tl.int64) * PAGE_STRIDE + read % PAGE * DIM)[:, None]
            + dims
        )
        scores = tl.dot(q, tl.trans(tl.load(where)), input_precision="ieee")
        last = tl.where((entry & own_bit) != 0, start + query, -1)
        scores = tl.where(at[None, :] <= last[:, None], scores, -float("inf"))
        new_max = tl.maximum(row_max, tl.max(scores, 1) * scale)
        shares, rescale = tl.exp2(scores * scale - new_max[:, None]), tl.exp2(row_max - new_max)
        values = tl.load(where + PAGE * DIM)
        acc = tl.dot(shares.to(values.dtype), values, acc * rescale[:, None], input_precision="ieee")
        row_max, total = new_max, total * rescale + tl.sum(shares, 1)
    total = tl.maximum(total, 1e-30)  # a split may have had no block
    part = ((token + query).to(tl.int64) * KV_HEADS * GROUP + head) * tl.num_programs(2) + split
    tl.store(partials + part[:, None] * DIM + dims, acc / total[:, None], real[:, None])
    if weights is not None:
        tl.store(weights + part, row_max + tl.log2(total), real)
