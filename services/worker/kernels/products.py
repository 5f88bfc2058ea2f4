"""Our own matrix products, with the gate or the residual fused in."""

from typing import Literal, NamedTuple

import triton
import triton.language as tl
from torch import Tensor

from .elementwise import gated
from .launch import await_inputs, early_start
from .operands import Linear, Norm

Ending = Literal["store", "gate", "add"]  # what becomes of the product


class Tiles(NamedTuple):
    tokens: int
    outputs: int  # rows of the weight; under a gate, half of them gate the other half
    inputs: int
    warps: int
    stages: int
    prefetch: int = 0  # inputs of each weight row to pull into L2 while the previous kernel ends


def matvec(x: Tensor, norm: Norm | None, linear: Linear, out: Tensor, ending: Ending, tiles: Tiles) -> None:
    """x: [1, inputs]. out: [1, outputs]."""
    gain, eps = norm or (None, 0.0)
    _matvec[(triton.cdiv(len(linear.weight), tiles.outputs),)](
        x, gain, eps, *linear, out, out.shape[1], x.shape[1], ending,
        tiles.outputs, tiles.inputs, tiles.prefetch,
        num_warps=tiles.warps, num_stages=tiles.stages, **early_start(x.device),
    )  # fmt: skip


def matmul(x: Tensor, linear: Linear, out: Tensor, ending: Ending, tiles: Tiles) -> None:
    """x: [tokens, inputs]. out: [tokens, outputs]."""
    _matmul[(triton.cdiv(len(x), tiles.tokens), triton.cdiv(len(linear.weight), tiles.outputs))](
        x, *linear, out, len(x), out.shape[1], x.shape[1], ending,
        tiles.tokens, tiles.outputs, tiles.inputs, tiles.prefetch,
        num_warps=tiles.warps, num_stages=tiles.stages, **early_start(x.device),
    )  # fmt: skip


@triton.jit
def _weight_rows(block: tl.tensor, N: tl.constexpr, ENDING: tl.constexpr, ROWS: tl.constexpr) -> tl.tensor:
    """A block's rows of the weight. Under a gate, each is next to its partner. Spare ones wrap around."""
    lanes = block * ROWS + tl.arange(0, ROWS)
    return lanes // 2 % N + lanes % 2 * N if ENDING == "gate" else lanes % N


@triton.jit
def _prefetch(rows: tl.tensor, K: tl.constexpr, COUNT: tl.constexpr) -> None:
    lines = rows[:, None] + tl.minimum(tl.arange(0, COUNT // 64) * 64, K - 1)[None, :]
    tl.inline_asm_elementwise("prefetch.global.L2 [$1]; // $0", "=r,l", [lines], tl.int32, False, 1)


@triton.jit
def _finish(
    sums: tl.tensor, bias: tl.tensor, out: tl.tensor, wanted: tl.tensor, block: tl.tensor,
    N: tl.constexpr, ENDING: tl.constexpr,
) -> None:  # fmt: skip
    """sums: [tokens, weight rows]. out: [tokens, 1], pointers to rows. wanted: [tokens, 1]."""
    if bias is not None:
        sums += tl.load(bias + _weight_rows(block, N, ENDING, sums.shape[1])).to(tl.float32)[None, :]
    if ENDING == "gate":
        gate, up = tl.split(tl.reshape(sums, sums.shape[0], sums.shape[1] // 2, 2))
        sums = gated(gate, up)
    columns = (block * sums.shape[1] + tl.arange(0, sums.shape[1]))[None, :]
    if ENDING == "add":
        sums += tl.load(out + columns, wanted & (columns < N)).to(tl.float32)
    tl.store(out + columns, sums, wanted & (columns < N))


@triton.jit
def _matvec(
    x: tl.tensor, gain: tl.tensor, eps: float, weight: tl.tensor, bias: tl.tensor, out: tl.tensor,
    N: tl.constexpr, K: tl.constexpr, ENDING: tl.constexpr,
    ROWS: tl.constexpr, STEP: tl.constexpr, PREFETCH: tl.constexpr, EARLY: tl.constexpr,
) -> None:  # fmt: skip
    block = tl.program_id(0)
    rows = weight + _weight_rows(block, N, ENDING, ROWS).to(tl.int64) * K
    ks = tl.arange(0, STEP)[None, :]
    # Weights are loaded one step ahead, and so the first are on their way before x exists.
    ahead = tl.load(rows[:, None] + ks, ks < K, 0.0, eviction_policy="evict_first")
    if EARLY and PREFETCH:
        _prefetch(rows + STEP, K - STEP, PREFETCH)
    await_inputs(EARLY)
    sums = tl.zeros([ROWS, STEP // 8], tl.float32)  # a thread loads 8 neighbours, and adds them up itself
    squares = tl.zeros([1, STEP], tl.float32)
    for start in range(0, K, STEP):
        at, tile = start + ks, ahead
        ahead = tl.load(rows[:, None] + at + STEP, at + STEP < K, 0.0, eviction_policy="evict_first")
        part = tl.load(x + at, at < K, 0.0).to(tl.float32)
        if gain is not None:
            squares += part * part
            part *= tl.load(gain + at, at < K, 0.0).to(tl.float32)
        sums += tl.sum(tl.reshape(tile.to(tl.float32) * part, ROWS, STEP // 8, 8), 2)
    total = tl.sum(sums, 1)[None, :]
    if gain is not None:  # the norm's scale is one number, so it can come last
        total *= tl.rsqrt(tl.sum(squares) / K + eps)
    _finish(total, bias, out, True, block, N, ENDING)


@triton.jit(do_not_specialize=["count"])
def _matmul(
    x: tl.tensor, weight: tl.tensor, bias: tl.tensor, out: tl.tensor, count: int,
    N: tl.constexpr, K: tl.constexpr, ENDING: tl.constexpr,
    TOKENS: tl.constexpr, ROWS: tl.constexpr, STEP: tl.constexpr, PREFETCH: tl.constexpr, EARLY: tl.constexpr,
) -> None:  # fmt: skip
    block = tl.program_id(1)
    tokens = (tl.program_id(0) * TOKENS + tl.arange(0, TOKENS)).to(tl.int64)[:, None]
    rows = weight + _weight_rows(block, N, ENDING, ROWS).to(tl.int64) * K
    ks = tl.arange(0, STEP)[None, :]
    if EARLY and PREFETCH:
        _prefetch(rows, K, PREFETCH)
    await_inputs(EARLY)
    sums = tl.zeros([TOKENS, ROWS], tl.float32)
    for start in range(0, K, STEP):
        at = start + ks
        inside = at < K if K % STEP else True
        part = tl.load(x + tokens * K + at, (tokens < count) & inside, 0.0)
        tile = tl.load(rows[:, None] + at, inside, 0.0, eviction_policy="evict_first")
        sums = tl.dot(part, tl.trans(tile), sums, input_precision="ieee")
    _finish(sums, bias, out + tokens * N, tokens < count, block, N, ENDING)
