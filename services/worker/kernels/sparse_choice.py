"""The kernels that choose each query's blocks. A program serves a *run* of neighbouring queries and one KV head.

Nothing here depends on the host knowing a length: dense and padding runs leave early.
"""

import triton
import triton.language as tl

# An entry of a run's list is a block, and above it a bit for each query that keeps it.
BIT_SHIFT, BLOCK_MASK = tl.constexpr(16), tl.constexpr(0xFFFF)


@triton.jit
def find_run(spans: tl.tensor, positions: tl.tensor, RUN: tl.constexpr, TILE: tl.constexpr) -> tl.tuple:
    """Its first token, its count, which is not positive in padding, and its first position.

    spans: `Batch.lengths` for decode rows, whose runs have one query, and else the prefill tiles.
    """
    index = tl.program_id(0)
    if RUN == 1:
        token, count = index, tl.minimum(tl.load(spans + index), 1)
    else:
        tile, skipped = index // (TILE // RUN), index % (TILE // RUN) * RUN
        token = tl.load(spans + 2 * tile) + skipped
        count = tl.minimum(tl.load(spans + 2 * tile + 1) - skipped, RUN)
    return token, count, tl.load(positions + token, count > 0, 0)


@triton.jit
def load_queries(
    queries: tl.tensor, token: tl.tensor, count: tl.tensor, STRIDE: tl.constexpr, HEAD_STRIDE: tl.constexpr,
    GROUP: tl.constexpr, DIM: tl.constexpr, RUN: tl.constexpr, MEMBERS: tl.constexpr,
) -> tl.tuple:  # fmt: skip
    """[RUN * MEMBERS, DIM], and for each line its query in the run, its head, and whether it is real."""
    lines = tl.arange(0, RUN * MEMBERS)
    query, head = lines // MEMBERS, tl.program_id(1) * GROUP + lines % MEMBERS
    real = (query < count) & (lines % MEMBERS < GROUP)
    where = (
        queries
        + ((token + query).to(tl.int64) * STRIDE + head * HEAD_STRIDE)[:, None]
        + tl.arange(0, DIM)[None, :]
    )
    return tl.load(where, real[:, None], 0.0), query, head, real


