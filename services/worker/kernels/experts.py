"""The grouped matmul of a mixture of experts. Each program finds its own tile, so the host never waits."""

from typing import NamedTuple

import torch
import triton
import triton.language as tl
from torch import Tensor

from . import fp8
from .elementwise import gated
from .experts_ref import QUICK_GELU, Routes, Routing, most_tiles
from .fp8_ref import group_width
from .hopper import fp8 as hopper
from .launch import await_inputs, early_start, is_hopper
from .operands import Epilogue, Matrix
from .routing import routing_kernel


class GroupedConfig(NamedTuple):
    """A program's tile of the grouped matmul."""

    pairs: int
    outputs: int  # rows of the weight
    inputs: int  # at a time
    warps: int
    stages: int


# By the most pairs that an expert has on average. The first only streams weights, three tiles ahead.
CONFIGS = {
    8: GroupedConfig(16, 64, 128, 4, 4),
    64: GroupedConfig(64, 128, 64, 4, 4),
    1 << 30: GroupedConfig(128, 256, 64, 8, 3),
}
_FALLBACK = GroupedConfig(16, 64, 32, 4, 2)  # fits any GPU and dtype
_SUM_BLOCK, _GATE_BLOCK = 512, 1024


def route(
    x: Tensor, logits: Tensor, routing: Routing, shared_gate: Tensor | None, local: range, list_experts: bool
) -> Routes:
    (tokens, experts), power = logits.shape, triton.next_power_of_2
    # For a lone token the kernel writes every count, which saves a launch in each layer.
    counts = (torch.empty if tokens == 1 else torch.zeros)(experts, dtype=torch.int32, device=x.device)
    weights, pairs = (
        x.new_empty(tokens, routing.top + 1, dtype=torch.float32),
        counts.new_empty(experts, tokens),
    )
    listed = counts.new_empty(tokens * routing.top) if list_experts else None
    groups = routing.groups if routing.top_groups < routing.groups else 1
    routing_kernel[(tokens,)](
        logits, routing.bias, x, shared_gate, weights, counts, pairs, listed, float(routing.scale),
        routing.expert_scales, float(routing.logit_scale),
        routing.top, power(routing.top), routing.normalized, groups, power(groups), routing.top_groups,
        experts // groups, power(experts // groups), x.shape[1], power(x.shape[1]), tokens == 1,
        num_warps=1 if shared_gate is None else 4, **early_start(x.device),
    )  # fmt: skip
    if len(local) < experts:
        # Copies, because a slice's alignment varies with the tokens, and Triton would compile for each.
        counts, pairs = counts[local.start : local.stop].clone(), pairs[local.start : local.stop].clone()
    return Routes(weights, counts, pairs, listed, routing.top, local, experts)


