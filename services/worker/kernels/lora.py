"""Low-rank adapters, several in one batch. Each tile of tokens has one adapter, so both products are dots.

One kernel shrinks x to the rank, with the inputs split so that few tokens still fill the card. The
other adds up those splits, expands them, and makes the only pass over the base product.
"""

import torch
import triton
import triton.language as tl
from torch import Tensor

from .elementwise import gated
from .launch import await_inputs, early_start
from .operands import RANK_BLOCK, Groups, Lora

_RANK = tl.constexpr(RANK_BLOCK)


def adapt(out: Tensor, x: Tensor, lora: Lora, groups: Groups) -> None:
    (first, *rest), tiles = lora.widths, groups.tiles
    blocks = sum(triton.cdiv(width, tiles.outputs) for width in lora.widths)
    _expand[(blocks, len(groups.places))](
        out, *_expansion(x, lora, groups), first, rest[0] if rest else first, tiles.outputs,
        num_warps=tiles.warps, num_stages=1, **early_start(x.device),
    )  # fmt: skip


def adapt_and_gate(both: Tensor, x: Tensor, lora: Lora, groups: Groups) -> Tensor:
    out, outputs = both.new_empty(len(both), lora.widths[0]), groups.tiles.outputs // 2
    _expand_and_gate[(triton.cdiv(out.shape[1], outputs), len(groups.places))](
        both, out, *_expansion(x, lora, groups), outputs,
        num_warps=groups.tiles.warps, num_stages=1, **early_start(x.device),
    )  # fmt: skip
    return out


def _expansion(x: Tensor, lora: Lora, groups: Groups) -> tuple[Tensor | int, ...]:
    """Shrink x. Returns the arguments that both expanding kernels take."""
    (_, parts, rank, inputs), tiles = lora.a.shape, groups.tiles
    blocks, step = rank // RANK_BLOCK, tiles.inputs * 2 // x.itemsize
    share = triton.cdiv(inputs, tiles.splits * step) * step
    grid = parts * blocks, tiles.splits, len(groups.places)  # programs that read the same x are neighbours
    low = x.new_empty(grid[2], grid[0], grid[1], tiles.tokens, RANK_BLOCK, dtype=torch.float32)
    shared = low, lora.ranks, groups.order, groups.places, lora.ranks.stride(0), parts, blocks
    _shrink[grid](
        x, lora.a, lora.a.stride(0), *shared, tiles.splits, tiles.tokens, inputs, share, step,
        num_warps=4, num_stages=tiles.stages, **early_start(x.device),
    )  # fmt: skip
    return lora.b, lora.b.stride(0), *shared, tiles.splits, tiles.tokens, lora.b.shape[2]


@triton.jit
def _rank_of(ranks: tl.tensor, place: tl.tensor, part: tl.tensor, STRIDE: tl.constexpr) -> tl.tensor:
    return tl.load(ranks + (place - 1) * STRIDE + part, place > 0, 0)