@triton.jit
def _load_windows(
    means: tl.tensor, pages: tl.tensor, ends: tl.tensor, MEANS_STRIDE: tl.constexpr, PAGE: tl.constexpr,
    DIM: tl.constexpr, STEP: tl.constexpr,
) -> tl.tensor:  # fmt: skip
    page = tl.load(pages + ends // PAGE).to(tl.int64)
    return tl.load(
        means + (page * MEANS_STRIDE + ends % PAGE // STEP * DIM)[:, None] + tl.arange(0, DIM)[None, :]
    )


@triton.jit(do_not_specialize=["table_width"])
def weigh(
    queries: tl.tensor, spans: tl.tensor, positions: tl.tensor, slots: tl.tensor, table: tl.tensor, table_width: int,
    scale: float, STRIDE: tl.constexpr, HEAD_STRIDE: tl.constexpr, KV_HEADS: tl.constexpr, GROUP: tl.constexpr,
    PAGE: tl.constexpr, DIM: tl.constexpr, RUN: tl.constexpr, MEMBERS: tl.constexpr, TILE: tl.constexpr,
    coarse: tl.tensor, totals: tl.tensor, sparse_from: int, MEANS_STRIDE: tl.constexpr, SLOTS: tl.constexpr,
    STEP: tl.constexpr, WINDOWS: tl.constexpr,
) -> None:  # fmt: skip
    """totals [token, head, split]: the base-2 logarithm of a head's weights over a split of the coarse windows."""
    token, count, start = find_run(spans, positions, RUN, TILE)
    if (count <= 0) | (start + count < sparse_from):
        return
    q, query, head, real = load_queries(queries, token, count, STRIDE, HEAD_STRIDE, GROUP, DIM, RUN, MEMBERS)
    pages, coarse = table + tl.load(slots + token) * table_width, coarse + tl.program_id(1) * SLOTS * DIM
    split, splits, windows = tl.program_id(2), tl.num_programs(2), (start + count) // STEP - 1
    row_max, total = tl.full([RUN * MEMBERS], -1e30, tl.float32), tl.zeros([RUN * MEMBERS], tl.float32)
    for first in range(split * WINDOWS, windows, splits * WINDOWS):
        ends = (first + tl.arange(0, WINDOWS) + 2) * STEP - 1
        keys = _load_windows(
            coarse, pages, tl.minimum(ends, (windows + 1) * STEP - 1), MEANS_STRIDE, PAGE, DIM, STEP
        )
        scores = tl.dot(q, tl.trans(keys), input_precision="ieee") * scale
        scores = tl.where(ends[None, :] <= (start + query)[:, None], scores, -float("inf"))
        new_max = tl.maximum(row_max, tl.max(scores, 1))
        row_max, total = (
            new_max,
            total * tl.exp2(row_max - new_max) + tl.sum(tl.exp2(scores - new_max[:, None]), 1),
        )
    at = ((token + query) * KV_HEADS * GROUP + head) * splits + split
    tl.store(totals + at, row_max + tl.log2(tl.maximum(total, 1e-30)), real)


@triton.jit(do_not_specialize=["table_width"])
def score(
    queries: tl.tensor, spans: tl.tensor, positions: tl.tensor, slots: tl.tensor, table: tl.tensor, table_width: int,
    scale: float, STRIDE: tl.constexpr, HEAD_STRIDE: tl.constexpr, KV_HEADS: tl.constexpr, GROUP: tl.constexpr,
    PAGE: tl.constexpr, DIM: tl.constexpr, RUN: tl.constexpr, MEMBERS: tl.constexpr, TILE: tl.constexpr,
    fine: tl.tensor, totals: tl.tensor, shares: tl.tensor, sparse_from: int, MEANS_STRIDE: tl.constexpr,
    SLOTS: tl.constexpr, STEP: tl.constexpr, WINDOWS: tl.constexpr, SPLITS: tl.constexpr, BLOCKS: tl.constexpr,
    LOCAL: tl.constexpr,
) -> None:  # fmt: skip
    """shares [token, kv head, 2, block]: of the best fine window that starts in a block, and of the last one."""
    token, count, start = find_run(spans, positions, RUN, TILE)
    if (count <= 0) | (start + count < sparse_from):
        return
    q, query, head, real = load_queries(queries, token, count, STRIDE, HEAD_STRIDE, GROUP, DIM, RUN, MEMBERS)
    at = (((token + query) * KV_HEADS * GROUP + head) * SPLITS)[:, None] + tl.arange(0, SPLITS)[None, :]
    partials = tl.load(totals + at, real[:, None], 1e30)
    total = tl.max(partials, 1) + tl.log2(tl.sum(tl.exp2(partials - tl.max(partials, 1)[:, None]), 1))
    pages, fine = table + tl.load(slots + token) * table_width, fine + tl.program_id(1) * SLOTS * DIM
    # Only blocks before the local ones compete, so every query sees all the windows that matter to it.
    windows, last_end = 4 * ((start + count - 1) // (4 * STEP) - LOCAL), (start + count) // STEP * STEP - 1
    members, quarter = tl.arange(0, RUN)[None, :], tl.arange(0, 4)[None, :, None]
    shares += ((token + members).to(tl.int64) * KV_HEADS + tl.program_id(1)) * 2 * BLOCKS
    for first in range(tl.program_id(2) * WINDOWS, windows, tl.num_programs(2) * WINDOWS):
        ends = (first + tl.arange(0, WINDOWS) + 2) * STEP - 1
        keys = _load_windows(fine, pages, tl.minimum(ends, last_end), MEANS_STRIDE, PAGE, DIM, STEP)
        # Windows go down and heads across, where a thread holds what it must add up.
        logs = tl.dot(keys, tl.trans(q), input_precision="ieee") * scale - total[None, :]
        sums = tl.sum(tl.reshape(tl.exp2(tl.minimum(logs, 100.0)), WINDOWS, RUN, MEMBERS), 2)
        if LOCAL == 0:  # the last window of the block before its own may still be open
            sums = tl.where(ends[:, None] <= start + members, sums, 0.0)
        sums = tl.reshape(sums, WINDOWS // 4, 4, RUN)
        blocks = first // 4 + tl.arange(0, WINDOWS // 4)[:, None]
        wanted = (members < count) & (blocks < BLOCKS)
        tl.store(shares + blocks, tl.max(sums, 1), wanted)
        tl.store(shares + BLOCKS + blocks, tl.max(tl.where(quarter == 3, sums, 0.0), 1), wanted)


@triton.jit
def select(
    spans: tl.tensor, positions: tl.tensor, shares: tl.tensor, lists: tl.tensor, sparse_from: int,
    KV_HEADS: tl.constexpr, RUN: tl.constexpr, TILE: tl.constexpr, BLOCK: tl.constexpr, BLOCKS: tl.constexpr,
    FIRST: tl.constexpr, LOCAL: tl.constexpr, KEPT: tl.constexpr,
) -> None:  # fmt: skip
    """lists [the run's first token, kv head, 1 + BLOCKS]: a count, then the blocks that any of its queries keeps."""
    token, count, start = find_run(spans, positions, RUN, TILE)
    if count <= 0:
        return
    members, blocks = tl.arange(0, RUN)[:, None], tl.arange(0, BLOCKS)[None, :]
    own = start + members
    kept = (members < count) & (blocks <= own // BLOCK)
    if start + count >= sparse_from:
        open_ = kept & (own + 1 >= sparse_from) & (blocks >= FIRST) & (blocks < own // BLOCK - LOCAL)
        where = shares + ((token + members).to(tl.int64) * KV_HEADS + tl.program_id(1)) * 2 * BLOCKS + blocks
        best = tl.maximum(tl.load(where, open_, 0.0), tl.load(where + BLOCKS - 1, open_ & (blocks > 0), 0.0))
        # Shares are not negative, so their bits are in their order. The threshold is found bit by bit.
        bits = tl.where(open_, best.to(tl.int32, bitcast=True) & 0x7FFFFFFF, -1)
        FREE: tl.constexpr = KEPT - FIRST - LOCAL - 1
        least, bit = tl.zeros([RUN, 1], tl.int32), tl.full([RUN, 1], 1 << 30, tl.int32)
        for _ in range(31):
            trial, bit = least | bit, bit >> 1
            least = tl.where(tl.sum((bits >= trial).to(tl.int32), 1, keep_dims=True) >= FREE, trial, least)
        spare = FREE - tl.sum((bits > least).to(tl.int32), 1, keep_dims=True)
        tied = (bits == least) & (tl.cumsum((bits == least).to(tl.int32), 1) <= spare)
        kept = tl.where(open_, (bits > least) | tied, kept)
    query_bits = tl.sum(kept.to(tl.int32) << members, 0)
    offsets = tl.cumsum((query_bits != 0).to(tl.int32), 0)
    lists += (token.to(tl.int64) * KV_HEADS + tl.program_id(1)) * (1 + BLOCKS)
    tl.store(lists + offsets, tl.arange(0, BLOCKS) | (query_bits << BIT_SHIFT), query_bits != 0)
    tl.store(lists, tl.max(offsets))
