"""LoRA with several adapters in one batch. Each tile of tokens has one adapter, so both matmuls are `tl.dot`s.

The shrink kernel computes A x, with the inputs split so that a few tokens still fill the GPU. The expand kernel
adds up those splits, multiplies by B, and makes the only pass over the base layer's output.
"""

import torch
import triton
import triton.language as tl
from torch import Tensor

from .elementwise import gated
from .experts_ref import Routes
from .launch import await_inputs, early_start
from .lora_operands import MAX_MODULES, RANK_BLOCK, LoraBatch, LoraWeights

_RANK = tl.constexpr(RANK_BLOCK)
_EXPERT_BLOCK = 8192  # elements of A or B that a program of `_expert_lora` loads at a time


def add_lora(out: Tensor, x: Tensor, lora: LoraWeights, batch: LoraBatch, scale: float = 1.0) -> None:
    tiling, widths = batch.tiling, lora.widths + (0,) * (MAX_MODULES - len(lora.widths))
    blocks = sum(-(-width // tiling.outputs) for width in lora.widths)  # `triton.cdiv` takes microseconds
    _expand[(blocks, len(batch.slots))](
        out, *_run_shrink(x, lora, batch), *widths, scale, tiling.outputs,
        num_warps=tiling.warps, num_stages=1, **early_start(x.device),
    )  # fmt: skip


def add_lora_and_gate(
    both: Tensor, x: Tensor, lora: LoraWeights, batch: LoraBatch, activation: str = "silu"
) -> Tensor:
    out, outputs = both.new_empty(len(both), both.shape[1] // 2), batch.tiling.outputs // 2
    _expand_and_gate[(triton.cdiv(out.shape[1], outputs), len(batch.slots))](
        both, out, *_run_shrink(x, lora, batch), activation == "gelu_tanh", outputs,
        num_warps=batch.tiling.warps, num_stages=1, **early_start(x.device),
    )  # fmt: skip
    return out


def add_expert_lora(
    out: Tensor, x: Tensor, lora: LoraWeights, batch: LoraBatch, routes: Routes, per_token: bool
) -> None:
    _, experts, rank, inputs = lora.a.shape
    rank_block = triton.next_power_of_2(rank)
    _expert_lora[(len(out),)](
        out, x, lora.a, lora.b, lora.ranks, batch.token_slots, routes.experts,
        lora.a.stride(0), lora.b.stride(0), lora.ranks.stride(0), routes.local.start, experts, routes.top,
        per_token, out.shape[1], inputs, rank, rank_block, min(512, _EXPERT_BLOCK // rank_block),
        num_warps=8, **early_start(x.device),
    )  # fmt: skip


def _run_shrink(x: Tensor, lora: LoraWeights, batch: LoraBatch) -> tuple[Tensor | int, ...]:
    """Returns the arguments that both expand kernels take."""
    (_, modules, rank, inputs), tiling = lora.a.shape, batch.tiling
    blocks, step = rank // RANK_BLOCK, tiling.inputs * 2 // x.itemsize
    share = -(-inputs // (tiling.splits * step)) * step
    grid = modules * blocks, tiling.splits, len(batch.slots)  # programs that read the same x are neighbours
    low = x.new_empty(grid[2], grid[0], grid[1], tiling.tokens, RANK_BLOCK, dtype=torch.float32)
    shared = low, lora.ranks, batch.order, batch.slots, lora.ranks.stride(0), modules, blocks
    _shrink[grid](
        x, lora.a, lora.a.stride(0), *shared, tiling.splits, tiling.tokens, inputs, share, step,
        num_warps=4, num_stages=tiling.stages, **early_start(x.device),
    )  # fmt: skip
    return lora.b, lora.b.stride(0), *shared, tiling.splits, tiling.tokens, lora.b.shape[2]


@triton.jit
def _rank_of(ranks: tl.tensor, slot: tl.tensor, module: tl.tensor, STRIDE: tl.constexpr) -> tl.tensor:
    return tl.load(ranks + (slot - 1) * STRIDE + module, slot > 0, 0)


@triton.jit
def _shrink(
    x: tl.tensor, a: tl.tensor, A_STRIDE: tl.constexpr, low: tl.tensor, ranks: tl.tensor, order: tl.tensor,
    slots: tl.tensor, RANKS_STRIDE: tl.constexpr, MODULES: tl.constexpr, BLOCKS: tl.constexpr,
    SPLITS: tl.constexpr, TOKENS: tl.constexpr, K: tl.constexpr, SHARE: tl.constexpr, STEP: tl.constexpr,
    EARLY: tl.constexpr,
) -> None:  # fmt: skip
    block, split, tile = tl.program_id(0), tl.program_id(1), tl.program_id(2)
    members, directions = tl.arange(0, TOKENS), tl.arange(0, _RANK)
    slot, tokens = tl.load(slots + tile), tl.load(order + tile * TOKENS + members)[:, None]
    rank = _rank_of(ranks, slot, block // BLOCKS, RANKS_STRIDE)
    await_inputs(EARLY)
    if block % BLOCKS * _RANK < rank:
        rows = x + tokens.to(tl.int64) * K
        matrix = a + (slot - 1).to(tl.int64) * A_STRIDE + (block * _RANK + directions)[None, :] * K
        sums = tl.zeros([TOKENS, _RANK], tl.float32)
        for start in range(0, SHARE, STEP):
            at = split * SHARE + start + tl.arange(0, STEP)
            inputs = tl.load(rows + at[None, :], (tokens >= 0) & (at < K)[None, :], 0.0)
            weights = tl.load(matrix + at[:, None], (at < K)[:, None], 0.0)
            sums = tl.dot(inputs, weights, sums, input_precision="ieee")
        first = ((tile.to(tl.int64) * MODULES * BLOCKS + block) * SPLITS + split) * TOKENS
        tl.store(low + (first + members)[:, None] * _RANK + directions[None, :], sums)


@triton.jit
def _delta(
    low: tl.tensor, columns: tl.tensor, real: tl.tensor, rank: tl.tensor,
    SPLITS: tl.constexpr, TOKENS: tl.constexpr, N: tl.constexpr,
) -> tl.tensor:  # fmt: skip
    """low: points at this tile and module. columns: [1, outputs], point into the first row of its B."""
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
    slots: tl.tensor, RANKS_STRIDE: tl.constexpr, MODULES: tl.constexpr, BLOCKS: tl.constexpr,
    SPLITS: tl.constexpr, TOKENS: tl.constexpr, N: tl.constexpr,
    N0: tl.constexpr, N1: tl.constexpr, N2: tl.constexpr, N3: tl.constexpr, SCALE: tl.constexpr,
    OUTPUTS: tl.constexpr, EARLY: tl.constexpr,
) -> None:  # fmt: skip
    """N0 to N3 are the outputs of the stacked modules, and 0 for absent ones. No program spans two modules."""
    block, tile = tl.program_id(0), tl.program_id(1)
    BLOCKS0: tl.constexpr = (N0 + OUTPUTS - 1) // OUTPUTS
    BLOCKS1: tl.constexpr = (N1 + OUTPUTS - 1) // OUTPUTS
    BLOCKS2: tl.constexpr = (N2 + OUTPUTS - 1) // OUTPUTS
    past0, past1 = (block >= BLOCKS0).to(tl.int32), (block >= BLOCKS0 + BLOCKS1).to(tl.int32)
    past2 = (block >= BLOCKS0 + BLOCKS1 + BLOCKS2).to(tl.int32)
    module, within = past0 + past1 + past2, block - past0 * BLOCKS0 - past1 * BLOCKS1 - past2 * BLOCKS2
    columns = (past0 * N0 + past1 * N1 + past2 * N2 + within * OUTPUTS + tl.arange(0, OUTPUTS))[None, :]
    real = columns < N0 + past0 * N1 + past1 * N2 + past2 * N3
    slot, tokens = tl.load(slots + tile), tl.load(order + tile * TOKENS + tl.arange(0, TOKENS))[:, None]
    rank = _rank_of(ranks, slot, module, RANKS_STRIDE)
    await_inputs(EARLY)
    if rank > 0:
        where = out + tokens.to(tl.int64) * N + columns
        base = tl.load(where, (tokens >= 0) & real)
        low += (tile.to(tl.int64) * MODULES + module) * (BLOCKS * SPLITS * TOKENS * _RANK)
        delta = _delta(low, b + (slot - 1).to(tl.int64) * B_STRIDE + columns, real, rank, SPLITS, TOKENS, N)
        if SCALE != 1:
            delta *= SCALE
        tl.store(where, base.to(tl.float32) + delta, (tokens >= 0) & real)


@triton.jit
def _expand_and_gate(
    both: tl.tensor, out: tl.tensor, b: tl.tensor, B_STRIDE: tl.constexpr, low: tl.tensor, ranks: tl.tensor,
    order: tl.tensor, slots: tl.tensor, RANKS_STRIDE: tl.constexpr, MODULES: tl.constexpr, BLOCKS: tl.constexpr,
    SPLITS: tl.constexpr, TOKENS: tl.constexpr, N: tl.constexpr, GELU: tl.constexpr, OUTPUTS: tl.constexpr,
    EARLY: tl.constexpr,
) -> None:  # fmt: skip
    """The gate and the up projection are two modules, or the halves of one."""
    UP: tl.constexpr = MODULES - 1
    HALF: tl.constexpr = N // 2
    MODULE_WORDS: tl.constexpr = BLOCKS * SPLITS * TOKENS * _RANK
    columns, tile = (tl.program_id(0) * OUTPUTS + tl.arange(0, OUTPUTS))[None, :], tl.program_id(1)
    slot, tokens = tl.load(slots + tile), tl.load(order + tile * TOKENS + tl.arange(0, TOKENS))[:, None]
    gate_rank, up_rank = _rank_of(ranks, slot, 0, RANKS_STRIDE), _rank_of(ranks, slot, UP, RANKS_STRIDE)
    await_inputs(EARLY)
    if slot >= 0:
        real, rows = columns < HALF, tokens.to(tl.int64)
        gate = tl.load(both + rows * N + columns, (tokens >= 0) & real, 0.0)
        up = tl.load(both + rows * N + HALF + columns, (tokens >= 0) & real, 0.0)
        low += tile.to(tl.int64) * MODULES * MODULE_WORDS
        weights = b + (slot - 1).to(tl.int64) * B_STRIDE + columns
        gate_delta = _delta(low, weights, real, gate_rank, SPLITS, TOKENS, N)
        up_delta = _delta(low + UP * MODULE_WORDS, weights + HALF, real, up_rank, SPLITS, TOKENS, N)
        result = gated(
            gate.to(tl.float32) + gate_delta, up.to(tl.float32) + up_delta, GELU, out.dtype.element_ty
        )
        tl.store(out + rows * HALF + columns, result, (tokens >= 0) & real)


@triton.jit
def _expert_lora(
    out: tl.tensor, x: tl.tensor, a: tl.tensor, b: tl.tensor, ranks: tl.tensor, token_slots: tl.tensor,
    experts: tl.tensor, A_STRIDE: tl.constexpr, B_STRIDE: tl.constexpr, RANKS_STRIDE: tl.constexpr,
    FIRST_EXPERT: tl.constexpr, EXPERTS: tl.constexpr, TOP: tl.constexpr, PER_TOKEN: tl.constexpr,
    N: tl.constexpr, K: tl.constexpr, MAX_RANK: tl.constexpr, RANKS: tl.constexpr, STEP: tl.constexpr,
    EARLY: tl.constexpr,
) -> None:  # fmt: skip
    """One program: one (token, expert) pair. Few pairs share both adapter and expert, so they are not grouped."""
    pair = tl.program_id(0).to(tl.int64)
    slot = tl.load(token_slots + pair // TOP)
    rank = _rank_of(ranks, slot, 0, RANKS_STRIDE)
    await_inputs(EARLY)
    expert = tl.load(experts + pair).to(tl.int64) - FIRST_EXPERT
    if (rank > 0) & (expert >= 0) & (expert < EXPERTS):
        index, directions = (slot - 1).to(tl.int64), tl.arange(0, RANKS)[:, None]
        a_rows = a + index * A_STRIDE + (expert * MAX_RANK + directions) * K
        b_rows = b + index * B_STRIDE + (expert * MAX_RANK + directions) * N
        source = x + (pair // TOP if PER_TOKEN else pair) * K
        sums = tl.zeros([RANKS, STEP], tl.float32)
        for start in range(0, K, STEP):
            ks = start + tl.arange(0, STEP)[None, :]
            inputs = tl.load(source + ks, ks < K, 0.0).to(tl.float32)
            sums += inputs * tl.load(a_rows + ks, (directions < rank) & (ks < K), 0.0).to(tl.float32)
        low = tl.sum(sums, 1)[:, None]
        for first in range(0, N, STEP):
            columns = first + tl.arange(0, STEP)
            real, where = columns < N, out + pair * N + columns
            weights = tl.load(b_rows + columns[None, :], (directions < rank) & real[None, :], 0.0)
            result = tl.load(where, real, 0.0).to(tl.float32) + tl.sum(low * weights.to(tl.float32), 0)
            tl.debug_barrier()  # a small block is loaded by several warps, and stored by one
            tl.store(where, result, real)
