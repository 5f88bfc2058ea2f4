"""A mixture of experts as two grouped products. Each program finds its own tile, so the host never waits."""

from typing import NamedTuple

import triton
import triton.language as tl
from torch import Tensor

from .elementwise import gated
from .experts_ref import Mixture
from .fp8_ref import group_width
from .launch import await_inputs, early_start, is_hopper
from .operands import Linear
from .routing import Routes, route


class Tile(NamedTuple):
    pairs: int
    outputs: int  # rows of the weight
    inputs: int  # at a time
    warps: int
    stages: int


# By the most pairs that an expert has on average. The first only streams weights, three tiles ahead.
TILES = {8: Tile(16, 64, 128, 4, 4), 64: Tile(64, 128, 64, 4, 4), 1 << 30: Tile(128, 256, 64, 8, 3)}
_MODEST = Tile(16, 64, 32, 4, 2)  # fits any card and number type
_SUM_BLOCK = 512


def add_experts(
    residual: Tensor, x: Tensor, logits: Tensor, mixture: Mixture, shared: Tensor | None, scale: float
) -> None:
    (tokens, hidden), top = x.shape, mixture.routing.top
    routes = route(x, logits, mixture)
    tile, own = choose_tile(x, tokens * top, logits.shape[1]), len(mixture.down.weight)
    outputs = x.new_empty(tokens * top, hidden)
    if own < logits.shape[1]:
        here = slice(mixture.first, mixture.first + own)
        # Copies, because a slice's alignment varies with the tokens, and Triton would compile for each.
        routes = routes._replace(counts=routes.counts[here].clone(), pairs=routes.pairs[here].clone())
        outputs.zero_()
    inner = x.new_empty(tokens * top, mixture.down.weight.shape[2])
    _grouped_product(x, mixture.gate_up, inner, routes, tile, first=True)
    _grouped_product(inner, mixture.down, outputs, routes, tile, first=False)
    _add_weighted[(tokens, triton.cdiv(hidden, _SUM_BLOCK))](
        residual, outputs, shared, routes.weights, float(scale), top, hidden, _SUM_BLOCK,
        num_warps=2, **early_start(x.device),
    )  # fmt: skip


def choose_tile(x: Tensor, pairs: int, experts: int) -> Tile:
    if not (is_hopper(x.device) and x.itemsize == 2):
        return _MODEST
    return next(tile for most, tile in TILES.items() if pairs <= most * experts)


def _grouped_product(
    x: Tensor, stack: Linear, out: Tensor, routes: Routes, tile: Tile, *, first: bool
) -> None:
    """`out` has a row for each pair. The first product takes a row for each token, and gates its output."""
    (experts, rows, inputs), tokens = stack.weight.shape, len(routes.weights)
    pairs, top = len(out), len(out) // tokens
    busy = min(experts, pairs)
    most_tiles = busy + (pairs - busy) // tile.pairs
    group = 0 if stack.scales is None else group_width(inputs, stack.scales.shape[2])
    _grouped[(most_tiles * triton.cdiv(rows, tile.outputs),)](
        x, stack.weight, stack.scales, group, out, routes.counts, routes.pairs, tokens, experts,
        triton.next_power_of_2(experts), rows, inputs, top, first,
        tile.pairs, tile.outputs, min(tile.inputs, group or tile.inputs),
        num_warps=tile.warps, num_stages=tile.stages, **early_start(x.device),
    )  # fmt: skip


@triton.jit(do_not_specialize=["tokens"])
def _grouped(
    x: tl.tensor, weight: tl.tensor, scales: tl.tensor, GROUP: tl.constexpr,
    out: tl.tensor, counts: tl.tensor, pairs: tl.tensor, tokens: int,
    EXPERTS: tl.constexpr, EXPERTS_BLOCK: tl.constexpr, N: tl.constexpr, K: tl.constexpr, TOP: tl.constexpr,
    FIRST: tl.constexpr, PAIRS: tl.constexpr, OUTPUTS: tl.constexpr, INPUTS: tl.constexpr, EARLY: tl.constexpr,
) -> None:  # fmt: skip
    """One program: some pairs of one expert, and some rows of its weight. FP8 is widened as it is read."""
    ACROSS: tl.constexpr = (N + OUTPUTS - 1) // OUTPUTS
    tile, strip = tl.program_id(0) // ACROSS, tl.program_id(0) % ACROSS
    each = tl.arange(0, EXPERTS_BLOCK)
    await_inputs(EARLY)
    sizes = tl.load(counts + each, each < EXPERTS, 0)
    tiles = (sizes + PAIRS - 1) // PAIRS
    before = tl.cumsum(tiles, 0) <= tile
    expert = tl.sum(before.to(tl.int32))
    if expert >= EXPERTS:
        return
    places = (tile - tl.sum(tl.where(before, tiles, 0))) * PAIRS + tl.arange(0, PAIRS)
    count = tl.load(counts + expert)
    # Beyond the expert's last pair or the weight's last row, the last is computed again and not stored.
    pair = tl.load(pairs + expert * tokens + tl.minimum(places, count - 1)).to(tl.int64)
    rows, ks = tl.minimum(strip * OUTPUTS + tl.arange(0, OUTPUTS), N - 1), tl.arange(0, INPUTS)
    if FIRST:  # each gate beside its up
        rows = rows // 2 + rows % 2 * (N // 2)
    lefts = x + ((pair // TOP if FIRST else pair) * K)[:, None] + ks[None, :]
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
    WIDTH: tl.constexpr = N // 2 if FIRST else N
    if FIRST:
        gate, up = tl.split(tl.reshape(sums, PAIRS, OUTPUTS // 2, 2))
        result = gated(gate, up)
    else:
        result = sums
    columns = strip * result.shape[1] + tl.arange(0, result.shape[1])[None, :]
    tl.store(out + pair[:, None] * WIDTH + columns, result, (places < count)[:, None] & (columns < WIDTH))


@triton.jit
def _add_weighted(
    residual: tl.tensor, outputs: tl.tensor, shared: tl.tensor, weights: tl.tensor, scale: float,
    TOP: tl.constexpr, HIDDEN: tl.constexpr, BLOCK: tl.constexpr, EARLY: tl.constexpr,
) -> None:  # fmt: skip
    """Sums in the order of the ranks, so the result does not depend on the order within an expert."""
    token, columns = tl.program_id(0).to(tl.int64), tl.program_id(1) * BLOCK + tl.arange(0, BLOCK)
    real, at, own = columns < HIDDEN, token * HIDDEN + columns, weights + token * (TOP + 1)
    await_inputs(EARLY)
    total = tl.zeros([BLOCK], tl.float32)
    for rank in tl.static_range(TOP):
        total += tl.load(outputs + (token * TOP + rank) * HIDDEN + columns, real).to(tl.float32) * tl.load(
            own + rank
        )
    if shared is not None:
        total += tl.load(shared + at, real).to(tl.float32) * tl.load(own + TOP)
    tl.store(residual + at, tl.load(residual + at, real).to(tl.float32) + scale * total, real)
