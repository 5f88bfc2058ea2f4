"""MLA in its absorbed form. All heads share the cached latent, so a block of queries is made of heads."""

import math
from dataclasses import replace
from typing import Any

import triton
import triton.language as tl
from torch import Tensor

from .attention import Blocks, empty_state, load_heads
from .hopper import mla as hopper
from .launch import await_inputs, early_start, is_hopper
from .mla_ref import LatentRope
from .operands import Batch
from .splits import Partials, Splitting, decode_grid, find_split, list_splits, merge_splits, padded_rows
from .tiles import TILE_TOKENS, TileMetadata

# Measured on an H200 with a 16-bit latent of 512.
BLOCKS = {"few heads": Blocks(16, 32, 4, 3, 6), "many": Blocks(64, 32, 8, 3, 6)}
_FALLBACK = Blocks(16, 16, 4, 1)
# Each split writes a whole latent for every head, so many heads take fewer splits, and all keep them in 16 bits.
SPLITTINGS = {"few heads": Splitting(256, 8, 64), "many": Splitting(512, 8, 32)}
_HEADS_AT_ONCE = 16


def rotate_and_store(
    rotary: Tensor, compressed: Tensor, rope: LatentRope, pool: Tensor, layer: int, batch: Batch
) -> None:
    (tokens, heads, rope_dim), rank = rotary.shape, compressed.shape[1] - rotary.shape[2]
    gain, eps = rope.norm[:2] if rope.norm else (None, 0.0)
    _rotate_and_store[(tokens, triton.cdiv(heads, _HEADS_AT_ONCE) + 1)](
        rotary, compressed, rope.rotations, gain, eps, pool,
        batch.positions, batch.slots, batch.page_table, batch.page_table.shape[1], layer,
        *rotary.stride()[:2], compressed.stride(0), pool.stride(0), pool.shape[4], heads, _HEADS_AT_ONCE,
        rank, _width(rank), rope_dim, triton.next_power_of_2(rope_dim // 2), rope.interleaved,
        **early_start(pool.device),
    )  # fmt: skip


def attend(
    absorbed: Tensor,
    rotary: Tensor,
    pool: Tensor,
    layer: int,
    batch: Batch,
    scale: float,
    chosen: Tensor | None = None,
) -> Tensor:
    (_, heads, rank), rope_dim = absorbed.shape, rotary.shape[2]
    out, scale = absorbed.new_empty(absorbed.shape), math.log2(math.e) * scale

    def launch(kernel: Any, grid: tuple[int, ...], block: Blocks, *rest: object) -> None:
        kernel[grid](
            absorbed, rotary, pool, batch.slots, batch.page_table, batch.page_table.shape[1],
            layer, scale, *absorbed.stride()[:2], *rotary.stride()[:2],
            heads, rank, _width(rank), rope_dim, _width(rope_dim), pool.shape[4], pool.stride(0),
            block.queries, block.keys, *rest,
            num_warps=block.warps, num_stages=block.stages, **early_start(pool.device),
        )  # fmt: skip

    tuned = is_hopper(pool.device) and pool.itemsize == 2 and rank <= 512 and rope_dim <= 64
    kind, count = "few heads" if heads <= 32 else "many", 0 if chosen is None else chosen.shape[1]
    beyond = None
    if count:
        batch, beyond = batch.shared(within_choice, count)
    if rows := len(lengths := batch.lengths):
        block, splitting = BLOCKS[kind] if tuned else _FALLBACK, SPLITTINGS[kind]
        partials = Partials.empty(lengths, heads, rank, splitting, out.dtype)
        grid = decode_grid(lengths, splitting, triton.cdiv(heads, block.queries), block.programs)
        launch(
            _decode,
            grid,
            block,
            chosen,
            count,
            lengths,
            rows,
            *partials,
            padded_rows(lengths),
            *splitting[:3],
        )
        merge_splits(partials, lengths, splitting, out)
    # Prefill runs second, because padded decode rows may write over its first tokens.
    if (tiles := len(batch.metadata.tiles)) and hopper.suits(absorbed, rotary, pool):
        hopper.prefill(absorbed, rotary, pool, layer, batch, scale, out)
    elif tiles:
        block = BLOCKS["many"] if tuned else _FALLBACK
        grid = TILE_TOKENS * heads // block.queries, tiles
        launch(_prefill, grid, block, batch.positions, batch.metadata.tiles, out)
    if tiles and count:
        block = BLOCKS[kind] if tuned else _FALLBACK
        by_token = triton.cdiv(heads, block.queries), TILE_TOKENS, tiles
        launch(_prefill_chosen, by_token, block, chosen, count, batch.positions, beyond, out)
    return out


def within_choice(batch: Batch, count: int) -> tuple[Batch, Tensor]:
    """The batch with only the tiles whose contexts are chosen whole, and the other tiles.

    Its lengths count chosen positions.
    """
    tiles = batch.metadata.tiles
    whole = (batch.positions[tiles[:, 0]] + tiles[:, 1] <= count)[:, None]
    within = replace(batch, lengths=batch.lengths.clamp(max=count), metadata=TileMetadata(tiles * whole))
    return within, tiles * ~whole


def _width(size: int) -> int:
    return max(16, triton.next_power_of_2(size))


@triton.jit(do_not_specialize=["table_width", "layer"])
def _rotate_and_store(
    rotary: tl.tensor, compressed: tl.tensor, rotations: tl.tensor, gain: tl.tensor, eps: float, pool: tl.tensor,
    positions: tl.tensor, slots: tl.tensor, table: tl.tensor, table_width: int, layer: int,
    STRIDE: tl.constexpr, HEAD_STRIDE: tl.constexpr, COMPRESSED_STRIDE: tl.constexpr, PAGE_STRIDE: tl.constexpr,
    PAGE: tl.constexpr, HEADS: tl.constexpr, AT_ONCE: tl.constexpr, RANK: tl.constexpr, RANK_BLOCK: tl.constexpr,
    ROPE_DIM: tl.constexpr, HALF_BLOCK: tl.constexpr, INTERLEAVED: tl.constexpr, EARLY: tl.constexpr,
) -> None:  # fmt: skip
    """A token's first program stores it, and the others rotate its queries."""
    HALF: tl.constexpr = ROPE_DIM // 2
    APART: tl.constexpr = 1 if INTERLEAVED else HALF
    token, pairs = tl.program_id(0).to(tl.int64), tl.arange(0, HALF_BLOCK)[None, :]
    position, lows = tl.load(positions + token), 2 * pairs if INTERLEAVED else pairs
    cos = tl.load(rotations + position * ROPE_DIM + pairs, pairs < HALF)
    sin = tl.load(rotations + position * ROPE_DIM + HALF + pairs, pairs < HALF)
    await_inputs(EARLY)
    if tl.program_id(1) == 0:
        page = tl.load(table + tl.load(slots + token) * table_width + position // PAGE).to(tl.int64)
        source, dims = compressed + token * COMPRESSED_STRIDE, tl.arange(0, RANK_BLOCK)
        target = pool + page * PAGE_STRIDE + (layer * PAGE + position % PAGE) * (RANK + ROPE_DIM)
        latent = tl.load(source + dims, dims < RANK, 0.0).to(tl.float32)
        if gain is not None:
            latent *= tl.rsqrt(tl.sum(latent * latent) / RANK + eps)
            latent *= tl.load(gain + dims, dims < RANK).to(tl.float32)
        tl.store(target + dims, latent, dims < RANK)
        _rotate(source + RANK + lows, target + RANK + lows, pairs < HALF, cos, sin, APART)
    else:
        head = ((tl.program_id(1) - 1) * AT_ONCE + tl.arange(0, AT_ONCE))[:, None]
        queries = rotary + token * STRIDE + head * HEAD_STRIDE + lows
        _rotate(queries, queries, (head < HEADS) & (pairs < HALF), cos, sin, APART)


@triton.jit
def _rotate(
    source: tl.tensor, target: tl.tensor, real: tl.tensor, cos: tl.tensor, sin: tl.tensor, APART: tl.constexpr
) -> None:
    low, high = tl.load(source, real).to(tl.float32), tl.load(source + APART, real).to(tl.float32)
    tl.debug_barrier()  # in place, a thread must not store what another has yet to load
    tl.store(target, low * cos - high * sin, real)
    tl.store(target + APART, high * cos + low * sin, real)


@triton.jit(do_not_specialize=["table_width", "layer", "rows"])
def _decode(
    absorbed: tl.tensor, rotary: tl.tensor, pool: tl.tensor, slots: tl.tensor,
    table: tl.tensor, table_width: int, layer: int, scale: float,
    token_stride: int, head_stride: int, ROTARY_STRIDE: tl.constexpr, ROTARY_HEAD_STRIDE: tl.constexpr,
    HEADS: tl.constexpr, RANK: tl.constexpr, RANK_BLOCK: tl.constexpr, ROPE_DIM: tl.constexpr,
    ROPE_BLOCK: tl.constexpr, PAGE: tl.constexpr, PAGE_STRIDE: tl.constexpr, QUERIES: tl.constexpr, KEYS: tl.constexpr,
    chosen: tl.tensor, COUNT: tl.constexpr,
    lengths: tl.tensor, rows: int, partials: tl.tensor, weights: tl.tensor, ROWS: tl.constexpr,
    SIZE: tl.constexpr, FEW: tl.constexpr, MOST: tl.constexpr, EARLY: tl.constexpr,
) -> None:  # fmt: skip
    """One program: some of the heads, over every n-th of the batch's splits."""
    head, dims = tl.program_id(0) * QUERIES + tl.arange(0, QUERIES), tl.arange(0, RANK_BLOCK)[None, :]
    ends = list_splits(lengths, rows, ROWS, SIZE, FEW, MOST, 0)
    count, real = tl.max(ends), (head < HEADS)[:, None]
    for number in range(tl.program_id(1), count, tl.num_programs(1)):
        row, split, first, stop = find_split(number, ends, lengths, SIZE, FEW, MOST, 0)
        pages, row = table + tl.load(slots + row) * table_width, row.to(tl.int64)
        await_inputs(EARLY)
        found, weight = _scan(
            absorbed + row * token_stride + head.to(tl.int64) * head_stride,
            rotary + row * ROTARY_STRIDE + head * ROTARY_HEAD_STRIDE,
            real, stop - 1, pool, pages, layer, first, stop, scale, chosen, row * COUNT,
            RANK, RANK_BLOCK, ROPE_DIM, ROPE_BLOCK, PAGE, PAGE_STRIDE, KEYS,
        )  # fmt: skip
        part = (row * HEADS + head) * MOST + split
        tl.store(partials + part[:, None] * RANK + dims, found, real & (dims < RANK))
        tl.store(weights + part, weight, head < HEADS)
    await_inputs(EARLY)


@triton.jit(do_not_specialize=["table_width", "layer"])
def _prefill(
    absorbed: tl.tensor, rotary: tl.tensor, pool: tl.tensor, slots: tl.tensor,
    table: tl.tensor, table_width: int, layer: int, scale: float,
    token_stride: int, head_stride: int, ROTARY_STRIDE: tl.constexpr, ROTARY_HEAD_STRIDE: tl.constexpr,
    HEADS: tl.constexpr, RANK: tl.constexpr, RANK_BLOCK: tl.constexpr, ROPE_DIM: tl.constexpr,
    ROPE_BLOCK: tl.constexpr, PAGE: tl.constexpr, PAGE_STRIDE: tl.constexpr, QUERIES: tl.constexpr, KEYS: tl.constexpr,
    positions: tl.tensor, tiles: tl.tensor, out: tl.tensor, EARLY: tl.constexpr,
) -> None:  # fmt: skip
    """One program: some (token, head) pairs of a tile."""
    token, count = tl.load(tiles + 2 * tl.program_id(1)), tl.load(tiles + 2 * tl.program_id(1) + 1)
    skipped, start = tl.program_id(0) * QUERIES, tl.load(positions + token)
    stop = start + tl.minimum((skipped + QUERIES - 1) // HEADS + 1, count)
    pages = table + tl.load(slots + token) * table_width
    await_inputs(EARLY)
    if skipped >= count * HEADS:
        return
    members, dims = skipped + tl.arange(0, QUERIES), tl.arange(0, RANK_BLOCK)[None, :]
    real, own = (members < count * HEADS)[:, None], (start + members // HEADS)[:, None]
    tokens, head = (token + members // HEADS).to(tl.int64), (members % HEADS).to(tl.int64)
    found, _ = _scan(
        absorbed + tokens * token_stride + head * head_stride,
        rotary + tokens * ROTARY_STRIDE + head * ROTARY_HEAD_STRIDE,
        real, own, pool, pages, layer, 0, stop, scale, None, 0,
        RANK, RANK_BLOCK, ROPE_DIM, ROPE_BLOCK, PAGE, PAGE_STRIDE, KEYS,
    )  # fmt: skip
    tl.store(out + (tokens * HEADS + head)[:, None] * RANK + dims, found, real & (dims < RANK))


@triton.jit(do_not_specialize=["table_width", "layer"])
def _prefill_chosen(
    absorbed: tl.tensor, rotary: tl.tensor, pool: tl.tensor, slots: tl.tensor,
    table: tl.tensor, table_width: int, layer: int, scale: float,
    token_stride: int, head_stride: int, ROTARY_STRIDE: tl.constexpr, ROTARY_HEAD_STRIDE: tl.constexpr,
    HEADS: tl.constexpr, RANK: tl.constexpr, RANK_BLOCK: tl.constexpr, ROPE_DIM: tl.constexpr,
    ROPE_BLOCK: tl.constexpr, PAGE: tl.constexpr, PAGE_STRIDE: tl.constexpr, QUERIES: tl.constexpr, KEYS: tl.constexpr,
    chosen: tl.tensor, COUNT: tl.constexpr, positions: tl.tensor, tiles: tl.tensor, out: tl.tensor, EARLY: tl.constexpr,
) -> None:  # fmt: skip
    """One program: some of the heads of one token of a tile, since no two tokens choose alike."""
    await_inputs(EARLY)
    if tl.program_id(1) >= tl.load(tiles + 2 * tl.program_id(2) + 1):
        return
    token = (tl.load(tiles + 2 * tl.program_id(2)) + tl.program_id(1)).to(tl.int64)
    head, dims = tl.program_id(0) * QUERIES + tl.arange(0, QUERIES), tl.arange(0, RANK_BLOCK)[None, :]
    real, stop = (head < HEADS)[:, None], tl.minimum(tl.load(positions + token) + 1, COUNT)
    found, _ = _scan(
        absorbed + token * token_stride + head.to(tl.int64) * head_stride,
        rotary + token * ROTARY_STRIDE + head * ROTARY_HEAD_STRIDE,
        real, stop - 1, pool, table + tl.load(slots + token) * table_width, layer, 0, stop, scale,
        chosen, token * COUNT, RANK, RANK_BLOCK, ROPE_DIM, ROPE_BLOCK, PAGE, PAGE_STRIDE, KEYS,
    )  # fmt: skip
    tl.store(out + (token * HEADS + head)[:, None] * RANK + dims, found, real & (dims < RANK))


@triton.jit
def _scan(
    absorbed: tl.tensor, rotary: tl.tensor, real: tl.tensor, own: tl.tensor, pool: tl.tensor, pages: tl.tensor,
    layer: int, first: tl.tensor, stop: tl.tensor, scale: float, chosen: tl.tensor, list_at: tl.tensor,
    RANK: tl.constexpr, RANK_BLOCK: tl.constexpr, ROPE_DIM: tl.constexpr, ROPE_BLOCK: tl.constexpr,
    PAGE: tl.constexpr, PAGE_STRIDE: tl.constexpr, KEYS: tl.constexpr,
) -> tl.tuple:  # fmt: skip
    """Attend to the positions from `first` to `stop`. Returns the latents' means, and their weights' logarithms.

    absorbed, rotary: [queries], pointers to the two parts of each query. `own` has the queries' positions.
    With `chosen`, all of these count within the list of positions that starts at `list_at`.
    """
    DIM: tl.constexpr = RANK + ROPE_DIM
    dims, rope_dim = tl.arange(0, RANK_BLOCK)[None, :], tl.arange(0, ROPE_BLOCK)[None, :]
    plain = tl.load(absorbed[:, None] + dims, real & (dims < RANK), 0.0)
    rotated = tl.load(rotary[:, None] + rope_dim, real & (rope_dim < ROPE_DIM), 0.0)
    acc, row_max, total = empty_state(absorbed.shape[0], RANK_BLOCK)
    for begin in range(first, stop, KEYS):
        at = begin + tl.arange(0, KEYS)
        read = tl.minimum(at, stop - 1)  # stale bytes may be NaN, which a weight of 0 would not hide
        if chosen is not None:
            read = tl.load(chosen + list_at + read)
        page = tl.load(pages + read // PAGE).to(tl.int64)
        where = pool + (page * PAGE_STRIDE + (layer * PAGE + read % PAGE) * DIM)[:, None]
        latents = load_heads(where + dims, dims, RANK)
        keys = load_heads(where + RANK + rope_dim, rope_dim, ROPE_DIM)
        scores = tl.dot(rotated, tl.trans(keys), input_precision="ieee")
        scores = tl.dot(plain, tl.trans(latents), scores, input_precision="ieee")
        scores = tl.where(at[None, :] <= own, scores * scale, -float("inf"))
        new_max = tl.maximum(row_max, tl.max(scores, 1))
        shares, rescale = tl.exp2(scores - new_max[:, None]), tl.exp2(row_max - new_max)
        acc = tl.dot(shares.to(latents.dtype), latents, acc * rescale[:, None], input_precision="ieee")
        row_max, total = new_max, total * rescale + tl.sum(shares, 1)
    return acc / total[:, None], row_max + tl.log2(total)
