"""The norm and the gate on their own, for matmuls that do not fuse them."""

import torch
import triton
import triton.language as tl
from torch import Tensor

from .launch import await_inputs, early_start
from .operands import Norm


def rms_norm(x: Tensor, norm: Norm) -> Tensor:
    """x: [tokens, width]"""
    out = torch.empty_like(x)
    _launch_norm(x, norm, out, None)
    return out


def add_norm(residual: Tensor, x: Tensor, norm: Norm, scale: float = 1.0) -> None:
    _launch_norm(x, norm, residual, scale)


def _launch_norm(x: Tensor, norm: Norm, out: Tensor, added: float | None) -> None:
    block = triton.next_power_of_2(x.shape[1])
    warps = min(max(block // 512, 1), 16)
    _rms_norm[(len(x),)](x, *norm, out, added, x.shape[1], block, num_warps=warps, **early_start(x.device))


def gate(both: Tensor, activation: str = "silu") -> Tensor:
    """both: [tokens, 2 * width]. Returns silu(first half) * second half, or the same with GELU's tanh form."""
    tokens, width, block = len(both), both.shape[1] // 2, 2048
    out, gelu = both.new_empty(tokens, width), activation == "gelu_tanh"
    _gate[(tokens * triton.cdiv(width, block),)](both, out, width, block, gelu, **early_start(both.device))
    return out


@triton.jit
def gated(gate: tl.tensor, up: tl.tensor, GELU: tl.constexpr = False) -> tl.tensor:
    steepened = gate
    if GELU:  # (1 + tanh(y)) / 2 is sigmoid(2 y)
        steepened = 1.5957691216057308 * (gate + 0.044715 * gate * gate * gate)
    return gate / (1 + tl.exp(-steepened)) * up


@triton.jit
def _rms_norm(
    x: tl.tensor, weight: tl.tensor, eps: float, OFFSET: tl.constexpr, out: tl.tensor, ADDED: tl.constexpr,
    WIDTH: tl.constexpr, BLOCK: tl.constexpr, EARLY: tl.constexpr,
) -> None:  # fmt: skip
    columns = tl.arange(0, BLOCK)
    at = tl.program_id(0).to(tl.int64) * WIDTH + columns
    gain = tl.load(weight + columns, columns < WIDTH).to(tl.float32)
    if OFFSET != 0:
        gain += OFFSET
    await_inputs(EARLY)
    row = tl.load(x + at, columns < WIDTH, 0.0).to(tl.float32)
    row = row * tl.rsqrt(tl.sum(row * row) / WIDTH + eps) * gain
    if ADDED is not None:
        row = row * ADDED + tl.load(out + at, columns < WIDTH).to(tl.float32)
    tl.store(out + at, row, columns < WIDTH)


@triton.jit
def _gate(
    both: tl.tensor,
    out: tl.tensor,
    WIDTH: tl.constexpr,
    BLOCK: tl.constexpr,
    GELU: tl.constexpr,
    EARLY: tl.constexpr,
) -> None:
    blocks = tl.cdiv(WIDTH, BLOCK)
    row = (tl.program_id(0) // blocks).to(tl.int64) * WIDTH
    columns = tl.program_id(0) % blocks * BLOCK + tl.arange(0, BLOCK)
    await_inputs(EARLY)
    gate = tl.load(both + 2 * row + columns, columns < WIDTH).to(tl.float32)
    up = tl.load(both + 2 * row + WIDTH + columns, columns < WIDTH).to(tl.float32)
    tl.store(out + row + columns, gated(gate, up, GELU), columns < WIDTH)