@triton.jit
def _shrink(
    x: tl.tensor, a: tl.tensor, A_STRIDE: tl.constexpr, low: tl.tensor, ranks: tl.tensor, order: tl.tensor,
    places: tl.tensor, RANKS_STRIDE: tl.constexpr, PARTS: tl.constexpr, BLOCKS: tl.constexpr,
    SPLITS: tl.constexpr, TOKENS: tl.constexpr, K: tl.constexpr, SHARE: tl.constexpr, STEP: tl.constexpr,
    EARLY: tl.constexpr,
) -> None:  # fmt: skip
    block, split, tile = tl.program_id(0), tl.program_id(1), tl.program_id(2)
    groups, directions = tl.arange(0, TOKENS), tl.arange(0, _RANK)
    place, tokens = tl.load(places + tile), tl.load(order + tile * TOKENS + groups)[:, None]
    rank = _rank_of(ranks, place, block // BLOCKS, RANKS_STRIDE)
    await_inputs(EARLY)
    if block % BLOCKS * _RANK < rank:
        rows = x + tokens.to(tl.int64) * K
        matrix = a + (place - 1).to(tl.int64) * A_STRIDE + (block * _RANK + directions)[None, :] * K
        sums = tl.zeros([TOKENS, _RANK], tl.float32)
        for start in range(0, SHARE, STEP):
            at = split * SHARE + start + tl.arange(0, STEP)
            part = tl.load(rows + at[None, :], (tokens >= 0) & (at < K)[None, :], 0.0)
            weights = tl.load(matrix + at[:, None], (at < K)[:, None], 0.0)
            sums = tl.dot(part, weights, sums, input_precision="ieee")
        first = ((tile.to(tl.int64) * PARTS * BLOCKS + block) * SPLITS + split) * TOKENS
        tl.store(low + (first + groups)[:, None] * _RANK + directions[None, :], sums)


@triton.jit
def _change(
    low: tl.tensor, columns: tl.tensor, real: tl.tensor, rank: tl.tensor,
    SPLITS: tl.constexpr, TOKENS: tl.constexpr, N: tl.constexpr,
) -> tl.tensor:  # fmt: skip
    """low: points at this tile and part. columns: [1, outputs], point into the first row of its B."""
    directions = tl.arange(0, _RANK)
    lines = tl.arange(0, SPLITS)[:, None, None] * TOKENS + tl.arange(0, TOKENS)[None, :, None]
    low += lines * _RANK + directions[None, None, :]
    sums = tl.zeros([TOKENS, columns.shape[1]], tl.float32)
    for start in range(0, rank, _RANK):
        weights = tl.load(columns + (start + directions)[:, None] * N, real, 0.0)
        shrunk = tl.sum(tl.load(low + start * (SPLITS * TOKENS)), 0)
        sums = tl.dot(shrunk.to(weights.dtype), weights, sums, input_precision="ieee")
    return sums


@triton.jit
def _expand(
    out: tl.tensor, b: tl.tensor, B_STRIDE: tl.constexpr, low: tl.tensor, ranks: tl.tensor, order: tl.tensor,
    places: tl.tensor, RANKS_STRIDE: tl.constexpr, PARTS: tl.constexpr, BLOCKS: tl.constexpr,
    SPLITS: tl.constexpr, TOKENS: tl.constexpr, N: tl.constexpr, FIRST: tl.constexpr, OTHER: tl.constexpr,
    OUTPUTS: tl.constexpr, EARLY: tl.constexpr,
) -> None:  # fmt: skip
    """The first part has FIRST outputs, and each other part OTHER. No program spans two parts."""
    block, tile = tl.program_id(0), tl.program_id(1)
    FIRST_BLOCKS: tl.constexpr = (FIRST + OUTPUTS - 1) // OUTPUTS
    OTHER_BLOCKS: tl.constexpr = (OTHER + OUTPUTS - 1) // OUTPUTS
    later = (block >= FIRST_BLOCKS).to(tl.int32)
    others = tl.maximum(block - FIRST_BLOCKS, 0) // OTHER_BLOCKS
    part = later + others
    start = later * FIRST + others * OTHER + (block - later * FIRST_BLOCKS - others * OTHER_BLOCKS) * OUTPUTS
    columns = (start + tl.arange(0, OUTPUTS))[None, :]
    real = columns < FIRST + part * OTHER
    place, tokens = tl.load(places + tile), tl.load(order + tile * TOKENS + tl.arange(0, TOKENS))[:, None]
    rank = _rank_of(ranks, place, part, RANKS_STRIDE)
    await_inputs(EARLY)
    if rank > 0:
        where = out + tokens.to(tl.int64) * N + columns
        base = tl.load(where, (tokens >= 0) & real)
        low += (tile.to(tl.int64) * PARTS + part) * (BLOCKS * SPLITS * TOKENS * _RANK)
        change = _change(
            low, b + (place - 1).to(tl.int64) * B_STRIDE + columns, real, rank, SPLITS, TOKENS, N
        )
        tl.store(where, base.to(tl.float32) + change, (tokens >= 0) & real)


@triton.jit
def _expand_and_gate(
    both: tl.tensor, out: tl.tensor, b: tl.tensor, B_STRIDE: tl.constexpr, low: tl.tensor, ranks: tl.tensor,
    order: tl.tensor, places: tl.tensor, RANKS_STRIDE: tl.constexpr, PARTS: tl.constexpr, BLOCKS: tl.constexpr,
    SPLITS: tl.constexpr, TOKENS: tl.constexpr, N: tl.constexpr, OUTPUTS: tl.constexpr, EARLY: tl.constexpr,
) -> None:  # fmt: skip
    HALF: tl.constexpr = N // 2
    PART_WORDS: tl.constexpr = BLOCKS * SPLITS * TOKENS * _RANK
    columns, tile = (tl.program_id(0) * OUTPUTS + tl.arange(0, OUTPUTS))[None, :], tl.program_id(1)
    place, tokens = tl.load(places + tile), tl.load(order + tile * TOKENS + tl.arange(0, TOKENS))[:, None]
    gate_rank, up_rank = _rank_of(ranks, place, 0, RANKS_STRIDE), _rank_of(ranks, place, 1, RANKS_STRIDE)
    await_inputs(EARLY)
    if place >= 0:
        real, rows = columns < HALF, tokens.to(tl.int64)
        gate = tl.load(both + rows * N + columns, (tokens >= 0) & real, 0.0)
        up = tl.load(both + rows * N + HALF + columns, (tokens >= 0) & real, 0.0)
        low += tile.to(tl.int64) * PARTS * PART_WORDS
        weights = b + (place - 1).to(tl.int64) * B_STRIDE + columns
        gate_change = _change(low, weights, real, gate_rank, SPLITS, TOKENS, N)
        up_change = _change(low + PART_WORDS, weights + HALF, real, up_rank, SPLITS, TOKENS, N)
        result = gated(gate.to(tl.float32) + gate_change, up.to(tl.float32) + up_change)
        tl.store(out + rows * HALF + columns, result, (tokens >= 0) & real)