def grouped_matmul(
    x: Tensor, stack: Matrix, routes: Routes, per_token: bool, activation: str | None
) -> Tensor:
    (experts, rows, inputs), tokens = stack.weight.shape, len(routes.weights)
    pairs = tokens * routes.top
    out = x.new_empty(pairs, rows // 2 if activation else rows)
    if experts < routes.total and not per_token:
        out.zero_()
    if isinstance(config := choose_config(x, stack, routes), hopper.Tile):
        hopper.matmul(*fp8.quantize(x, None), stack, out, Epilogue(activation), config, routes)
        return out
    group = 0 if stack.scales is None else group_width(inputs, stack.scales.shape[2])
    _grouped[(most_tiles(pairs, experts, config.pairs) * triton.cdiv(rows, config.outputs),)](
        x, stack.weight, stack.scales, group, out, routes.counts, routes.pairs, tokens, experts,
        triton.next_power_of_2(experts), rows, inputs, routes.top, per_token, activation,
        config.pairs, config.outputs, min(config.inputs, group or config.inputs),
        num_warps=config.warps, num_stages=config.stages, **early_start(x.device),
    )  # fmt: skip
    return out


def clamped_gate(both: Tensor, bias: Tensor, routes: Routes, limit: float) -> Tensor:
    out = both.new_empty(len(both), width := both.shape[1] // 2)
    _clamped_gate[(len(both), triton.cdiv(width, _GATE_BLOCK))](
        both,
        bias,
        routes.experts,
        out,
        float(limit),
        QUICK_GELU,
        width,
        _GATE_BLOCK,
        **early_start(both.device),
    )
    return out


def add_weighted(
    residual: Tensor,
    outputs: Tensor,
    routes: Routes,
    shared: Tensor | None,
    scale: float,
    bias: Tensor | None = None,
) -> None:
    tokens, hidden = residual.shape
    _add_weighted[(tokens, triton.cdiv(hidden, _SUM_BLOCK))](
        residual, outputs, shared, routes.weights, float(scale), bias, None if bias is None else routes.experts,
        routes.top, hidden, _SUM_BLOCK, num_warps=2, **early_start(outputs.device),
    )  # fmt: skip


def choose_config(x: Tensor, stack: Matrix, routes: Routes) -> GroupedConfig | hopper.Tile:
    if not (is_hopper(x.device) and x.itemsize == 2):
        return _FALLBACK
    pairs = len(routes.weights) * routes.top
    configs = hopper.EXPERT_TILES if hopper.suits(x, stack) else CONFIGS
    return next(config for most, config in configs.items() if pairs <= most * routes.total)


@triton.jit
def expert_tile(
    counts: tl.tensor,
    tile: tl.tensor,
    EXPERTS: tl.constexpr,
    EXPERTS_BLOCK: tl.constexpr,
    PAIRS: tl.constexpr,
) -> tl.tuple:
    """The tiles of all experts are numbered through. Returns a tile's expert, and its offsets in that one's pairs."""
    each = tl.arange(0, EXPERTS_BLOCK)
    tiles = (tl.load(counts + each, each < EXPERTS, 0) + PAIRS - 1) // PAIRS
    before = tl.cumsum(tiles, 0) <= tile
    return tl.sum(before.to(tl.int32)), (tile - tl.sum(tl.where(before, tiles, 0))) * PAIRS + tl.arange(
        0, PAIRS
    )


@triton.jit(do_not_specialize=["tokens"])
def _grouped(
    x: tl.tensor, weight: tl.tensor, scales: tl.tensor, GROUP: tl.constexpr,
    out: tl.tensor, counts: tl.tensor, pairs: tl.tensor, tokens: int,
    EXPERTS: tl.constexpr, EXPERTS_BLOCK: tl.constexpr, N: tl.constexpr, K: tl.constexpr, TOP: tl.constexpr,
    PER_TOKEN: tl.constexpr, ACTIVATION: tl.constexpr, PAIRS: tl.constexpr, OUTPUTS: tl.constexpr,
    INPUTS: tl.constexpr, EARLY: tl.constexpr,
) -> None:  # fmt: skip
    """One program: some pairs of one expert, and some rows of its weight. FP8 is dequantized as it is read."""
    ACROSS: tl.constexpr = (N + OUTPUTS - 1) // OUTPUTS
    GATED: tl.constexpr = ACTIVATION is not None
    tile, across = tl.program_id(0) // ACROSS, tl.program_id(0) % ACROSS
    await_inputs(EARLY)
    expert, offsets = expert_tile(counts, tile, EXPERTS, EXPERTS_BLOCK, PAIRS)
    if expert >= EXPERTS:
        return
    count = tl.load(counts + expert)
    # Beyond the expert's last pair or the weight's last row, the last is computed again and not stored.
    pair = tl.load(pairs + expert * tokens + tl.minimum(offsets, count - 1)).to(tl.int64)
    rows, ks = tl.minimum(across * OUTPUTS + tl.arange(0, OUTPUTS), N - 1), tl.arange(0, INPUTS)
    if GATED:  # each gate beside its up
        rows = rows // 2 + rows % 2 * (N // 2)
    lefts = x + ((pair // TOP if PER_TOKEN else pair) * K)[:, None] + ks[None, :]
    rights = weight + expert.to(tl.int64) * (N * K) + (rows * K)[None, :] + ks[:, None]
    sums = tl.zeros([PAIRS, OUTPUTS], tl.float32)
    for start in range(0, K, INPUTS):
        if K % INPUTS == 0:
            left, right = tl.load(lefts + start), tl.load(rights + start)
        else:
            left = tl.load(lefts + start, ks[None, :] < K - start, 0.0)
            right = tl.load(rights + start, ks[:, None] < K - start, 0.0)
        if GROUP > 0:
            right = right.to(tl.float32) * tl.load(
                scales + (expert * N + rows) * tl.cdiv(K, GROUP) + start // GROUP
            )
        sums = tl.dot(left, right.to(left.dtype), sums, input_precision="ieee")
    if scales is not None and GROUP == 0:
        sums *= tl.load(scales + expert * N + rows)
    WIDTH: tl.constexpr = N // 2 if GATED else N
    if GATED:
        gate, up = tl.split(tl.reshape(sums, PAIRS, OUTPUTS // 2, 2))
        result = gated(gate, up, ACTIVATION == "gelu_tanh", out.dtype.element_ty)
    else:
        result = sums
    columns = across * result.shape[1] + tl.arange(0, result.shape[1])[None, :]
    tl.store(out + pair[:, None] * WIDTH + columns, result, (offsets < count)[:, None] & (columns < WIDTH))


@triton.jit
def _clamped_gate(
    both: tl.tensor, bias: tl.tensor, experts: tl.tensor, out: tl.tensor,
    LIMIT: tl.constexpr, STEEPNESS: tl.constexpr, WIDTH: tl.constexpr, BLOCK: tl.constexpr, EARLY: tl.constexpr,
) -> None:  # fmt: skip
    pair, first = tl.program_id(0).to(tl.int64), tl.program_id(1) * BLOCK
    inputs, outputs = 2 * first + tl.arange(0, 2 * BLOCK), first + tl.arange(0, BLOCK)
    await_inputs(EARLY)
    given = tl.load(both + pair * 2 * WIDTH + inputs, inputs < 2 * WIDTH).to(tl.float32)
    given += tl.load(bias + tl.load(experts + pair) * 2 * WIDTH + inputs, inputs < 2 * WIDTH).to(tl.float32)
    gate, up = tl.split(tl.reshape(tl.minimum(given, LIMIT), BLOCK, 2))
    result = gate * tl.sigmoid(gate * STEEPNESS) * (tl.maximum(up, -LIMIT) + 1)
    tl.store(out + pair * WIDTH + outputs, result, outputs < WIDTH)


@triton.jit
def _add_weighted(
    residual: tl.tensor, outputs: tl.tensor, shared: tl.tensor, weights: tl.tensor, scale: float,
    bias: tl.tensor, experts: tl.tensor,
    TOP: tl.constexpr, HIDDEN: tl.constexpr, BLOCK: tl.constexpr, EARLY: tl.constexpr,
) -> None:  # fmt: skip
    """Sums in the router's order, so the result does not depend on the order of an expert's pairs."""
    token, columns = tl.program_id(0).to(tl.int64), tl.program_id(1) * BLOCK + tl.arange(0, BLOCK)
    real, at, own = columns < HIDDEN, token * HIDDEN + columns, weights + token * (TOP + 1)
    await_inputs(EARLY)
    total = tl.zeros([BLOCK], tl.float32)
    for rank in tl.static_range(TOP):
        output = tl.load(outputs + (token * TOP + rank) * HIDDEN + columns, real).to(tl.float32)
        if bias is not None:
            output += tl.load(bias + tl.load(experts + token * TOP + rank) * HIDDEN + columns, real).to(
                tl.float32
            )
        total += output * tl.load(own + rank)
    if shared is not None:
        total += tl.load(shared + at, real).to(tl.float32) * tl.load(own + TOP)
    tl.store(residual + at, tl.load(residual + at, real).to(tl.float32) + scale * total, real)
