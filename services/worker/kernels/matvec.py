"""The matmul for one token, with the norm before it and the gate or the residual after it fused in."""

from typing import NamedTuple

import triton
import triton.language as tl
from torch import Tensor

from .elementwise import gated
from .fp8_ref import group_width
from .launch import await_inputs, early_start
from .operands import Epilogue, Matrix, Norm


class MatvecConfig(NamedTuple):
    """One program's share of the weight."""

    rows: int  # of both halves, if it is gated
    step: int  # inputs at a time
    warps: int
    # The most for a thread, where block scales would take so many that fewer programs run at once.
    registers: int | None = None


def matvec(
    x: Tensor, norm: Norm | None, matrix: Matrix, out: Tensor, epilogue: Epilogue, config: MatvecConfig
) -> None:
    """x: [1, inputs]. out: [1, outputs]."""
    outputs, inputs = out.shape[1], x.shape[1]
    group = 0 if matrix.scales is None else group_width(inputs, matrix.scales.shape[1])
    _matvec[(triton.cdiv(len(matrix.weight), config.rows),)](
        x, *(norm or (None, 0.0, 0.0)), *matrix, out, outputs, inputs, group, *epilogue,
        config.rows, min(config.step, max(8, triton.next_power_of_2(inputs))),
        num_warps=config.warps, num_stages=1, maxnreg=config.registers if group else None, **early_start(x.device),
    )  # fmt: skip


@triton.jit
def _matvec(
    x: tl.tensor, gain: tl.tensor, eps: float, OFFSET: tl.constexpr, weight: tl.tensor, bias: tl.tensor,
    scales: tl.tensor, out: tl.tensor, N: tl.constexpr, K: tl.constexpr, GROUP: tl.constexpr,
    ACTIVATION: tl.constexpr, ADDED: tl.constexpr, ROWS: tl.constexpr, STEP: tl.constexpr,
    EARLY: tl.constexpr,
) -> None:  # fmt: skip
    HALVES: tl.constexpr = 1 if ACTIVATION is None else 2
    OWN: tl.constexpr = ROWS // HALVES
    first, members, ks = tl.program_id(0) * OWN, tl.arange(0, ROWS), tl.arange(0, STEP)[None, :]
    # Each gate lies beside its up. Beyond the last row, others are computed again and not stored.
    rows = (first + members // HALVES) % N + members % HALVES * N
    weights = weight + rows.to(tl.int64)[:, None] * K
    # Weights are prefetched one step ahead, so the first load is issued before the previous kernel has written x.
    ahead = _load_eights(weights, ks, K)
    if GROUP > 0:
        row_scales = scales + rows[:, None] * tl.cdiv(K, GROUP)
        scales_ahead = _load_scales(row_scales, 0, K, GROUP, STEP)
    await_inputs(EARLY)
    sums, squares = tl.zeros([ROWS, STEP // 8], tl.float32), tl.zeros([1, STEP // 8], tl.float32)
    for start in range(0, K, STEP):
        at, tile = start + ks, ahead
        ahead = _load_eights(weights, at + STEP, K)
        if GROUP > 0:
            tile_scales, scales_ahead = scales_ahead, _load_scales(row_scales, start + STEP, K, GROUP, STEP)
        part = tl.load(x + at, at < K, 0.0).to(tl.float32)
        if gain is not None:
            squares += tl.sum(tl.reshape(part * part, 1, STEP // 8, 8), 2)
            gains = tl.load(gain + at, at < K, 0.0).to(tl.float32)
            part *= gains + OFFSET if OFFSET != 0 else gains
        eights = tl.sum(tl.reshape(tile.to(tl.float32) * part, ROWS, STEP // 8, 8), 2)
        if GROUP > 0:
            eights *= tile_scales
        sums += eights
    total = tl.sum(sums, 1)
    if scales is not None and GROUP == 0:
        total *= tl.load(scales + rows)
    if gain is not None:  # the norm's scale is one number, so it can come last
        total *= tl.rsqrt(tl.sum(squares) / K + eps)
    if bias is not None:
        total += tl.load(bias + rows).to(tl.float32)
    if ACTIVATION is not None:
        gate, up = tl.split(tl.reshape(total, OWN, 2))
        result = gated(gate, up, ACTIVATION == "gelu_tanh", out.dtype.element_ty)
    else:
        result = total
    columns = first + tl.arange(0, OWN)
    if ADDED is not None:
        result = result * ADDED + tl.load(out + columns, columns < N).to(tl.float32)
    tl.store(out + columns, result, columns < N)


@triton.jit
def _load_eights(rows: tl.tensor, at: tl.tensor, K: tl.constexpr) -> tl.tensor:
    """A thread loads 8 neighbours, as it does of x, and adds them up itself. Of FP8 it would take 16."""
    return tl.load(tl.max_contiguous(rows + at, [1, 8]), at < K, 0.0, eviction_policy="evict_first")


@triton.jit
def _load_scales(
    rows: tl.tensor, start: tl.tensor, K: tl.constexpr, GROUP: tl.constexpr, STEP: tl.constexpr
) -> tl.tensor:
    """One for every 8 inputs. Loaded flat, each lands in the thread that needs it, and skips shared memory."""
    where = rows + tl.minimum(start + 8 * tl.arange(0, STEP // 8)[None, :], K - 1) // GROUP
    return tl.reshape(tl.load(tl.ravel(where)), where.shape)
