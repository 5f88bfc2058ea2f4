"""The product for one token, with the norm before it or the residual after it fused in."""

from typing import NamedTuple

import triton
import triton.language as tl
from torch import Tensor

from .fp8_ref import group_width
from .launch import await_inputs, early_start
from .operands import Linear, Norm


class Strip(NamedTuple):
    """One program's share of the weight."""

    rows: int
    step: int  # inputs at a time


_NORMED, _ADDED = Strip(2, 4096), Strip(4, 1024)  # measured on an H200, in whole steps


def norm_matvec(x: Tensor, norm: Norm | None, linear: Linear) -> Tensor:
    """x: [1, inputs]. Returns [1, outputs]."""
    out = x.new_empty(1, len(linear.weight))
    _launch(x, norm, linear, out, None, _NORMED)
    return out


def add_matvec(residual: Tensor, x: Tensor, linear: Linear, scale: float = 1.0) -> None:
    """residual [1, outputs] += scale * linear(x [1, inputs])"""
    _launch(x, None, linear, residual, scale, _ADDED)


def _launch(
    x: Tensor, norm: Norm | None, linear: Linear, out: Tensor, added: float | None, strip: Strip
) -> None:
    (outputs, inputs), (gain, eps, offset) = linear.weight.shape, norm or (None, 0.0, 0.0)
    step = min(strip.step, max(8, triton.next_power_of_2(inputs)))
    rows, group = strip.rows, 0
    if linear.scales is not None:  # as many bytes in flight
        rows, group = 2 * rows, group_width(inputs, linear.scales.shape[1])
    _matvec[(triton.cdiv(outputs, rows),)](
        x,
        gain,
        eps,
        offset,
        *linear,
        out,
        outputs,
        inputs,
        added,
        group,
        rows,
        step,
        num_stages=1,
        **early_start(x.device),
    )


@triton.jit
def _matvec(
    x: tl.tensor, gain: tl.tensor, eps: float, OFFSET: tl.constexpr, weight: tl.tensor, bias: tl.tensor,
    scales: tl.tensor, out: tl.tensor, N: tl.constexpr, K: tl.constexpr, ADDED: tl.constexpr, GROUP: tl.constexpr,
    ROWS: tl.constexpr, STEP: tl.constexpr, EARLY: tl.constexpr,
) -> None:  # fmt: skip
    rows, ks = tl.program_id(0) * ROWS + tl.arange(0, ROWS), tl.arange(0, STEP)[None, :]
    weights = weight + (rows % N).to(tl.int64)[:, None] * K  # rows beyond the last are not stored
    # Weights are loaded one step ahead, and so the first are on their way before x exists.
    ahead = tl.load(weights + ks, ks < K, 0.0, eviction_policy="evict_first")
    await_inputs(EARLY)
    sums = tl.zeros([ROWS, STEP // 8], tl.float32)  # a thread loads 8 neighbours, and adds them up itself
    squares = tl.zeros([1, STEP], tl.float32)
    for start in range(0, K, STEP):
        at, tile = start + ks, ahead
        ahead = tl.load(weights + at + STEP, at + STEP < K, 0.0, eviction_policy="evict_first")
        part = tl.load(x + at, at < K, 0.0).to(tl.float32)
        if gain is not None:
            squares += part * part
            gains = tl.load(gain + at, at < K, 0.0).to(tl.float32)
            part *= gains + OFFSET if OFFSET != 0 else gains
        eights = tl.sum(tl.reshape(tile.to(tl.float32) * part, ROWS, STEP // 8, 8), 2)
        if GROUP > 0:
            firsts = start + 8 * tl.arange(0, STEP // 8)[None, :]
            eights *= tl.load(
                scales + (rows % N)[:, None] * tl.cdiv(K, GROUP) + firsts // GROUP, firsts < K, 0.0
            )
        sums += eights
    total = tl.sum(sums, 1)
    if scales is not None and GROUP == 0:
        total *= tl.load(scales + rows % N)
    if gain is not None:  # the norm's scale is one number, so it can come last
        total *= tl.rsqrt(tl.sum(squares) / K + eps)
    if bias is not None:
        total += tl.load(bias + rows, rows < N).to(tl.float32)
    if ADDED is not None:
        if ADDED != 1:
            total *= ADDED
        total += tl.load(out + rows, rows < N).to(tl.float32)
    tl.store(out + rows, total, rows < N)
